"""What an environment or a user gives is read as it was meant, or refused with a remedy."""

import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dqn
import probes
from harness import (
    PPOS,
    SCRIPTS,
    actions_for,
    charts,
    one_of_each,
    one_step,
    only,
    settings,
    stored,
    weights,
)
from untidy import OLD_RESETS, Configured, GlobalDice, Once, Sight, Spelled, habit

atari_scripts = only(*(x for x in SCRIPTS if "atari" in getattr(x, "PRESETS", ())))


def first_observation(script, kind, changes=None, **arguments):
    """What the training loop is given at its start, for each environment."""
    args = script.Args(**habit(script, kind, **arguments), **{"num_envs": 1} | (changes or {}))
    with script.Environments(args, None) as envs:
        envs.restart(iter(script.derive_seeds(args.num_envs, args.seed)))
        return envs.observe()


@pytest.mark.parametrize(
    "sight, space, value",
    [
        ("floats as bytes", "uint8", "0.25"),
        ("grey floats as bytes", "uint8", "0.5"),
        ("floats as bytes, in a Dict", "uint8", "0.5"),
        ("300 as a byte", "uint8", "300"),
        ("channels swapped", "(6, 8, 3)", "(3, 6, 8)"),
        ("table transposed", "(2, 5)", "(5, 2)"),
        ("-1 of 4", "Discrete(4)", "-1"),
        ("4 of 4", "Discrete(4)", ": 4"),
        ("1.5 of 4", "Discrete(4)", "1.5"),
        ("-1 in a Tuple", "Discrete(4)", "-1"),
        ("dial past its end", "MultiDiscrete([3 3])", "7"),
        ("0.7 as an integer", "Box(0, 9, (2,), int64)", "0.7"),
        ("0.7 as a bit", "MultiBinary(2)", "0.7"),
        ("missing key", "Dict", "speed"),
    ],
)
def test_observation_outside_its_space_is_refused(script, sight, space, value):
    with pytest.raises(script.RunError) as refused:
        first_observation(script, Sight, sight=sight)
    assert space in str(refused.value) and value in str(refused.value)
    assert len(str(refused.value).splitlines()) <= 2


def test_observation_that_goes_wrong_later_is_refused(script, refusal):
    late = habit(script, Sight, sight="-1 of 4", after=30)
    assert "Discrete(4): -1" in refusal(**settings(script, **late))
    assert len(probes.opened[0].seen) == 30


@pytest.mark.parametrize(
    "sight, meant",
    [
        ("overshoot", [1.5, -7]),
        ("whole floats", [3, 2]),
        ("bare number", [0.5]),
        ("column", [3, 2]),
        ("state in an array", [0, 1, 0]),
        ("resized frame", [127] * 9),
    ],
)
def test_loose_observation_is_read_as_meant(script, sight, meant):
    assert first_observation(script, Sight, sight=sight).tolist() == [meant]


def test_any_spelling_of_a_step_gives_the_same_run(script, train):
    tidy, *others = (
        train(**habit(script, Spelled, spelling=spelling), **one_step(script, 24), num_envs=2)
        for spelling in ("tidy", "0, then True", "integers", "floats", "arrays", "None")
    )
    for run in others:
        assert set(stored(run)[3]) == {0, np.float32(run.args.gamma)}, run.args.env_kwargs
        assert torch.equal(weights(run.dir), weights(tidy.dir)), run.args.env_kwargs


def complaint(train, **changes):
    with pytest.raises(Exception) as raised:
        train(**changes, run_dir="a")
    assert not Path("a/checkpoint.pt").exists()
    return str(raised.value)


@pytest.mark.parametrize("kind", OLD_RESETS)
def test_older_reset_is_told_what_to_change(script, train, kind):
    needed = {"NoSeed": "seed", "NoOptions": "options"}.get(kind.__name__, "observation, info")
    assert needed in complaint(train, **habit(script, kind))


@pytest.mark.parametrize("limit", [None, 9])  # TimeLimit unpacks the step too
def test_older_step_is_told_what_to_change(script, train, limit):
    older = habit(script, Spelled, spelling="four values", max_episode_steps=limit)
    assert "expected 5, got 4" in complaint(train, **older)


