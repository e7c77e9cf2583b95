"""The suites, their report and the speed race, on runs of a few timesteps."""

import io
import json
import re
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import pytest

import dqn
import ppo_recurrent
from benchmarks import odd_numbers, records, report
from benchmarks.programs import Finished
from benchmarks.speed import contestants
from benchmarks.speed import race as speed
from benchmarks.speed.workloads import WORKLOADS, Stopwatch
from harness import ROOT, settings
from onefile_rl.sweep import jobs
from onefile_rl.sweep.study import study_at, trials_of


@pytest.mark.parametrize("suite", report.SUITES)
def test_suite_is_a_study_of_valid_commands(suite, monkeypatch, patched):
    monkeypatch.setattr(jobs, "try_out", lambda *_: None)  # its tasks need every extra
    if suite == "mountain-car":
        patched("pink_noise", "ppo_continuous")
        Path("runs").mkdir()
        Path("copy.py").rename("runs/ppo_pink.py")
    study = study_at(report.SUITES[suite])
    found = jobs.jobs_for(trials_of(replace(study, seeds=[1])))
    assert {job.folder.parts[:2] for job in found} == {("runs", suite)}
    assert {len(job.folder.parts) for job in found} == {5}  # as the report expects


def test_hidden_velocities_are_the_recurrent_scripts_own_tasks():
    for name in ppo_recurrent.HIDDEN_VELOCITIES:
        own = ppo_recurrent.make_env(ppo_recurrent.Args(env_id=name))
        registered = gym.make(f"benchmarks.hidden_velocity:{name}")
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


def test_report_records_finished_runs_in_place_of_another_commits(capsys):
    old = "Taxi,DQN,9,48,1,1,60,aaaaaaa,,1 1\nCartPole,DQN,9,48,2,2,60,aaaaaaa,,2 2\n"
    Path("classic.csv").write_text(",".join(report.COLUMNS) + "\n" + old)
    for seed, episodes in {5: 1, 6: 1, 7: 0}.items():
        given = dict(
            seed=seed, eval_episodes=episodes, run_dir=f"runs/classic/Taxi/DQN/seed={seed}"
        )
        dqn.train(dqn.Args(**settings(dqn, {"lengths": [seed]}, **given)))
    Path("runs/classic/Taxi/DQN/seed=6/script.py").write_text("edited = True")
    capsys.readouterr()
    report.main(("classic",), results=Path())
    first, second = capsys.readouterr().out.splitlines()[4:6]
    assert first.startswith("| CartPole | DQN | 2.0 |") and first.endswith("| aaaaaaa |")
    assert "| Taxi | DQN | 5.5 (−0.85 to 11.9) | 5.0 / 6.0 |" in second and "-edited |" in second
    assert len(records.read_rows(Path("classic.csv"), report.COLUMNS)) == 3
    assert Path("classic.png").exists()

    Path("classic.csv").write_text("deterministic\n3\n")
    with pytest.raises(SystemExit, match="classic.csv is damaged"):
        report.main(("classic",), results=Path())


def test_table_fills_an_empty_place_and_keeps_the_text_after_it(monkeypatch):
    monkeypatch.setattr(records, "RESULTS", Path("results").resolve())
    rest = "<!-- end -->\nText.\n<!-- other -->\n<!-- end -->\n"
    Path("README.md").write_text(f"<!-- a -->\n{rest}")
    records.publish("a", "| x |\n", Path("results"))
    assert Path("README.md").read_text("utf-8") == f"<!-- a -->\n| x |\n{rest}"


def test_published_tables_are_those_of_the_committed_results():
    readme = (ROOT / "benchmarks/README.md").read_text("utf-8")
    published = dict(re.findall(r"<!-- ([\w-]+) -->\n(.*?)<!-- end -->", readme, re.DOTALL))
    del published["time-to-score"]
    assert published == {
        suite: report.table_of(suite, rows)
        for suite in report.SUITES
        if (rows := records.read_rows(records.RESULTS / f"{suite}.csv", report.COLUMNS))
    }
