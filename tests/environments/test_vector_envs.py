"""A vector environment, in any autoreset mode, gives the transitions that single ones give."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import dqn
import ppo_discrete
from harness import actions_for, charts, only
from scored import Goal


def outcomes(run, env):
    """One environment's first 14 transitions, less the actions, on which nothing depends."""
    steps = [step for step in run.added if step.env == env][:14]
    names = ("first", "observation", "reward", "next_observation", "terminated", "ended")
    return [[getattr(x, name) for name in names] + [x.info["is_success"]] for x in steps]


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
def test_every_autoreset_mode_gives_the_same_transitions(script, train, mode):
    def makers():  # one terminates after 3 steps, and one is cut after 5
        actions = actions_for(script)
        return [
            lambda: Goal(actions, lengths=[3]),
            lambda: TimeLimit(Goal(actions, lengths=[9]), 5),
        ]

    singles = iter(makers())
    single = train(make_env=lambda: next(singles)(), num_envs=2)
    run = train(
        make_env=lambda: SyncVectorEnv(makers(), autoreset_mode=mode), num_envs=2, eval_episodes=2
    )
    for env in (0, 1):
        np.testing.assert_equal(outcomes(run, env), outcomes(single, env))
    assert 48 <= len(run.added) == run.results["global_step"] <= 50  # a rollout may take one over
    assert run.results["updates"] == single.results["updates"]
    returns = [step.next_observation[0] for step in run.added if step.ended]
    assert charts(run.dir)["charts/episodic_return"] == returns and set(returns) == {3, 5}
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
        assert step.first == (ages[step.env] == 0)
        assert not step.first or np.abs(step.observation).max() <= 0.05
        ages[step.env] += 1
        ended = terminated or ages[step.env] == limit
        assert (step.reward, step.terminated, step.ended) == (reward, terminated, ended)
        ages[step.env] *= not ended
    assert {step.terminated for step in run.added if step.ended} == {False, True}
    assert [8 <= x <= limit for x in run.results["eval"]["deterministic"]] == [True] * 3


@only(ppo_discrete, dqn)
def test_native_envs_without_an_entry_point_is_refused(refusal):
    assert "entry point" in refusal(env_id="Acrobot-v1", native_envs=True)


@only(ppo_discrete, dqn)
def test_same_step_environment_that_declares_no_mode_keeps_its_last_observation(train):
    def make():
        envs = SyncVectorEnv([lambda: Goal("discrete", lengths=[3])], autoreset_mode="SameStep")
        envs.metadata = {}
        return envs

    steps = train(make_env=make).added
    assert [step.next_observation.item() for step in steps] == [1, 2, 3] * 16
    assert [step.observation.item() for step in steps] == [0, 1, 2] * 16
