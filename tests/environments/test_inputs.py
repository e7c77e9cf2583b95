"""What an environment or a user gives is read as it was meant, or fails loudly."""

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
    one_of_each,
    one_step,
    only,
    results,
    settings,
    stored,
    weights,
)
from untidy import (
    Configured,
    Licensed,
    MixedInfos,
    NoInfo,
    NoOptions,
    NoSeed,
    Once,
    PairAndNoInfo,
    Sight,
    Spelled,
    Wandering,
    habit,
)


@only(dqn)
@pytest.mark.parametrize(
    "sight, cause",
    [
        ("floats as bytes", "float64.*uint8"),
        ("grey floats as bytes", "float32.*uint8"),
        ("floats as bytes, in a Dict", "float64.*uint8"),
        ("300 as a byte", "int64.*uint8"),
        ("channels swapped", "shape"),
        ("table transposed", "shape"),
        ("-1 of 4", "not in its space"),
        ("4 of 4", "not in its space"),
        ("1.5 of 4", "float64.*int64"),
        ("-1 in a Tuple", "not in its space"),
        ("dial past its end", "not in its space"),
        ("0.7 as an integer", "float64.*int64"),
        ("0.7 as a bit", "float64.*int8"),
        ("missing key", "speed"),
    ],
)
@pytest.mark.parametrize("after", [0, 3], ids=["at once", "later"])
def test_observation_outside_its_space_is_refused(script, train, sight, cause, after):
    with pytest.raises(Exception, match=cause):
        train(**habit(script, Sight, sight=sight, after=after))
    assert len(probes.opened[0].seen) == after


@one_of_each
def test_observation_that_overshoots_its_bounds_is_kept_as_it_is(script, train):
    assert stored(train(**habit(script, Sight, sight="overshoot")))[0][0].tolist() == [1.5, -7]


@one_of_each
def test_any_spelling_of_a_step_gives_the_same_run(script, train):
    tidy, *others = (
        train(**habit(script, Spelled, spelling=spelling), **one_step(script, 24), num_envs=2)
        for spelling in ("tidy", "0, then True", "integers", "floats", "arrays")
    )
    for run in others:
        assert set(stored(run)[3]) == {0, np.float32(run.args.gamma)}, run.args.env_kwargs
        assert torch.equal(weights(run.folder), weights(tidy.folder)), run.args.env_kwargs


@only(dqn)
@pytest.mark.parametrize(
    "kind, cause",
    [(NoSeed, "seed"), (NoOptions, "options"), (NoInfo, "expected 2"), (PairAndNoInfo, "dict")],
)
def test_older_reset_is_told_what_to_change(script, train, kind, cause):
    with pytest.raises(Exception, match=cause):
        train(**habit(script, kind))


@only(dqn)
@pytest.mark.parametrize("limit", [None, 9])  # TimeLimit unpacks the step too
def test_older_step_is_told_what_to_change(script, train, limit):
    with pytest.raises(ValueError, match="expected 5, got 4"):
        train(**habit(script, Spelled, spelling="four values", max_episode_steps=limit))


@only(dqn)
@pytest.mark.parametrize("spelling, cause", [("two rewards", "size 1"), ("no reward", "reward")])
def test_reward_that_is_not_one_number_is_never_learned_from(script, train, spelling, cause):
    with pytest.raises(Exception, match=cause):
        train(**habit(script, Spelled, spelling=spelling))
    assert len(probes.opened[0].seen) == 1


@pytest.mark.parametrize("sight", ["image in a Dict", "image deep inside", "mission text"])
def test_nested_image_is_convolved(script, train, spy, sight):
    inputs = spy(torch.nn.Conv2d, "forward", lambda arguments, _: arguments[1].shape[1:])
    run = train(**habit(script, Sight, sight=sight), eval_episodes=1, eval_max_steps=2)
    assert set(inputs) == {(3, 6, 8)} and run.results["updates"] > 0


@one_of_each
def test_mission_that_cannot_be_flattened_names_a_wrapper_that_works(script, train):
    task = habit(script, Sight, sight="mission space")
    with pytest.raises(script.RunError, match="FilterObservation"):
        train(**task)

    def filtered():
        return gym.wrappers.FilterObservation(Sight(**task["env_kwargs"]), ["image", "direction"])

    assert train(make_env=filtered).results["updates"] > 0


