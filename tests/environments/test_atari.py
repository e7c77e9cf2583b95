"""Atari games, by any of their names, and however their frames are laid out."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import dqn
import ppo_discrete
import rainbow
from harness import charts, one_step, only, stored

atari_scripts = only(ppo_discrete, dqn, rainbow)


@atari_scripts
@pytest.mark.parametrize(
    "name",
    ["Pong-v4", "Pong-v0", "ale_py:Pong-v4", "PongNoFrameskip-v4", "ALE/Pong-v5", "ALE/Pong"],
)
def test_every_name_of_an_atari_game_takes_the_preset(script, name):
    assert script.Args(env_id=name).preset == "atari"


@atari_scripts
@pytest.mark.parametrize("name", ["Pong-v4", "ALE/Pong", "ALE/Backgammon-v5"])  # last: no no-op
def test_atari_game_trains_with_its_limit_in_timesteps(script, train, name):
    run = train(
        env_id=name, env_kwargs={"max_episode_steps": 10}, num_envs=1, **one_step(script, 20)
    )
    assert stored(run)[0].shape[1:] == (4 * 84 * 84,) and run.results["updates"] > 0
    assert charts(run.folder)["charts/episodic_length"] == [10, 10]


@atari_scripts
def test_atari_ram_is_never_taken_for_pixels(refusal):
    assert "RAM" in refusal(env_id="ALE/Pong-v5", env_kwargs={"obs_type": "ram"})


@only(dqn)
@pytest.mark.parametrize("seed", [4, 6])
def test_native_atari_trains_is_evaluated_and_stores_each_frame_once(script, train, spy, seed):
    seen = spy(script.Agent, "act", lambda inputs, _: inputs[1][0].copy())
    short = dict(eval_episodes=1, eval_max_steps=5, total_timesteps=20, seed=seed)
    run = train(env_id="ALE/Breakout-v5", native_envs=True, **short)
    assert run.experience.frames.shape[1] == 84 * 84 and run.results["eval"]["deterministic"]
    np.testing.assert_equal(stored(run)[0], seen[:20])


@only(ppo_discrete, dqn)
@pytest.mark.parametrize("channels", [1, 4], ids=["the script stacks", "a wrapper stacks"])
def test_atari_with_its_channels_last_is_seen_as_with_them_first(script, train, channels):
    def channels_last():
        game = script.make_env(script.Args(env_id="ALE/Pong-v5"))
        stacks = gym.wrappers.FrameStackObservation(game, channels)
        space = gym.spaces.Box(0, 255, (84, 84, channels), np.uint8)
        return gym.wrappers.TransformObservation(stacks, lambda x: np.moveaxis(x, 0, 2), space)

    def images(**changes):
        run = train(env_id="ALE/Pong-v5", num_envs=1, **one_step(script, 12), **changes)
        encoder = next(x for x in run.agent.modules() if isinstance(x, script.Encoder))
        return encoder.split(torch.from_numpy(stored(run)[0]))[0]

    usual = images()
    assert usual.shape == (12, 4, 84, 84)
    assert torch.equal(images(make_env=channels_last, frame_stack=4 // channels), usual)
