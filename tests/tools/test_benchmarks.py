"""The learning runner and its report, on runs of a few timesteps."""

import csv
import importlib
import io
import json
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import submitit

import contestants
import dqn
import learn
import odd_numbers
import ppo_continuous
import ppo_recurrent
import report
import speed
import suites
from harness import ROOT, SMALL, flags
from workloads import WORKLOADS, Finished, Stopwatch

# Episodes of 5 steps that pay 1 a step.
GIVEN = SMALL[dqn] | {"env_kwargs": {"actions": "discrete", "lengths": [5]}, "eval_episodes": 1}
TINY = suites.Setup("DQN", "dqn", "probes:Probe-v0", 60, 1, tuple(flags(GIVEN)))
BROKEN = replace(TINY, label="broken", flags=("--gamma", "7"))
RUNS, RESULTS = Path("my runs"), Path("my results")


@pytest.fixture
def run_suite(monkeypatch):
    shutil.copy(ROOT / "tests/envs/probes.py", ".")

    def call(*setups, **options):
        monkeypatch.setitem(suites.SUITES, "tiny", list(setups))
        learn.main(["tiny"], RESULTS, RUNS, **options)

    return call


def result(setup):
    (row,) = csv.DictReader((RESULTS / f"{setup.name(1)}.csv").read_text().splitlines())
    return row


def test_failed_run_is_reported_and_the_others_are_kept(run_suite, capsys):
    with pytest.raises(SystemExit, match="1 failed.*broken_1"):
        run_suite(BROKEN, TINY)
    assert "gamma must be from 0 to 1" in capsys.readouterr().out
    row = result(TINY)
    assert (row["deterministic"], row["updates"], set(row["curve"].split())) == ("5.0", "11", {"5"})
    assert row["command"].startswith("python dqn.py --env-id probes:Probe-v0 --total-timesteps 60")
    assert row["commit"] and "gymnasium==" in row["versions"]

    shutil.rmtree(RUNS)
    run_suite(TINY)
    assert not RUNS.exists()  # finished, so skipped


def test_warned_job_saves_and_is_requeued(run_suite, monkeypatch):
    # A launch slows down at its 40th step, evaluation included. One that carries on never does.
    slow, watch, executor = Path("slow"), learn.watch, submitit.AutoExecutor
    setup = replace(TINY, env_id="slowing:Slowing-v0")
    shutil.copy(ROOT / "tests/envs/slowing.py", ".")

    def local(folder, cluster):
        assert cluster == "slurm"
        return executor(folder, cluster="local")

    def slows(job):
        deadline = time.monotonic() + 120
        while not (slow.exists() or job.done() or time.monotonic() > deadline):
            time.sleep(0.02)
        return not job.done()

    def warn_and_watch(jobs):
        (job,) = jobs.values()
        controller = psutil.Process(int(job.job_id))
        assert slows(job)
        slow.unlink()
        (task,) = controller.children()
        started = controller.children(recursive=True)
        task.send_signal(signal.SIGUSR2)
        if slows(job):
            started += [*controller.children(recursive=True), controller]
        left = [process for process in set(started) if process.is_running()]
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert not left
        return watch(jobs)

    monkeypatch.setattr(submitit, "AutoExecutor", local)
    monkeypatch.setattr(learn, "watch", warn_and_watch)
    run_suite(setup, slurm=True)
    assert len((RUNS / setup.name(1) / "launches.jsonl").read_text().splitlines()) == 2
    assert result(setup)["updates"] == "11"


def test_two_runners_resume_a_run_once_and_score_it_with_its_evaluation_flags(run_suite):
    longer = replace(TINY, evaluation_flags=("--env-kwargs", '{"lengths": [9]}'))
    folder = RUNS / longer.name(1)
    start = dict(env_id=TINY.env_id, total_timesteps=20, run_dir=str(folder), hidden_sizes=(3,))
    dqn.train(dqn.Args(**GIVEN | start))
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_suite, [longer, longer]))
    assert len((folder / "launches.jsonl").read_text().splitlines()) == 1
    assert json.loads((folder / "args.json").read_text())["hidden_sizes"] == [3]
    assert json.loads((folder / "results.json").read_text())["global_step"] == 60
    assert (result(longer)["deterministic"], result(longer)["stochastic"]) == ("9.0", "9.0")


def test_patched_copy_is_trained_and_the_command_says_so(run_suite):
    (pink,) = (x for x in suites.SUITES["mountain-car"] if x.patch)
    small = flags(SMALL[ppo_continuous] | {"eval_episodes": 1})
    setup = replace(pink, env_id="Pendulum-v1", timesteps=24, seeds=1, flags=(*pink.flags, *small))
    run_suite(setup)
    assert json.loads((RUNS / setup.name(1) / "args.json").read_text())["pink_noise"]
    assert (
        f"ppo_continuous.py {pink.patch} && python patched.py --env-id" in result(setup)["command"]
    )


@pytest.mark.parametrize(
    "options, cause",
    [
        (dict(suites=["clasic"]), "these suites: classic"),
        (dict(suites=["classic"], match="Pong"), "holds 'Pong'"),
        (dict(suites=["classic"], jobs=0), "--jobs"),
    ],
)
def test_bad_request_is_refused(options, cause):
    with pytest.raises(SystemExit, match=cause):
        learn.main(**options, results=RESULTS)


def test_every_suite_is_made_of_valid_and_distinct_commands(monkeypatch, patched):
    setups = {setup for suite in suites.SUITES.values() for setup in suite}
    assert len({setup.name(1) for setup in setups}) == len(setups)
    for setup in (x for x in setups if not x.script.startswith("benchmarks/")):
        script, parsed = importlib.import_module(setup.script), []
        if setup.patch:
            script = patched(Path(setup.patch).stem, setup.script)
        monkeypatch.setattr("sys.argv", setup.command(2))
        monkeypatch.setattr(script, "train", parsed.append)
        script.main()
        (args,) = parsed
        assert (args.env_id, args.total_timesteps, args.seed) == (setup.env_id, setup.timesteps, 2)