@one_of_each
@pytest.mark.parametrize("envs", [1, 3])
def test_environment_that_can_be_built_only_once_trains_and_is_evaluated(script, train, envs):
    run = train(**habit(script, Once), num_envs=envs, eval_episodes=4)
    assert run.results["eval"] == {"deterministic": [3] * 4, "stochastic": [3] * 4}
    assert [probe.closed for probe in probes.opened] == [True] * envs


@one_of_each
def test_episodes_that_end_together_all_reach_the_chart(script, train):
    run = train({"lengths": [2], "rewards": list(range(20))}, num_envs=20, **one_step(script, 80))
    points = EventAccumulator(str(run.folder)).Reload().Scalars("charts/episodic_return")
    assert np.mean([point.value for point in points]) == 19
    assert (np.diff([point.step for point in points]) > 0).all()  # TensorBoard keeps one a step


@only(dqn)
@pytest.mark.parametrize(
    "name, cause",
    [("Warehouse-v0", "Warehouse"), ("depot/Warehouse-v2", "depot"), ("CartPol-v1", "CartPole")],
)
def test_unregistered_id_is_one_line(refusal, name, cause):
    assert cause in refusal(env_id=name)


@one_of_each
def test_env_kwargs_come_back_exactly_on_resume(script, train):
    layout = {1: "wall", "size": (3, 4), (0, 1): [{"at": (0, 1.5)}, None, True]}
    folder = train(**habit(script, Configured, layout=layout), total_timesteps=24).folder
    train(resume=folder, total_timesteps=48)
    assert [repr(probe.layout) for probe in probes.opened] == [repr(layout)] * 2


@only(dqn)
@pytest.mark.parametrize("thing", [Path("map.txt"), np.ones(2), lambda: 0, threading.Lock()])
def test_env_kwarg_that_cannot_be_saved_is_refused_at_the_start(script, train, thing):
    with pytest.raises(script.RunError, match="env_kwargs cannot be saved"):
        train(**habit(script, Configured, layout=thing), run_dir="a")
    assert not probes.opened and not Path("a").exists()


@one_of_each
@pytest.mark.parametrize("word", ["1e6", "10e5", "1_000_000"])
def test_spellings_of_a_million(parsed, word):
    assert repr(parsed(total_timesteps=word).total_timesteps) == "1000000"


@one_of_each
@pytest.mark.parametrize("word", ["1.5", "1e-3", "2.55e1", "inf"])
def test_count_that_is_not_whole_is_refused(parsed, capsys, word):
    with pytest.raises(SystemExit):
        parsed(seed=word)
    assert "--seed" in capsys.readouterr().err


@one_of_each
def test_tilde_is_the_home_folder(script, main, monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    main(**settings(script, {"lengths": [2]}, total_timesteps=24), run_dir="~/runs/a")
    main(resume="~/runs/a", total_timesteps=48)
    main(evaluate="~/runs/a")
    assert script.load_policy("~/runs/a").agent.timesteps == 48
    assert Path("home/runs/a/policy.pt").exists() and not Path("~").exists()


@only(*PPOS)
def test_environment_that_cannot_be_built_twice_is_told_of_num_envs(script):
    with pytest.raises(ConnectionError, match="(?s)licence.*--num-envs 1"):
        script.train(script.Args(**habit(script, Licensed)))


@one_of_each
@pytest.mark.parametrize("run_dir", ["runs/a", None])
def test_run_is_saved_where_it_was_launched(script, train, tmp_path, run_dir):
    train(**habit(script, Wandering), run_dir=run_dir, eval_episodes=1, eval_frequency=24)
    (folder,) = (tmp_path / "runs").iterdir()
    assert results(folder)["global_step"] == 48 and (folder / "best/policy.pt").exists()
    train(resume=folder.relative_to(tmp_path), total_timesteps=72)
    assert script.load_policy(folder).agent.timesteps == 72
    scored = script.evaluate(script.Args(evaluate=folder.relative_to(tmp_path)))
    assert scored["deterministic"] == [3] and Path.cwd() == tmp_path


@one_of_each
def test_infos_of_any_type_reach_the_loop(script, train):
    infos = train(**habit(script, MixedInfos), num_envs=2).envs.infos
    assert infos["cost"].tolist() == [0, 0.5] and infos["x"].tolist() == [None, None]
    assert infos[7].tolist() == [[1, 1]] * 2


@only(dqn)
def test_environment_that_is_refused_is_closed(refusal):
    assert "sac.py" in refusal(env_id="probes:Probe-v0", env_kwargs={"actions": "box"})
    assert [probe.closed for probe in probes.opened] == [True]
