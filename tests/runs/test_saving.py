"""A run is saved often enough, and a save that goes wrong costs nothing that was saved before."""

import os
import re
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import dqn
import probes
from harness import files, one_of_each, only, results, saved_timesteps


def die():
    signal.raise_signal(signal.SIGKILL)


@one_of_each
@pytest.mark.parametrize(("seconds_to_save", "count"), [(0, 4), (3, 3)])
def test_run_is_saved_by_the_clock_and_less_often_if_that_is_slow(
    script, train, spy, monkeypatch, capsys, seconds_to_save, count
):
    spent = [1000]  # seconds, on a clock that moves only as the test says
    monkeypatch.setattr(script, "monotonic", lambda: sum(spent))
    spy(probes.Probe, "step", lambda *_: spent.append(2))
    spy(torch, "save", lambda *_: spent.append(seconds_to_save / 2))  # a checkpoint and a policy
    train()
    saves = re.findall(r"Saved timestep (\d+)", capsys.readouterr().out)
    assert (saves[0], saves[-1], len(saves)) == ("1", "48", count)


def test_kill_while_saving_leaves_the_previous_checkpoint(train, fork, spy):
    def die_halfway(*_):
        (draft,) = folder.glob("*.partial")
        os.truncate(draft, 100)
        die()

    folder = train().folder
    child = fork(dict(resume=folder, total_timesteps=72), lambda: spy(torch, "save", die_halfway))
    assert child.status() == -signal.SIGKILL
    assert saved_timesteps(folder) == 48
    assert train(resume=folder, total_timesteps=72).results["global_step"] == 72


@only(dqn)
@pytest.mark.parametrize("file", range(1, 7))  # the first save, the evaluation and the last save
def test_kill_while_saving_leaves_no_partial_file(
    command, fork, main, at_call, assert_finished, file
):
    command |= {"eval_frequency": 48}
    assert fork(command, lambda: at_call(torch, "save", file, die)).status() == -signal.SIGKILL
    assert list(Path("a").rglob("*.partial"))
    main(**{"resume": "a"} if Path("a/checkpoint.pt").exists() else command)
    assert not list(Path("a").rglob("*.partial"))
    assert_finished()


@only(dqn)
def test_kill_between_the_last_checkpoint_and_its_policy_is_made_good(
    script, command, fork, main, at_call
):
    command |= {"eval_episodes": 0}
    assert fork(command, lambda: at_call(torch, "save", 4, die)).status() == -signal.SIGKILL
    assert (saved_timesteps("a"), results("a")["global_step"]) == (48, 1)
    main(resume="a")
    assert script.load_policy("a").agent.timesteps == results("a")["global_step"] == 48


@only(dqn)
def test_kill_after_the_best_evaluation_keeps_the_best(command, fork, main, at_step):
    command |= dict(env_kwargs={"actions": "discrete", "lengths": [1]}, eval_frequency=16)
    assert fork(command, lambda: at_step(25, die)).status() == -signal.SIGKILL
    assert results("a/best")["eval"]["deterministic"] == [1]
    main(resume="a", same_task=True, env_kwargs={"rewards": [0]})  # from here on, it does worse
    assert results("a/best")["eval"]["deterministic"] == [1]


@contextmanager
def room_for(size):
    """Writing a longer file fails part of the way through, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@one_of_each
@pytest.mark.parametrize("stopped", [False, True])
def test_full_disk_is_an_error_that_keeps_the_last_checkpoint(train, at_step, capsys, stopped):
    folder = train().folder
    before = files(folder)
    if stopped:  # a stop must not hide that nothing was saved
        at_step(1, lambda: signal.raise_signal(signal.SIGINT))
    capsys.readouterr()
    with room_for(4000), pytest.raises((OSError, RuntimeError, KeyboardInterrupt)) as raised:
        train(resume=folder, total_timesteps=72)
    assert raised.type is not KeyboardInterrupt and "Saved" not in capsys.readouterr().out
    assert files(folder) == before
    assert train(resume=folder, total_timesteps=72).results["global_step"] == 72
