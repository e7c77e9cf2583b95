"""Comparing real runs: what counts as one experiment, baselines, and means over tasks."""

import csv
import importlib
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

import dqn
import probes
from onefile_rl import compare
from onefile_rl.compare import estimates
from onefile_rl.compare.groups import Group, known
from onefile_rl.compare.runs import Run
from onefile_rl.evaluate import evaluate
from onefile_rl.scripts import ToolError
from onefile_rl.wrappers import HELD_OUT

pytestmark = pytest.mark.parametrize("script", [dqn], ids=["dqn"])
SHOP = """
import gymnasium as gym, probes

class Shop(probes.Probe):
    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        return observation, self.reward * self.draws[-1], *ends, {"cost": action}

gym.register("Shop-v0", Shop, max_episode_steps=3)

def always(observation):
    return 1
"""
SCORED = dict(eval_episodes=3, total_timesteps=24)


@pytest.fixture
def shop(monkeypatch, tmp_path):
    """An environment in a file of the user's own, whose pay depends on the episode's seed alone."""
    monkeypatch.syspath_prepend(tmp_path)
    Path("shop.py").write_text(SHOP)
    importlib.invalidate_caches()
    yield dict(env_id="shop:Shop-v0", **SCORED)
    sys.modules.pop("shop", None)


def rows(*folders, **options):
    return [(x.task, x.label, len(x.runs)) for x in compare.compare(folders, **options)]


def only_run(folder):
    (group,) = compare.compare([folder])
    (run,) = group.runs
    return run


def test_tasks_from_functions_are_pooled_only_under_a_name(train):
    for name, pay, seed in (("Low", 1, 1), ("Low", 1, 2), ("High", 5, 3)):
        make = partial(probes.Probe, "discrete", lengths=[2], rewards=[pay])
        train(make_env=make, env_id=name, run_dir=f"named/{seed}", seed=seed, **SCORED)
        train(make_env=make, env_id=dqn.Args.env_id, run_dir=f"bare/{name}/{seed}", seed=seed)
    assert rows("named") == [("High", "dqn", 1), ("Low", "dqn", 2)]
    assert [count for *_, count in rows("bare")] == [1, 1, 1]
    assert rows("mine=bare/Low") == [("make_env", "mine", 2)]


def test_id_names_a_task_that_a_function_builds(script, train, refusal):
    make = partial(probes.Probe, "discrete")
    folder = train(make_env=make, env_id="Battery").folder
    script.train(script.Args(resume=folder, env_id="Battery", total_timesteps=72), make_env=make)
    assert rows(folder) == [("Battery", "dqn (total_timesteps=48 until 48)", 1)]
    assert "make_env=" in refusal(resume=folder, total_timesteps=96)
    with pytest.raises(script.RunError, match="--init-from"):
        script.train(script.Args(resume=folder, env_id="Inventory"), make_env=make)


def test_fine_tuned_runs_are_seeds_of_each_other_and_not_of_their_parents(train, main, monkeypatch):
    for seed in (1, 2):
        train({"lengths": [2]}, run_dir=f"runs/base/{seed}", seed=seed, **SCORED)
        main(init_from=f"runs/base/{seed}", run_dir=f"runs/tuned/{seed}", learning_starts=16)
    labels = [(label, count) for _, label, count in rows("runs")]
    assert labels == [("dqn", 2), ("dqn init_from=runs/base/1", 2)]
    assert [count for *_, count in rows("same=runs")] == [2, 2]
    monkeypatch.chdir("runs")
    main(init_from="base/1", run_dir="tuned/3", learning_starts=16, seed=3)
    Path("base").rename("moved")
    assert [count for *_, count in rows("tuned")] == [3]


