"""--frame-stack shows the policy what gymnasium's wrapper would, for any observation."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import FlattenObservation, FrameStackObservation

import probes
import sac
from harness import one_step, stored, weights


def gymnasiums_stacks(probe, steps):
    """The flat stack before and after each step of episodes that a time limit cuts."""
    env = FrameStackObservation(FlattenObservation(gym.make("Probe-v0", **probe)), 3)
    pairs, over = [], True
    for _ in range(steps):
        before = env.reset()[0].ravel() if over else pairs[-1][1]
        after, _, _, over, _ = env.step(env.action_space.sample())
        pairs.append((before, after.ravel()))
    return np.swapaxes(pairs, 0, 1)


@pytest.mark.parametrize("kind", ["count", "reused", "nested", "thumbnail"])
def test_acting_and_learning_see_gymnasiums_stacks(script, train, spy, kind):
    acted_on = spy(script.Agent, "act", lambda arguments, _: arguments[1][0].copy())
    probe = {"observations": kind, "max_episode_steps": 5}
    no_warm_up = dict(learning_starts=0) if script is sac else {}  # in which it does not act
    kept = stored(train(probe, frame_stack=3, **one_step(script, 24), **no_warm_up))
    befores, afters = gymnasiums_stacks(probe | {"disable_env_checker": True}, 24)
    resets = np.s_[5::6]  # the action that follows an ending goes nowhere
    np.testing.assert_array_equal(np.delete(acted_on, resets, 0), befores)
    np.testing.assert_array_equal(kept[0], befores)
    np.testing.assert_array_equal(kept[4], afters)


def test_stack_holds_nothing_of_another_episode_or_environment(script, train):
    run = train({"lengths": [3, 5]}, frame_stack=4, num_envs=2, **one_step(script, 48))
    counts = [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 2], [0, 1, 2, 3], [1, 2, 3, 4]]
    expected = [counts[t % env.length] for env in probes.opened for t in range(len(env.seen))]
    assert sorted(stored(run)[0].tolist()) == sorted(expected)


def test_stacked_images_are_channels_beside_stacked_gauges(script, train):
    run = train({"observations": "thumbnail and count"}, frame_stack=2, total_timesteps=24)
    encoder = next(x for x in run.agent.modules() if isinstance(x, script.Encoder))
    images, counts = encoder.split(torch.from_numpy(run.added[7].observation[None]))
    env = probes.opened[0]
    frames = [env.observe(env)["view"].transpose(2, 0, 1) for env.count in (6, 7)]
    assert counts.tolist() == [[6, 7]]
    np.testing.assert_array_equal(images[0], np.concatenate(frames))


def test_loaded_policy_keeps_its_own_stack_until_reset(script, train, spy):
    policy = script.load_policy(train(frame_stack=3).folder)
    seen = spy(script.Agent, "act", lambda arguments, _: arguments[1][0].tolist())
    array = np.zeros(1, np.float32)
    for episode in ([1, 2, 3, 4], [8, 9]):
        for array[0] in episode:
            policy(array)
        policy.reset()
    assert seen == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [8, 8, 8], [8, 8, 9]]


def test_evaluation_has_a_stack_of_its_own(script, train, spy):
    plain = train(probes.RANDOM, frame_stack=3)
    evaluated = train(probes.RANDOM, frame_stack=3, eval_episodes=1, eval_frequency=7)
    assert torch.equal(weights(evaluated.folder), weights(plain.folder))

    folder = train({"lengths": [3]}, frame_stack=2).folder
    seen = spy(script.Agent, "act", lambda arguments, _: arguments[1][0].tolist())
    script.evaluate(script.Args(evaluate=folder, eval_episodes=2))
    assert seen == [[0, 0], [0, 1], [1, 2]] * 4
