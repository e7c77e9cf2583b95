"""Observations and rewards in any units, and images of any size, are learned with no flag."""

import numpy as np
import pytest
import torch

import dqn
import ppo_continuous
import ppo_discrete
import ppo_recurrent
import probes
import rainbow
import sac
from harness import charts, first_network, one_step, only, stored
from untidy import Cue, Sight, habit

REPLAY = dict(total_timesteps=144, learning_starts=64, batch_size=16)
Q_LEARNING = REPLAY | dict(train_frequency=1, anneal_lr=False, learning_rate=1e-2)
PPO = dict(total_timesteps=320, num_steps=32, learning_rate=3e-3, anneal_lr=False)
LONG_ROLLOUTS = PPO | dict(total_timesteps=1024, num_envs=16, num_steps=128, update_epochs=6)
BUDGETS = {  # the normalising, the support and the temperature stay at their defaults
    ppo_continuous: PPO,
    ppo_discrete: PPO,
    ppo_recurrent: LONG_ROLLOUTS | dict(memory_size=32),
    sac: REPLAY | dict(total_timesteps=192, policy_lr=3e-3, q_lr=1e-2),
    dqn: Q_LEARNING,
    rainbow: Q_LEARNING,
}
IMAGE_BUDGETS = {  # convolutions need smaller steps, and so more of them
    ppo_discrete: dict(total_timesteps=640, learning_rate=1e-3),
    ppo_recurrent: dict(total_timesteps=2048, learning_rate=1.5e-3),
    sac: dict(total_timesteps=300, policy_lr=1e-3, q_lr=1e-3, hidden_sizes=(64, 64), batch_size=32),
    dqn: dict(learning_rate=5e-3),
    rainbow: dict(total_timesteps=208, learning_rate=3e-3),
}


@pytest.mark.parametrize(
    "task",
    [
        {"cue": "price"},
        {"cue": "tiny beside huge"},
        {"pays": [0, 0.001]},
        {"pays": [1000, 10_000]},
        {"cue": "last row"},
        {"cue": "codes"},
        {"cue": "market"},
        {"cue": "camera and gauge"},
    ],
    ids=lambda task: str(*task.values()),
)
def test_cue_is_learned(script, train, task):
    budget = dict(hidden_sizes=(32,)) | BUDGETS[script]
    if task.get("cue") in ("last row", "codes", "market", "camera and gauge"):
        budget |= IMAGE_BUDGETS.get(script, {})
    if task.get("cue") == "camera and gauge":  # twice the observations, and no linear rule
        if script in (ppo_continuous, ppo_discrete):
            budget |= LONG_ROLLOUTS | dict(total_timesteps=1536, learning_rate=1e-2)
        if script is ppo_discrete:
            budget |= dict(total_timesteps=1024, learning_rate=3e-3, ent_coef=0.2)
        if script in (dqn, rainbow):
            budget |= dict(total_timesteps=400, learning_starts=200, batch_size=32)
            budget |= dict(hidden_sizes=(64, 64), learning_rate=2e-3)
        if script is ppo_recurrent:  # with no entropy bonus, it settles before it finds the rule
            budget |= dict(total_timesteps=3072, num_envs=32, learning_rate=1.5e-3, ent_coef=0.5)
        budget["total_timesteps"] *= 2
    run = train(**habit(script, Cue, **task), **budget)
    policy, env = script.load_policy(run.folder), probes.opened[0]
    for shown, observation in enumerate(env.cues):
        policy.reset()
        assert env.merit(shown, policy(observation)) > 0.8


@pytest.mark.parametrize(
    "name, rows, columns", [("auto", 38, 38), ("auto", 41, 47), ("auto", 96, 50), ("other", 38, 51)]
)
def test_convolutions_see_every_pixel(script, name, rows, columns):
    if name == "other":
        name = "a3c" if "a3c" in script.CONVOLUTIONS else "data-efficient"
    image = torch.ones(1, 1, rows, columns, requires_grad=True)
    encoder = script.convolutions(script.Args(convolutions=name), image)
    for weight in encoder.parameters():
        torch.nn.init.constant_(weight, 0.1)  # so that no ReLU hides a pixel
    encoder(image).sum().backward()
    assert image.grad.all()


def test_camera_is_kept_as_bytes_and_convolved(script, train, spy):
    inputs = spy(torch.nn.Conv2d, "forward", lambda arguments, _: arguments[1].shape[1:])
    kept = stored(train(**habit(script, Sight, sight="camera"), total_timesteps=24))
    assert kept[0].dtype == kept[4].dtype == np.uint8 and (kept[0] == 128).all()
    assert inputs[0] == (3, 96, 96)


def test_camera_beside_a_gauge_is_convolved(script, train, spy):
    images = spy(torch.nn.Conv2d, "forward", lambda arguments, _: arguments[1].shape[1:])
    kept = stored(train(**habit(script, Cue, cue="camera and gauge")))[0]
    assert set(images) == {(3, 5, 5)}
    assert set(kept[:, :-1].flat) == {0, 255} and set(kept[:, -1]) == {300, 301.5}


def test_normalizer_has_statistics_for_each_channel(script):
    images = torch.tensor([[0, 100, 7], [2, 200, 7]], dtype=torch.uint8)[..., None, None]
    images = images.expand(2, 3, 4, 5)
    normalizer = script.Normalizer((3, 1, 1), 255.0)
    normalizer.clip = None
    normalizer.measure(images)
    assert normalizer.mean.flatten().tolist() == [1, 150, 7]
    assert normalizer(images)[:, :, 3, 4].tolist() == [[-1, -1, 0], [1, 1, 0]]


def test_experience_stays_raw(script, train):
    run = train(**habit(script, Cue, cue="price", pays=[0, 1e4]), **one_step(script, 48))
    observations, _, rewards, _, next_observations = stored(run)
    assert set(observations.flat) == set(next_observations.flat) == {30_000, 30_500}
    assert rewards.tolist() == pytest.approx(charts(run.folder)["charts/episodic_return"])
    assert rewards.max() > 5000


@only(sac, dqn, rainbow)
def test_policy_file_alone_has_the_statistics(script, train):
    run = train({"observations": "near 1000"})
    (run.folder / "checkpoint.pt").unlink()
    trained, loaded = (
        next(x for x in first_network(agent).modules() if isinstance(x, script.Normalizer))
        for agent in (run.agent, script.load_policy(run.folder).agent)
    )
    assert 900 < loaded.mean < 1100 and 50 < loaded.std < 150
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict())


@only(dqn, rainbow)
def test_game_presets_do_not_normalise(script):
    for preset in script.PRESETS:
        args = script.Args(preset=preset)
        assert args.norm_obs == (preset == "vector"), preset
        assert preset == "vector" or not args.norm_reward, preset


@only(sac)
def test_fixed_temperature_turns_reward_scaling_off_unless_asked(script, parsed):
    for given, scaled in [
        ({}, True),
        ({"autotune": False}, False),
        ({"autotune": False, "norm_reward": True}, True),
    ]:
        assert parsed(**given).norm_reward == script.Args(**given).norm_reward == scaled
