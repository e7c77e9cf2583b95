"""What every script promises about seeds, run folders, resuming and evaluation."""

import json
import shutil

import pytest
import torch

import probes
from harness import (
    PPOS,
    charts,
    one_of_each,
    rate_flag,
    results,
    weights,
)
from probes import RANDOM

PPO_CHARTS = "policy_loss value_loss entropy approx_kl explained_variance"
CHARTS = {
    **{script.ALGORITHM: PPO_CHARTS for script in PPOS},
    "sac": "qf_loss actor_loss q_values alpha entropy",
    "dqn": "td_loss q_values",
    "rainbow": "td_loss q_values clipped_mass noise_scale",
}


def test_same_seed_same_weights_with_or_without_evaluation(train):
    first = weights(train(RANDOM).folder)
    assert torch.equal(weights(train(RANDOM).folder), first)
    evaluated = train(RANDOM, eval_episodes=2, eval_frequency=10)
    assert len(charts(evaluated.folder)["eval/stochastic_return"]) == 5
    assert torch.equal(weights(evaluated.folder), first)
    assert not torch.equal(weights(train(RANDOM, seed=2).folder), first)


@one_of_each
def test_worker_processes_give_the_same_weights(train):
    runs = [train(RANDOM, num_envs=2, workers=workers) for workers in (False, True)]
    assert len(runs[1].envs.vector.unwrapped.processes) == 2
    assert torch.equal(weights(runs[0].folder), weights(runs[1].folder))


@one_of_each
def test_neighbouring_seeds_and_evaluation_share_no_stream(script, train):
    draws = []
    for seed in (0, 1):
        folder = train(RANDOM, num_envs=4, seed=seed).folder
        draws += [draw for probe in probes.opened for draw in probe.draws]
    script.evaluate(script.Args(evaluate=folder, eval_episodes=4))
    draws += probes.opened[-1].draws[:4]  # both kinds of evaluation play the same episodes
    assert len(set(draws)) == len(draws) == 2 * 4 * 3 + 4


@one_of_each
def test_every_run_is_scored_on_the_same_episodes(script, train):
    task = dict(probe={"lengths": [2]}, env_id="lottery:Lottery-v0", eval_episodes=5)
    first = train(**task)
    returns = first.results["eval"]
    assert len(set(returns["deterministic"])) == 5
    assert returns["stochastic"] == returns["deterministic"]
    for change in ({"seed": 2}, {"num_envs": 3}, {"num_envs": 8}, {"eval_frequency": 24}):
        assert train(**task, **change).results["eval"] == returns, change
    assert script.evaluate(script.Args(evaluate=first.folder, seed=3)) == returns


def test_number_of_environments_changes_no_update_count(train):
    counts = {train(num_envs=n, total_timesteps=96).results["updates"] for n in (1, 3, 8)}
    assert len(counts) == 1 and counts.pop() > 0


def test_run_folder(script, train):
    few_updates = dict(num_steps=500) if script in PPOS else dict(learning_starts=990)
    run = train(RANDOM, eval_episodes=3, run_dir=None, total_timesteps=1000, **few_updates)
    assert run.folder.match(f"runs/probes-Probe-v0__{script.ALGORITHM}__1__*")
    assert results(run.folder) == run.results
    assert run.results["global_step"] == 1000 and run.results["train_seconds"] > 0
    assert not (run.folder / "best").exists()
    assert [len(run.results["eval"][mode]) for mode in ("deterministic", "stochastic")] == [3, 3]
    saved = json.loads((run.folder / "args.json").read_text())
    assert saved["total_timesteps"] == 1000
    for name in ("policy.pt", "checkpoint.pt"):
        assert torch.load(run.folder / name, weights_only=True)["format"] == 5
    expected = {f"losses/{name}" for name in CHARTS[script.ALGORITHM].split()}
    scales = {"rainbow": "", "ppo_continuous": "reward_scale gamma"}
    expected |= {f"charts/{x}" for x in scales.get(script.ALGORITHM, "reward_scale").split()}
    expected |= {"charts/episodic_return", "charts/episodic_length"}
    assert set(charts(run.folder)) == expected | {
        "eval/deterministic_return",
        "eval/stochastic_return",
    }


@one_of_each
def test_threads_reach_torch(train, spy):
    threads = spy(probes.Probe, "step", lambda *_: torch.get_num_threads())
    for count in (2, 1):
        train(threads=count, total_timesteps=2)
        assert threads[-1] == count


def test_new_learning_rate_is_used_on_resume(script, train):
    folder, branches = train().folder, []
    for rate in (1e-2, 1e-4):
        branches.append(shutil.copytree(folder, f"rate {rate}"))
        train(resume=branches[-1], total_timesteps=72, **{rate_flag(script): rate})
    assert not torch.equal(*map(weights, branches))


@one_of_each
def test_evaluation_does_not_favour_short_episodes(train):
    together = train({"lengths": [1, 100]}, num_envs=4, eval_episodes=4)
    assert sorted(together.results["eval"]["deterministic"]) == [1, 1, 100, 100]
    in_turn = train({}, env_id="probes:ShortOrLong-v0", eval_episodes=4)
    assert sorted(in_turn.results["eval"]["deterministic"]) == [1, 1, 100, 100]


@one_of_each
def test_run_trained_without_evaluation_can_be_evaluated(script, train):
    returns = script.evaluate(script.Args(evaluate=train({"lengths": [2]}).folder))
    assert returns == {"deterministic": [2] * 10, "stochastic": [2] * 10}


def test_policy_needs_only_its_own_file(script, train, tmp_path):
    shutil.copy(train(RANDOM).folder / "policy.pt", tmp_path)
    policy = script.load_policy(tmp_path)
    assert len({str(policy.reset() or policy([0.5])) for _ in range(20)}) == 1
    assert len({str(policy([0.5], deterministic=False)) for _ in range(500)}) > 1
    with pytest.raises(ValueError, match="shape"):
        policy([0.5, 0.5])