def test_run_that_was_resumed_with_another_rate_is_not_pooled(train):
    for seed, first_rate in {1: 0.01, 2: 0.01, 3: 0.5}.items():
        given = dict(seed=seed, run_dir=f"runs/{seed}", eval_frequency=6 * seed, **SCORED)
        folder = train({"lengths": [2]}, lambda *_: True, learning_rate=first_rate, **given).folder
        train(resume=folder, learning_rate=0.01)
    (_, same, count), (_, changed, _) = rows("runs")
    assert count == 2 and (same, changed) == ("dqn", "dqn (learning_rate=0.5 until 18)")


def test_results_of_evaluate_are_compared_on_their_own_task(train, shop, monkeypatch):
    for seed in (1, 2):
        run = train({}, **shop, seed=seed, run_dir=f"runs/{seed}", eval_frequency=12)
        evaluate(run.folder, env_kwargs={"rewards": [9]}, output=f"runs/last{seed}")
        evaluate(run.folder / "best", env_kwargs={"rewards": [9]})
    Path("runs").rename("moved")
    monkeypatch.chdir("moved")
    assert sorted(rows(".")) == [
        ("shop:Shop-v0", "dqn", 2),
        ("shop:Shop-v0 rewards=[9]", "dqn scored=best", 2),
        ("shop:Shop-v0 rewards=[9]", "dqn scored=last", 2),
    ]


def test_measures_are_shown_after_evaluate_until_the_run_trains_on(train, shop, capsys):
    folder = train({}, **shop | {"eval_episodes": 0}, run_dir="runs/a").folder
    assert only_run("runs").note == "not scored"
    returns = evaluate(folder)["eval"]["deterministic"]
    for given in ("runs", "runs/a/evaluation"):
        run = only_run(given)
        assert run.deterministic == fmean(returns) and len(known(run.curve))
        assert run.measures.keys() == {"cost (last)", "cost (sum)"}
    evaluate(folder, env_kwargs={"rewards": [9]})
    evaluate(folder, output="runs/elsewhere")
    assert len(rows("runs")) == 3
    train(resume=folder, total_timesteps=48, eval_episodes=1)
    assert only_run("runs").measures == {}
    assert capsys.readouterr().out.count("left out") == 2


def test_other_tasks_results_never_pass_for_the_runs_own(train, shop):
    folder = train({}, **shop, run_dir="runs/a").folder
    own = only_run("runs").deterministic
    evaluate(folder, env_kwargs={"rewards": [9]}, output=folder / "evaluation")
    scores = [x.runs[0].deterministic for x in compare.compare(["runs"])]
    assert scores == pytest.approx([own, 9 * own])


def test_episodes_that_were_cut_get_a_warning(train, capsys):
    train(run_dir="runs/a", eval_max_steps=4, **SCORED)
    assert len(rows("runs", baselines={"rule": lambda observation: 0})) == 2
    assert capsys.readouterr().out.count("had 3 of its episodes cut short") == 2


def test_baseline_draws_the_global_numbers_that_the_run_did(train):
    class Weather(probes.Probe):
        def step(self, action):
            self.reward = np.random.random()
            return super().step(action)

    make = partial(Weather, "discrete", lengths=[2])
    train(make_env=make, run_dir="runs/a", **SCORED)
    run, rule = compare.compare(["runs"], baselines={"rule": lambda _: 0}, make_env=make)
    assert rule.runs[0].deterministic == run.runs[0].deterministic


def test_baseline_skips_a_lost_episode_as_the_run_did(train):
    class Unlucky(probes.Probe):
        """Its second evaluation episode is lost."""

        def reset(self, *, seed=None, options=None):
            self.reward = (seed or 0) % 10
            self.is_lost = seed == dqn.EVALUATION_SEED + 1
            return super().reset(seed=seed)

        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {"discard_step": self.is_lost and self.count == self.length}

    make = partial(Unlucky, "discrete", lengths=[2])
    train(make_env=make, run_dir="runs/a", **SCORED)
    run, rule = compare.compare(["runs"], baselines={"rule": lambda _: 0}, make_env=make)
    assert rule.runs[0].deterministic == run.runs[0].deterministic == 2 * fmean([4, 6, 7])


