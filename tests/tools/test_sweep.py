"""onefile-rl-sweep: how a study is read and refused, and real runs that are stopped and go on."""

import csv
import json
import os
import shutil
import signal
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import submitit

import dqn
from harness import ROOT, finish, flags, results, saved_timesteps, settings, start, wait_until
from onefile_rl import sweep as tool
from onefile_rl.scripts import ToolError
from onefile_rl.sweep import slurm
from onefile_rl.sweep.jobs import args_for
from onefile_rl.sweep.study import study_at, trials_of

TINY = settings(dqn, {"lengths": [5]}, eval_episodes=1)
COMMAND = ["dqn.py", *flags(TINY), "--run-dir", "my $runs"]
SLOWING = [*COMMAND, "--env-id", "slowing:Slowing-v0"]


@pytest.fixture(autouse=True)
def own_tasks(empty_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("probes.py", "slowing.py"):
        shutil.copy(ROOT / "tests/envs" / name, ".")


@pytest.fixture
def command(monkeypatch):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["onefile-rl-sweep", *words])
        tool.main()

    return call


@pytest.fixture
def planned(command, monkeypatch):
    """The jobs that a command would train."""

    def call(*words):
        found = []
        with monkeypatch.context() as patch:
            patch.setattr(tool, "train", lambda jobs, *_: found.extend(jobs) or jobs)
            with pytest.raises(SystemExit, match="runs failed"):
                command(*words)
        return found

    return call


@pytest.mark.parametrize(
    "varied, name, values",
    [
        ("gamma=0.9,0.990", "gamma", [0.9, 0.99]),
        ("total_timesteps=1e2, 2_000", "total_timesteps", [100, 2000]),
        ("double=True,false", "double", [True, False]),
        ("hidden-sizes=4 4,8", "hidden_sizes", [(4, 4), (8,)]),
        ("hidden-sizes=[4,4],[8]", "hidden_sizes", [(4, 4), (8,)]),
        ("max-grad-norm=None,2", "max_grad_norm", [None, 2]),
        ('env-kwargs.marker="a, b",$c/d', "marker", ["a, b", "$c/d"]),
        ('env-kwargs={"marker": 1, "fault_at": 2},{"marker": -3}', "marker", [1, -3]),
    ],
)
def test_varied_values_reach_the_script_beside_the_other_flags(planned, varied, name, values):
    jobs = planned("--vary", varied, "--", *COMMAND, "--no-layer-norm", "--gamma=0.5")
    given = [args_for(job.flags, dqn) for job in jobs]
    assert [(vars(args) | args.env_kwargs)[name] for args in given] == values
    assert all(x.env_kwargs["lengths"] == [5] and not x.layer_norm for x in given)
    assert {job.folder.parent for job in jobs} == {Path("my $runs")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_study_in_the_manual_is_read_however_it_was_saved(encoding):
    text = textwrap.dedent(tool.__doc__.partition("over all:\n")[2].partition("With --slurm")[0])
    Path("a.toml").write_text(f"# γ\n{text}", encoding, newline="\r\n")
    trials = trials_of(study_at(Path("a.toml")))
    assert len(trials) == 3 * 3 * 2 and [x.seed for x in trials[:7]] == [1] * 6 + [2]
    assert trials[3].folder == Path("runs/study/lander/no dueling/gamma=0.999/seed=1")
    assert trials[3].settings == dict(
        script="rainbow.py",
        compile=True,
        total_timesteps=100_000,
        env_id="LunarLander-v3",
        env_kwargs={"enable_wind": True},
        dueling=False,
        gamma=0.999,
    )


@pytest.mark.parametrize(
    "text, cause",
    [
        ("seeds = 3", "seeds must be a list"),
        ("seeds = [1, 1]", "repeated"),
        ("seeds = [1]\nseed = 2", "study's `seeds`"),
        ("seed = [1, 2]", "study's `seeds`"),
        ("seeds = [1", "a.toml: Unclosed array"),
        ("[variant.a]\ngamma = 0.9", "--variant"),
        ("[variants]\na = 3", "variants.a must be a table"),
        ('[variants.a]\ntasks = ["b"]', "'b', which is not among the tasks"),
        ("[variants.a]\ngama = 0.9", "runs/a/a: .*--gama"),
        ("[vary]\ngamma = 0.9", "vary.gamma must be a list"),
        ("[vary]\ngamma = []", "no values"),
        ('compile = "yes"', "true or false"),
        ('[baselines]\nrule = "nowhere:f"', "nowhere"),
    ],
)
def test_mistake_in_a_study_is_named(text, cause):
    Path("a.toml").write_text(f'script = "dqn.py"\n{text}')
    with pytest.raises(ToolError, match=cause):
        tool.sweep("a.toml")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "words, cause",
    [
        (["--vary", "gamma=0.9,7"], "gamma=7: gamma must be from 0 to 1"),
        (["--vary", "gamma=0.9,high"], "--gamma"),
        (["--vary", "gama=0.9"], "no --gama. Is it --gamma"),
        (["dqn.py"], "Put `--` before dqn.py"),
        (["--vary", "gamma"], "NAME=VALUE"),
        (["--vary", "env-id=probes:Probe-v0,Nonsense-v0"], "Nonsense"),
        (["--vary", "env-kwargs.lenghts=1"], "lenghts"),
        (["--vary", "env-kwargs.actions=discrete,box"], "use sac.py"),
        (["--vary", "buffer-size=1"], "--buffer-size must be"),
        (["--vary", "run-dir=a,b"], "run_dir cannot be set"),
        (["--seeds", *map(str, range(10_001))], "10,000 at most"),
        (["--jobs", "0"], "--jobs"),
        (["--plot", "figure.doc"], "figure.doc"),
        (["--draw", "finl"], "finl"),
    ],
)
def test_wrong_flag_or_value_is_refused_before_any_run(command, words, cause):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        command(*words, "--", *COMMAND)
    assert not Path("my $runs").exists()


