"""The worked edits of PPO: a limit on costs, cloning, pink noise and distillation."""

from functools import partial

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

import ppo_continuous
import ppo_discrete
from costs import Throttle
from harness import checkpoint
from state_machine import Machine

SMALL = dict(hidden_sizes=(16,), num_minibatches=2, update_epochs=4, num_steps=200, num_envs=4)
ONE_ROLLOUT = dict(num_steps=8_000, total_timesteps=8_000)


def mean_cost(policy):
    """Of an episode of Throttle, whose cost is its action, as the policy explores."""
    return sum(policy([step], deterministic=False)[0] for step in [*range(5)] * 100) / 100


def test_lagrangian_keeps_a_limit_that_ppo_breaks_across_a_resume(patched, spy):
    settings = SMALL | dict(learning_rate=5e-3, total_timesteps=12_000, eval_episodes=1, gamma=0.9)
    plain = ppo_continuous.Args(**settings | dict(total_timesteps=3_000, run_dir="plain"))
    ppo_continuous.train(plain, make_env=Throttle)
    assert mean_cost(ppo_continuous.load_policy("plain")) > 4

    script = patched("lagrangian", "ppo_continuous")
    args = script.Args(**settings, cost_limit=1.5, run_dir="a", eval_frequency=6_000)
    script.train(args, on_evaluation=lambda *_: True, make_env=Throttle)
    halfway = checkpoint("a")["attributes"]["multiplier"]
    multipliers = spy(script.Agent, "update", lambda arguments, _: arguments[0].multiplier)
    script.train(script.Args(resume="a"), make_env=Throttle)
    assert halfway > 0.5
    assert np.ptp([halfway, *multipliers]) < 0.3  # undamped, it swings between 0 and 2
    assert 1.2 < mean_cost(script.load_policy("a")) < 1.5 * 1.1


def test_lagrangian_refuses_a_task_with_no_cost(patched):
    script = patched("lagrangian", "ppo_continuous")
    with pytest.raises(script.RunError, match="cost"):
        script.train(script.Args())


def swing_up(observation):
    """Pumps energy into the pendulum, and catches it near the top."""
    cos, sin, speed = observation
    if cos > 0.9:
        torque = -10 * np.arctan2(sin, cos) - 2 * speed
    else:
        torque = 0.5 * speed * (15 - 15 * cos - speed**2 / 2)
    return np.float32([np.clip(torque, -2, 2)])


def recorded(env, seed):
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for _ in range(200):
        actions.append(swing_up(observations[-1]))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    ends = dict(terminations=[False] * 200, truncations=[False] * 199 + [True])
    steps = dict(observations=np.array(observations), actions=np.array(actions), rewards=rewards)
    return EpisodeBuffer(**steps, **ends)


@pytest.mark.filterwarnings("ignore::UserWarning")  # that the dataset names no author
def test_cloning_starts_near_the_demonstrators_score(patched, monkeypatch, tmp_path, spy):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    env, script = gym.make("Pendulum-v1"), patched("cloning", "ppo_continuous")
    minari.create_dataset_from_buffers("swing-v0", [recorded(env, i) for i in range(40)], env)
    seeds = range(script.EVALUATION_SEED, script.EVALUATION_SEED + 10)
    demonstrator = np.mean([sum(recorded(env, seed).rewards) for seed in seeds])

    clones = spy(script, "clone")
    results = script.train(script.Args(dataset="swing-v0", total_timesteps=2_048, run_dir="a"))
    assert demonstrator > -200  # where an untrained policy has about -1,200
    assert np.mean(results["eval"]["deterministic"]) > demonstrator - 40
    script.train(script.Args(resume="a", total_timesteps=2_100, eval_episodes=0))
    assert len(clones) == 1
    with pytest.raises(script.RunError, match="spaces"):
        script.train(script.Args(dataset="swing-v0", env_id="MountainCarContinuous-v0"))


def test_pink_noise_finds_the_goal_that_independent_noise_misses(patched, spy):
    script = patched("pink_noise", "ppo_continuous")
    endings = spy(script.Rollout, "add", lambda arguments, _: arguments[1].terminated.sum())

    def goals(**changes):
        endings.clear()
        task = dict(env_id="MountainCarContinuous-v0", num_envs=8, eval_episodes=0)
        script.train(script.Args(**SMALL | task | changes | ONE_ROLLOUT))
        return sum(endings)

    assert goals(pink_noise=True) > goals() == 0


def test_distillation_finds_a_goal_that_ppo_does_not_across_a_resume(patched, monkeypatch):
    """It is 24 steps right in a row, and a step left goes back to the start."""
    monkeypatch.setattr(torch.nn.init, "constant_", lambda *_: None)  # optimism finds it too
    moves = [[(0, 0), (0, state + 1)] for state in range(23)] + [[(0, 0), (1, None)]]
    task = partial(Machine, moves, limit=40)
    given = dict(total_timesteps=10_000, num_steps=512, eval_episodes=1, hidden_sizes=(32,))
    plain = ppo_discrete.train(ppo_discrete.Args(**given, run_dir="plain"), make_env=task)
    script = patched("distillation", "ppo_discrete")
    script.train(script.Args(**given, run_dir="a", eval_frequency=1500), lambda *_: True, task)
    curious = script.train(script.Args(resume="a"), make_env=task)
    assert [x["eval"]["deterministic"] for x in (plain, curious)] == [[0], [1]]


def test_distillations_values_stay_as_they_are_when_both_scales_move(patched):
    script = patched("distillation", "ppo_discrete")
    script.train(script.Args(**SMALL, total_timesteps=400, eval_episodes=0, run_dir="a"))
    agent = script.load_policy("a").agent
    scale, observations = agent.bonus_scale, 0.05 * torch.randn(100, 4)

    def values():
        return scale.mean + scale.unit * agent.bonus_critic(agent.features(observations))

    before = values()
    script.measure_observations(agent, 2 * observations)
    scale.measure(np.linspace(0, 50, 100), np.full(100, 0.9))
    torch.testing.assert_close(values(), before, atol=1e-2, rtol=1e-3)