@pytest.mark.parametrize("spelling", ["two rewards", "no reward"])
def test_reward_that_is_not_one_number_is_never_learned_from(script, train, spelling):
    complaint(train, **habit(script, Spelled, spelling=spelling))


@pytest.mark.parametrize("sight", ["image in a Dict", "image deep inside", "mission text"])
def test_nested_image_is_convolved(script, train, spy, sight):
    inputs = spy(torch.nn.Conv2d, "forward", lambda arguments, _: arguments[1].shape[1:])
    run = train(**habit(script, Sight, sight=sight), eval_episodes=1, eval_max_steps=2)
    assert set(inputs) == {(3, 6, 8)} and run.results["updates"] > 0


def test_mission_that_cannot_be_flattened_names_a_wrapper_that_works(script, train):
    task = habit(script, Sight, sight="mission space")
    assert "FilterObservation" in complaint(train, **task)

    def filtered():
        return gym.wrappers.FilterObservation(Sight(**task["env_kwargs"]), ["image", "direction"])

    assert train(make_env=filtered).results["updates"] > 0


@pytest.mark.parametrize("envs", [1, 3])
def test_environment_that_can_be_built_only_once_trains_and_is_evaluated(script, train, envs):
    run = train(**habit(script, Once), num_envs=envs, eval_episodes=4)
    assert run.results["eval"] == {"deterministic": [3] * 4, "stochastic": [3] * 4}
    assert [probe.closed for probe in probes.opened] == [True] * envs


@one_of_each
def test_workers_draw_their_own_global_random_numbers(script):
    def draws(seed):
        workers = dict(num_envs=3, async_envs=True, seed=seed)
        numpys, pythons, processes = first_observation(script, GlobalDice, workers).T
        assert len(set(processes.tolist())) == 3
        return numpys.tolist() + pythons.tolist()

    first = draws(1)
    assert draws(1) == first
    assert len({*first, *draws(2)}) == 12


@only(dqn)
def test_resumed_workers_do_not_repeat_their_global_random_numbers(script, train):
    first = train(**habit(script, GlobalDice), async_envs=True, total_timesteps=6)
    run = train(resume=first.dir, total_timesteps=12)
    numpys = stored(run)[0][:, 0].tolist()
    assert len(set(numpys)) == len(numpys) == 12


@pytest.mark.parametrize(
    "envs, expected", [(4, [0, 2, 4, 6] * 2), (20, [19])], ids=["each", "mean"]
)
def test_episodes_that_end_together_all_reach_the_chart(script, train, envs, expected):
    probe = {"lengths": [2], "rewards": list(range(envs))}
    run = train(probe, num_envs=envs, **one_step(script, 4 * envs))
    points = EventAccumulator(str(run.dir)).Reload().Scalars("charts/episodic_return")
    assert [point.value for point in points] == expected
    assert (np.diff([point.step for point in points]) > 0).all()  # TensorBoard keeps one a step


@pytest.mark.parametrize("name", ["Warehouse-v0", "depot/Warehouse-v2", "Warehouse", "CartPol-v1"])
def test_unregistered_id_is_shown_the_module_form(refusal, name):
    message = refusal(env_id=name)
    assert name in message and "module:Name-v0" in message


@atari_scripts
@pytest.mark.parametrize(
    "name", ["Pong-v4", "Pong-v0", "ale_py:Pong-v4", "PongNoFrameskip-v4", "ALE/Pong-v5"]
)
def test_every_name_of_an_atari_game_takes_the_preset(script, name):
    assert script.Args(env_id=name).preset == "atari"


@atari_scripts
@pytest.mark.parametrize("name", ["Pong-v4", "ALE/Backgammon-v5"])  # the second has no no-op
def test_atari_game_trains_with_its_limit_in_timesteps(script, train, name):
    run = train(
        env_id=name, env_kwargs={"max_episode_steps": 10}, num_envs=1, **one_step(script, 20)
    )
    assert stored(run)[0].shape[1:] == (4 * 84 * 84,) and run.results["updates"] > 0
    assert charts(run.dir)["charts/episodic_length"] == [10, 10]