def test_finished_run_never_passes_for_one_of_other_settings_or_code(command, planned):
    dqn.train(dqn.Args(**TINY, double=True, run_dir="my $runs"))
    (job,) = planned("--", *COMMAND, "--double")
    assert job.is_finished()
    (job,) = planned("--", *COMMAND, "--double", "--total-timesteps", "60")
    assert not job.is_finished() and job.words()[-1] == "--resume=my $runs"
    with pytest.raises(SystemExit, match="double is True, not False"):
        command("--", *COMMAND)
    Path("mine.py").write_text((ROOT / "dqn.py").read_text().replace("nn.ReLU", "nn.Tanh"))
    with pytest.raises(SystemExit, match="mine.py has changed"):
        command("--", "mine.py", *COMMAND[1:], "--double")


def test_copy_is_trained_past_a_failure_and_names_stay_text(capsys):
    Path("my study").mkdir()
    shutil.copy(ROOT / "dqn.py", "my study/my copy.py")
    lines = [f"{name} = {json.dumps(x)}" for name, x in TINY.items() if name != "env_kwargs"]
    lines += ['script = "my copy.py"', "seeds = [1]", "workers = true", "baselines.rule = 4"]
    lines += ['env-kwargs = { actions = "discrete", lengths = [5] }']
    lines += ['[tasks."my task"]']
    lines += ['[variants.broken]\nenv-kwargs = { fault = "raise", fault_at = 3 }']
    lines += ["""[variants."a=$(b), c"]\nenv-kwargs.marker = '$HOME "x", y'"""]
    Path("my study/a.toml").write_text("\n".join(lines))
    with pytest.raises(ToolError, match="1 of 2 runs failed:\n  runs/a/my task/broken/seed=1$"):
        tool.sweep("my study/a.toml", jobs=2)
    printed = capsys.readouterr().out
    assert "FAILED\n  ZeroDivisionError" in printed and r"| my task | a=\$(b), c | 5.0 |" in printed
    saved = json.loads(Path("runs/a/my task/a=$(b), c/seed=1/args.json").read_text())
    assert saved["env_kwargs"]["marker"] == '$HOME "x", y'
    table = csv.DictReader(Path("runs/a/table.csv").read_text().splitlines())
    assert [row["group"] for row in table] == ["a=$(b), c", "rule"]
    assert Path("runs/a/figure.png").exists()


def test_stop_saves_and_leaves_no_process_and_only_missing_runs_are_added(
    command, capsys, monkeypatch
):
    program = "from onefile_rl.sweep import main; main()"
    words = ["--jobs", "1", "--seeds", "1", "2"]
    process = start("-c", program, *words, "--", *SLOWING, cwd=".")
    wait_until(Path("slow").exists, process)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert "The same command carries on" in finish(process, 130)
    assert children and not any(child.is_running() for child in children)
    assert 39 <= saved_timesteps("my $runs/seed=1") <= 41 and not Path("my $runs/seed=2").exists()

    Path("hurry").touch()
    command("--jobs", "2", *words[2:], "--", *SLOWING)
    assert "| dqn | 5.0 | 5.0 / 5.0 |" in capsys.readouterr().out
    assert len(results("my $runs/seed=1")["history"]) == 2
    command("--seeds", "2", "1", "--", *SLOWING)
    assert "0 of 2 runs are to train" in capsys.readouterr().out
    monkeypatch.setattr(sys.modules["slowing"], "__file__", "probes.py")  # as if it were edited
    with pytest.raises(SystemExit, match="code of slowing:Slowing-v0 has changed"):
        command("--seeds", "1", "2", "3", "--", *SLOWING)


def test_warned_job_saves_and_is_requeued(monkeypatch):
    """A launch slows down at its 40th step. One that carries on never gets so far."""
    executor, submitted = submitit.AutoExecutor, slurm.Submitted

    def local(folder, cluster, **options):
        assert cluster == "slurm"
        return executor(folder, cluster="local")

    def warned(job, handle):
        while not (Path("slow").exists() or handle.done()):
            time.sleep(0.02)
        (task,) = psutil.Process(int(handle.job_id)).children()
        task.send_signal(signal.SIGUSR2)
        return submitted(job, handle)

    monkeypatch.setattr(submitit, "AutoExecutor", local)
    monkeypatch.setattr(slurm, "Submitted", warned)
    (group,) = tool.sweep(SLOWING, slurm=True)
    assert group.values("deterministic").tolist() == [5]
    assert [stage["until"] for stage in results("my $runs")["history"]] == [0, 40]
