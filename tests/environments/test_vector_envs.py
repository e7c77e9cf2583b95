"""A vector environment gives the transitions that single ones give, or is refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import dqn
import ppo_discrete
from harness import actions_for, one_of_each, only, stored, weights
from probes import Probe


def test_next_step_environment_gives_the_same_run_as_single_ones(script, train):
    def makers():  # one terminates after 3 steps, and one is cut after 5
        actions = actions_for(script)
        return [lambda: Probe(actions, lengths=[3]), lambda: TimeLimit(Probe(actions), 5)]

    singles = iter(makers())
    single = train(make_env=lambda: next(singles)(), num_envs=2)
    run = train(make_env=lambda: SyncVectorEnv(makers()), num_envs=2, eval_episodes=2)
    np.testing.assert_equal(stored(run), stored(single))
    assert torch.equal(weights(run.folder), weights(single.folder))
    assert run.results["eval"] == {"deterministic": [3, 5], "stochastic": [3, 5]}


@only(ppo_discrete, dqn)
def test_native_cartpole_gives_what_a_single_one_would(script, train, spy):
    limit, made = 14, spy(gym, "make")
    task = dict(env_id="CartPole-v1", env_kwargs={"max_episode_steps": limit}, eval_episodes=3)
    run = train(**task, native_envs=True, num_envs=4, total_timesteps=480)
    assert not made and run.results["updates"] > 0
    assert len(run.added) == run.results["global_step"]
    single, ages = gym.make("CartPole-v1").unwrapped, [0] * 4
    for step in run.added:
        single.reset()
        single.state = step.observation
        after, reward, terminated, *_ = single.step(step.action.item())
        assert step.next_observation == pytest.approx(after, abs=1e-5)
        assert ages[step.env] or np.abs(step.observation).max() <= 0.05
        ages[step.env] += 1
        ended = terminated or ages[step.env] == limit
        assert (step.reward, step.terminated, step.done) == (reward, terminated, ended)
        ages[step.env] *= not ended
    assert {step.terminated for step in run.added if step.done} == {False, True}
    assert [8 <= x <= limit for x in run.results["eval"]["deterministic"]] == [True] * 3


@only(dqn)
def test_native_envs_without_an_entry_point_is_refused(train):
    with pytest.raises(gym.error.Error, match="vector entry point"):
        train(env_id="Acrobot-v1", native_envs=True)


@one_of_each
@pytest.mark.parametrize(
    "mode, declared",
    [
        (AutoresetMode.SAME_STEP, {"autoreset_mode": AutoresetMode.SAME_STEP}),
        (AutoresetMode.SAME_STEP, {"autoreset_mode": "SameStep"}),
        (AutoresetMode.SAME_STEP, {}),
        (AutoresetMode.DISABLED, {"autoreset_mode": AutoresetMode.DISABLED}),
    ],
    ids=["same step", "as a word", "undeclared", "disabled"],
)
def test_other_autoreset_mode_is_refused_with_the_wrappers_name(script, train, mode, declared):
    envs = SyncVectorEnv([lambda: Probe(actions_for(script), lengths=[3])], autoreset_mode=mode)
    envs.metadata = declared
    with pytest.raises(script.RunError, match="onefile_rl.wrappers.NextStep"):
        train(make_env=lambda: envs)
    assert len(envs.envs[0].seen) == (0 if declared else 3)