def test_env_kwargs_come_back_exactly_on_resume(script, train):
    layout = {1: "wall", "size": (3, 4), (0, 1): [{"at": (0, 1.5)}, None, True]}
    folder = train(**habit(script, Configured, layout=layout), total_timesteps=24).dir
    train(resume=folder, total_timesteps=48)
    assert [repr(probe.layout) for probe in probes.opened] == [repr(layout)] * 2


@pytest.mark.parametrize("thing", [Path("map.txt"), np.ones(2), lambda: 0, threading.Lock()])
def test_env_kwarg_that_cannot_be_saved_is_refused_at_the_start(script, train, thing):
    with pytest.raises(script.RunError, match="make_env="):
        train(**habit(script, Configured, layout=thing), run_dir="a")
    assert not probes.opened and not Path("a").exists()


@pytest.mark.parametrize("word", ["1e6", "1E+6", "0.1e7", "1_000_000"])
def test_spellings_of_a_million(script, parsed, word):
    typed = parsed(total_timesteps=word, checkpoint_frequency=word)
    for args in (typed, script.Args(total_timesteps=1e6, checkpoint_frequency=1e6)):
        assert repr(args.total_timesteps) == repr(args.checkpoint_frequency) == "1000000"


@one_of_each
@pytest.mark.parametrize("word", ["1.5", "1e-3", "2.55e1", "inf"])
def test_count_that_is_not_whole_is_refused(parsed, capsys, word):
    with pytest.raises(SystemExit):
        parsed(seed=word)
    assert "--seed" in capsys.readouterr().err


def test_tilde_is_the_home_folder(script, main, monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    main(**settings(script, {"lengths": [2]}, total_timesteps=24), run_dir="~/runs/a")
    main(resume="~/runs/a", total_timesteps=48)
    main(evaluate="~/runs/a")
    assert script.load_policy("~/runs/a").agent.timesteps == 48
    assert Path("home/runs/a/policy.pt").exists() and not Path("~").exists()


@only(*PPOS)
def test_environment_that_cannot_be_built_twice_is_told_of_num_envs(script, train):
    def make():
        if probes.opened:
            raise ConnectionError("The licence is in use.")
        return probes.Probe(actions_for(script))

    with pytest.raises(ConnectionError, match="(?s)licence.*--num-envs 1"):
        train(make_env=make, num_envs=8)


@one_of_each
def test_infos_of_any_type_and_shape_reach_the_loop(script, train):
    class Chatty(probes.Probe):
        def step(self, action):
            *outcome, _ = super().step(action)
            cost = 0.5 if self.reward == 2 else 0
            return *outcome, {
                "cost": cost,
                "at": {"cost": cost},
                7: np.ones(self.reward),
                "x": None,
            }

    run = train(make_env=lambda: Chatty(actions_for(script), rewards=[1, 2]), num_envs=2)
    expected = [
        {"cost": 0, "at": {"cost": 0}, 7: np.ones(1), "x": None},
        {"cost": 0.5, "at": {"cost": 0.5}, 7: np.ones(2), "x": None},
    ]
    np.testing.assert_equal([step.info for step in run.added[:2]], expected)


@only(dqn)
@pytest.mark.parametrize(
    "actions, convolutions, cause", [("box", "auto", "sac.py"), ("discrete", "small", "an image")]
)
def test_environment_that_is_refused_is_closed(refusal, actions, convolutions, cause):
    task = dict(env_id="probes:Probe-v0", env_kwargs={"actions": actions})
    assert cause in refusal(**task, convolutions=convolutions)
    assert [probe.closed for probe in probes.opened] == [True]


@atari_scripts
def test_atari_ram_is_never_taken_for_pixels(refusal):
    assert "RAM" in refusal(env_id="ALE/Pong-v5", env_kwargs={"obs_type": "ram"})


@only(dqn)
@pytest.mark.parametrize("seed", [4, 6])
def test_native_atari_trains_is_evaluated_and_stores_each_frame_once(script, train, spy, seed):
    seen = spy(script.Agent, "act", lambda inputs, _: inputs[1][0].numpy())
    short = dict(eval_episodes=1, eval_max_steps=5, total_timesteps=20, seed=seed)
    run = train(env_id="ALE/Breakout-v5", native_envs=True, **short)
    assert run.experience.frames.shape[1] == 84 * 84 and run.results["eval"]["deterministic"]
    np.testing.assert_equal(stored(run)[0], seen[:20])
