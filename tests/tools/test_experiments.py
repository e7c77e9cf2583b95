"""Comparing real runs: what counts as one experiment, baselines, and means over tasks."""

import csv
import importlib
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import dqn
import probes
from onefile_rl import compare
from onefile_rl.compare import estimates
from onefile_rl.compare.groups import Group
from onefile_rl.compare.runs import Run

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


def test_tasks_from_functions_are_pooled_only_under_a_name(train):
    for name, pay, seed in (("Low", 1, 1), ("Low", 1, 2), ("High", 5, 3)):
        make = partial(probes.Probe, "discrete", lengths=[2], rewards=[pay])
        train(make_env=make, env_id=name, run_dir=f"named/{seed}", seed=seed, **SCORED)
        train(make_env=make, env_id=dqn.Args.env_id, run_dir=f"bare/{name}/{seed}", seed=seed)
    assert rows("named") == [("High", "dqn", 1), ("Low", "dqn", 2)]
    assert [count for *_, count in rows("bare")] == [1, 1, 1]
    assert rows("mine=bare/Low") == [("make_env", "mine", 2)]


def test_fine_tuned_runs_are_seeds_of_each_other_and_not_of_their_parents(train, main):
    for seed in (1, 2):
        train({"lengths": [2]}, run_dir=f"runs/base/{seed}", seed=seed, **SCORED)
        main(init_from=f"runs/base/{seed}", run_dir=f"runs/tuned/{seed}", learning_starts=16)
    labels = [(label, count) for _, label, count in rows("runs")]
    assert labels == [("dqn", 2), ("dqn init_from=runs/base/1", 2)]
    assert [count for *_, count in rows("same=runs")] == [2, 2]


def test_edit_to_the_environments_file_parts_the_runs(train, shop):
    for seed in (1, 2, 3):
        if seed == 3:
            Path("shop.py").write_text(SHOP.replace("self.reward *", "2 * self.reward *"))
        train({}, **shop, seed=seed, run_dir=f"runs/{seed}")
    found = sorted((count, label[:16]) for _, label, count in rows("runs"))
    assert found == [(1, "dqn env_digests="), (2, "dqn env_digests=")]


def test_results_of_evaluate_are_compared_on_their_own_task(train, main, shop):
    for seed in (1, 2):
        run = train({}, **shop, seed=seed, run_dir=f"runs/{seed}", eval_frequency=12)
        for name, folder in (("last", run.dir), ("best", run.dir / "best")):
            main(evaluate=folder, run_dir=f"runs/{name}{seed}", env_kwargs={"rewards": [9]})
    assert sorted(rows("runs")) == [
        ("shop:Shop-v0", "dqn", 2),
        ("shop:Shop-v0 rewards=[9]", "dqn scored=best", 2),
        ("shop:Shop-v0 rewards=[9]", "dqn scored=last", 2),
    ]


def test_baseline_plays_the_runs_own_episodes(train, shop, monkeypatch, capsys):
    held_out = dict(eval_env_kwargs={"rewards": [10]}, eval_frequency=12, num_envs=2)
    for seed in (1, 2):
        train({}, **shop, **held_out, seed=seed, run_dir=f"runs/{seed}")
    words = "+1+1=runs --baseline rule=shop:always --baseline zero=0 --csv a.csv --plot a.pdf"
    monkeypatch.setattr(sys, "argv", ["tool", *words.split()])
    compare.main()
    printed = capsys.readouterr().out
    assert "| cost (last) | cost (sum) |" in printed and "| zero | 0.0 |" in printed
    table = list(csv.DictReader(Path("a.csv").read_text("utf-8").splitlines()))
    assert [row["group"] for row in table] == ["'+1+1"] * 2 + ["rule"] * 2 + ["zero"]
    scores = [float(row["deterministic"]) for row in table]
    assert scores[2:4] == pytest.approx(scores[:2]) and scores[0] != scores[1] > 3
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
    assert label == "x" and low < mean == pytest.approx((0.1 + 0.2 + 0.4 + 0.6) / 4) and mean < high
    # Seeds are drawn within each task, so with no spread in either there is none at all.
    assert estimates.stratified([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)