def test_baseline_waits_for_native_environments_to_be_scored_singly(train):
    folder = train(env_id="CartPole-v1", native_envs=True, num_envs=3, **SCORED).folder
    with pytest.raises(ToolError, match="onefile-rl-evaluate"):
        rows(folder, baselines={"rule": lambda observation: 0})
    evaluate(folder)
    run, rule = compare.compare([folder], baselines={"rule": dqn.load_policy(folder)})
    assert rule.runs[0].deterministic == run.runs[0].deterministic


def test_baseline_has_a_row_for_each_number_of_episodes(train, shop):
    for seed in (1, 2):
        train({}, **shop | {"eval_episodes": seed}, seed=seed, run_dir=f"runs/{seed}")
    runs, *rules = compare.compare(["runs"], baselines={"rule": lambda observation: 0})
    scores = {rule.label: rule.runs[0].deterministic for rule in rules}
    assert scores == {f"rule episodes={x.episodes}": x.deterministic for x in runs.runs}


def test_baseline_plays_the_runs_own_episodes(train, shop, monkeypatch, capsys):
    task = dict(env_id=shop["env_id"], env_kwargs={"actions": "discrete"})
    held_out = dict(env_id=HELD_OUT, env_kwargs=task | {"eval_env_kwargs": {"rewards": [10]}})
    for seed in (1, 2):
        train(**shop | held_out, num_envs=2, seed=seed, run_dir=f"runs/{seed}")
    words = "+1+1=runs --baseline rule=shop:always --baseline zero=0 --csv a.csv --plot a.pdf"
    monkeypatch.setattr(sys, "argv", ["tool", *words.split()])
    compare.main()
    printed = capsys.readouterr().out
    assert "| cost (last) | cost (sum) |" in printed and "| zero | 0.0 |" in printed
    table = list(csv.DictReader(Path("a.csv").read_text("utf-8").splitlines()))
    assert [row["group"] for row in table] == ["'+1+1"] * 2 + ["rule", "zero"]
    assert {row["task"] for row in table} == {"shop:Shop-v0"}
    scores = [float(row["deterministic"]) for row in table]
    assert scores[0] == scores[1] == scores[2] > 3
    assert [table[2]["cost (sum)"], table[2]["cost (last)"]] == ["3.0", "1.0"]
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    "baseline, cause",
    [
        ("5", "NAME=NUMBER"),
        ("a=five", "no number"),
        ("a=nowhere:rule", "nowhere"),
        ("a=probes:rule", "rule"),
        ("a=5", "which task"),
        ("a@Other-v0=5", "not among the tasks"),
    ],
)
def test_unusable_baseline_is_refused(train, monkeypatch, baseline, cause):
    for length in (2, 3):
        train({"lengths": [length]}, run_dir=f"runs/{length}", **SCORED)
    monkeypatch.setattr(sys, "argv", ["tool", "runs", "--baseline", baseline])
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        compare.main()


def test_interquartile_mean_over_tasks(script):
    def group(task, label, scores):
        return Group(task, label, 1, [Run(deterministic=score) for score in scores])

    groups = [group("a", "x", [0, 6, 8, 10]), group("b", "x", [-100, -90, -80, -60])]
    groups += [group("b", "y", [0])]
    # Scaled, x has 0, 0.6, 0.8 and 1, and 0, 0.1, 0.2 and 0.4. y is not on every task.
    ((label, (mean, low, high)),) = estimates.over_tasks(groups).items()
    assert label == "x" and mean == pytest.approx((0.1 + 0.2 + 0.4 + 0.6) / 4)
    assert np.isnan([low, high]).all()  # four seeds are too few to resample
    # Seeds are drawn within each task, so the gap between the tasks adds no doubt.
    mean, low, high = estimates.stratified([np.linspace(0, 0.01, 10), np.linspace(0.99, 1, 10)])
    assert 0.49 < low < mean == pytest.approx(0.5) and mean < high < 0.51