def test_memory_suite_gives_our_scripts_the_recurrent_ones_budget_and_tasks():
    ours = {x.timesteps for x in suites.SUITES["memory"] if x.script.startswith("ppo")}
    assert ours == {ppo_recurrent.Args().total_timesteps}
    for name in ppo_recurrent.HIDDEN_VELOCITIES:
        own = ppo_recurrent.make_env(ppo_recurrent.Args(env_id=name))
        registered = gym.make(f"{suites.HIDDEN}:{name}")
        assert registered.reset(seed=1)[0].tolist() == own.reset(seed=1)[0].tolist()


@pytest.mark.parametrize(
    "workload, chosen, names",
    [
        ("DQN", ["plain"], ["plain", "earlier"]),
        ("SAC", ["sbx", "tianshou", "floor"], ["sbx", "floor"]),
        ("PPO, recurrent", speed.CONTESTANTS, ["plain", "compiled", "sb3-contrib"]),
        ("SAC, defaults", speed.CONTESTANTS, ["plain", "sb3"]),
    ],
)
def test_race_has_the_chosen_who_can_do_the_work(workload, chosen, names):
    Path("dqn.py").touch()  # the other checkout's only script
    assert speed.entrants(WORKLOADS[workload], chosen, "cpu", Path()) == names


@pytest.mark.parametrize("name", WORKLOADS)
def test_peers_are_given_the_sizes_that_ours_runs_with(name):
    work = WORKLOADS[name]
    args = contestants.our_args(work)
    assert (args.hidden_sizes, args.num_envs) == (work.hidden, work.envs)
    if work.script.startswith("ppo"):
        sizes = args.num_steps, args.num_steps / args.num_minibatches, args.update_epochs
        assert sizes == (work.rollout, work.batch, work.epochs)
    else:
        rate = getattr(args, "updates_per_timestep", None) or 1 / args.train_frequency
        assert (args.batch_size, rate) == (work.batch, work.updates_per_timestep)


@pytest.mark.parametrize("name", ["PPO, discrete, 16 native", "PPO, discrete, defaults"])
def test_turn_is_one_rollout_of_real_timesteps(name, monkeypatch, capsys):
    work = replace(WORKLOADS[name], turn=1024)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n"))
    with pytest.raises(Finished):
        contestants.ours(work, clock := Stopwatch(work))
    turns = [json.loads(x) for x in capsys.readouterr().out.splitlines() if x.startswith("{")]
    assert [turn["updates"] for turn in turns] == [64] * 3
    (folder,) = Path("runs").iterdir()
    assert json.loads((folder / "results.json").read_text())["global_step"] == clock.steps


def test_odd_numbers_are_scored_by_their_success_rate(monkeypatch, capsys):
    monkeypatch.setitem(odd_numbers.SHORT, "dqn", 50)
    odd_numbers.main(("dqn",), ("price",))
    assert re.fullmatch(r"\| dqn \| price \| \d+% \|\n", capsys.readouterr().out)


def test_report_shows_each_seed_and_marks_missing_ones(capsys):
    setup = suites.SUITES["ppo"][0]
    (RESULTS / setup.name(1)).parent.mkdir(parents=True)
    rows = {1: "10,4,60,0 2,aaaaaaaaaa", 3: "30,8,120,2 4,aaaaaaaaaa; bbbbbbbbbb-edited"}
    for seed, row in rows.items():
        path = RESULTS / f"{setup.name(seed)}.csv"
        path.write_text(f"deterministic,stochastic,train_seconds,curve,commit\n{row}\n")
    report.main(RESULTS)
    printed = capsys.readouterr().out
    each = "10.0 / not run / 30.0"
    expected = f"20.0 (10.0 to 30.0) | {each} | 6.0 | 2.0 (1.0 to 3.0) | 1.5 |"
    expected += " aaaaaaa, bbbbbbb-edited |"
    assert f"| HalfCheetah-v5 | PPO | {expected}" in printed
    assert "| Hopper-v5 | PPO |  | not run / not run /" in printed
    assert [file.name for file in RESULTS.glob("*.png")] == ["ppo.png"]

    path.write_text("deterministic\n3\n")
    with pytest.raises(SystemExit, match="ppo_3.csv is damaged"):
        report.main(RESULTS)


def test_report_fills_an_empty_place_and_keeps_the_text_after_it(monkeypatch):
    shutil.copytree(suites.RESULTS, RESULTS, ignore=shutil.ignore_patterns("[A-O]*"))  # Pendulum's
    monkeypatch.setattr(report, "RESULTS", RESULTS.resolve())
    rest = "<!-- end -->\nText.\n<!-- other -->\n<!-- end -->\n"
    Path("README.md").write_text(f"<!-- time-limits -->\n{rest}")
    report.main(RESULTS)
    text = Path("README.md").read_text("utf-8")
    assert text.count("| Task |") == 1 and text.endswith(rest)


def test_published_tables_are_those_of_the_committed_results():
    readme = (ROOT / "benchmarks/README.md").read_text("utf-8")
    published = dict(re.findall(r"<!-- ([\w-]+) -->\n(.*?)<!-- end -->", readme, re.DOTALL))
    assert published == {
        name: report.table_of(suite, suites.RESULTS)
        for name, suite in suites.SUITES.items()
        if report.panels([report.load(setup, suites.RESULTS) for setup in suite])
    }
