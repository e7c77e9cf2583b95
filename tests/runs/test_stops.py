"""However a run is stopped, its progress is kept and the same command can carry it on."""

import multiprocessing
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.tensorboard import FileWriter

import dqn
import probes
import sac
from harness import (
    PPOS,
    charts,
    checkpoint,
    one_of_each,
    only,
    results,
    saved_timesteps,
    settings,
    weights,
)

EPISODES = {"lengths": [5], "pays_for_action": True}


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def arrived():
    """By which a forked run tells the test how far it has come."""
    return multiprocessing.get_context("fork").Event()


def block(arrived):
    arrived.set()
    for _ in range(6000):  # Python misses a signal that lands just before a sleep, until it ends
        time.sleep(0.1)


# ---- One signal


@one_of_each
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_closed_terminal_and_slurms_warning_save(command, fork, at_step, name):
    number = getattr(signal, name)

    def set_up():
        signal.signal(number, signal.SIG_DFL)  # the tests themselves may be under nohup
        at_step(30, lambda: signal.raise_signal(number))

    assert fork(command, set_up).status() == -number
    assert saved_timesteps("a") == 30


@one_of_each
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", -signal.SIGTERM)])
def test_signal_that_reaches_the_workers_too_saves(command, fork, at_step, name, code):
    at_step(30, lambda: os.killpg(0, getattr(signal, name)))  # as a terminal and Slurm do
    assert fork(command, workers=True).status() == code
    assert saved_timesteps("a") == 29


@one_of_each
def test_signal_that_nohup_ignores_stays_ignored(command, fork, at_step, assert_finished):
    at_step(30, lambda: signal.raise_signal(signal.SIGHUP))
    assert fork(command, lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)).status() == 0
    assert_finished()


@only(dqn)
def test_signal_at_any_moment_saves_and_exits(script, fork, at_step, arrived):
    at_step(20, arrived.set)
    for number in range(10):
        arrived.clear()
        child = fork(settings(script, {"lengths": [1]}, total_timesteps=10**9, run_dir=number))
        assert arrived.wait(60)
        time.sleep(random.Random(number).uniform(0, 0.02))
        child.terminate()
        assert child.status() == -signal.SIGTERM
        assert saved_timesteps(str(number)) >= 20


def test_signal_during_an_update_waits_for_its_end(script, train, at_call):
    at_call(script.Agent, "learn", 1, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(run_dir="a")
    first = (24, 4) if script in PPOS else (17, 1) if script is sac else (20, 1)
    assert (saved_timesteps("a"), checkpoint("a")["attributes"]["updates"]) == first
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@one_of_each
def test_signal_inside_the_charts_waits_until_they_are_written(train, at_call):
    """An exception inside TensorBoard's queue leaves its lock held, and closing it then hangs."""
    at_call(FileWriter, "add_summary", 1, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(EPISODES, run_dir="a")
    assert charts("a")["charts/episodic_length"] == [5] and saved_timesteps("a") == 5


@one_of_each
def test_callers_own_handler_runs_once_the_run_is_saved(train, at_step):
    saved = []
    before = signal.signal(signal.SIGUSR2, lambda *_: saved.append(saved_timesteps("a")))
    at_step(30, lambda: signal.raise_signal(signal.SIGUSR2))
    try:
        with pytest.raises(SystemExit):
            train(run_dir="a")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert saved == [30]


@one_of_each
def test_signal_after_the_last_step_still_stops_the_caller(train, assert_finished):
    with pytest.raises(KeyboardInterrupt):
        train(EPISODES, run_dir="a", eval_episodes=1, on_evaluation=lambda *_: ctrl_c())
    assert_finished()


# ---- Two signals


@pytest.mark.parametrize(("script", "workers"), [(sac, False), (dqn, True)])
def test_second_signal_ends_an_environment_that_is_blocked(
    command, fork, at_step, arrived, workers
):
    at_step(30, lambda: block(arrived))
    child = fork(command, workers=workers)
    assert arrived.wait(60)
    for _ in range(2):
        child.terminate()
        time.sleep(0.5)  # or the system could deliver the two as one
    assert child.status() == -signal.SIGTERM
    assert saved_timesteps("a") == 29


@only(dqn)
@pytest.mark.parametrize("inside", ["save", "update", "chart"])
def test_second_signal_spoils_no_save_update_or_chart(script, train, at_step, at_call, inside):
    """Ctrl-C is often pressed twice, and `timeout` signals its child and then the whole group."""
    second = {
        "save": (torch, "save", 3),  # after the first checkpoint and policy
        "update": (script.Agent, "learn", 1),
        "chart": (FileWriter, "add_summary", 7),  # each episode has two
    }
    at_step(20, ctrl_c)
    at_call(*second[inside], ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(EPISODES, run_dir="a")
    assert (saved_timesteps("a"), checkpoint("a")["attributes"]["updates"]) == (20, 1)
    assert charts("a")["charts/episodic_length"] == [5] * 4


# ---- Other endings


@one_of_each
@pytest.mark.parametrize(
    ("connect", "stopped"), [(os.pipe, True), (os.pipe, False), (os.openpty, False)]
)
def test_run_outlives_the_reader_of_its_output(
    command, fork, at_step, assert_finished, connect, stopped
):
    def set_up():
        reader, writer = connect()
        sys.stdout = open(writer, "w", buffering=1)
        at_step(20, lambda: os.close(reader))
        if stopped:
            at_step(30, ctrl_c)

    code = fork(command, set_up).status()
    if stopped:
        assert code and saved_timesteps("a") == 30  # Python's own last flush sets the status
    else:
        assert_finished()


@only(dqn)
def test_worker_that_is_killed_ends_the_run_and_keeps_it(command, fork, at_step):
    at_step(30, lambda: signal.raise_signal(signal.SIGKILL))
    assert fork(command, workers=True).status() == 1
    assert saved_timesteps("a") == 29


def test_non_finite_observation_keeps_the_healthy_progress(script, train, at_step):
    with pytest.raises(script.RunError, match="Non-finite observation"):
        train(EPISODES | {"fault": "observation", "fault_at": 43}, run_dir="a")
    at_step(42, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(EPISODES, run_dir="stopped")
    assert saved_timesteps("a") == 42
    assert torch.equal(weights("a"), weights("stopped"))


@one_of_each
def test_run_in_a_thread_is_saved_however_it_ends(script, command, assert_finished):
    crashing = settings(script, {"fault": "raise", "fault_at": 40}, run_dir="b")
    with ThreadPoolExecutor(1) as pool:
        whole, crashed = (pool.submit(script.train, script.Args(**x)) for x in (command, crashing))
    assert whole.result() == results("a")
    assert_finished()
    assert isinstance(crashed.exception(), ZeroDivisionError) and saved_timesteps("b") == 39


@one_of_each
@pytest.mark.parametrize("step", [30, 50], ids=["training", "last evaluation"])
def test_one_process_to_a_folder(
    script, command, fork, at_step, arrived, main, refusal, assert_finished, step
):
    first = fork(command, lambda: at_step(step, lambda: block(arrived)))
    assert arrived.wait(60)
    for second in ({"resume": "a"}, command):
        assert str(Path("a", ".lock")) in refusal(**second)
    assert len(script.evaluate(script.Args(evaluate="a"))["stochastic"]) == 1
    first.kill()
    assert first.status() == -signal.SIGKILL
    main(resume="a")
    assert_finished()


# ---- Carrying on


def test_stopped_and_resumed_equals_never_stopped(train, at_step):
    whole = train(EPISODES, total_timesteps=96).folder
    at_step(35, ctrl_c)  # at an episode's end, since episodes start again
    with pytest.raises(KeyboardInterrupt):
        train(EPISODES, total_timesteps=96, run_dir="a")
    assert saved_timesteps("a") == 35
    assert train(resume="a").results["updates"] == results(whole)["updates"]
    assert torch.equal(weights("a"), weights(whole))
    assert charts("a")["charts/episodic_return"] == charts(whole)["charts/episodic_return"]


@one_of_each
def test_resume_carries_on_and_finds_the_run_finished(command, main, at_step, spy, assert_finished):
    steps = spy(probes.Probe, "step")
    at_step(30, ctrl_c)
    with pytest.raises(SystemExit, match="130"):
        main(**command)
    steps.clear()
    main(resume="a")
    assert len(steps) == 48 - 30 + 10  # and an evaluation episode of each kind
    assert_finished()

    finished, trained = results("a"), weights("a")
    steps.clear()
    main(resume="a")
    assert not steps and results("a") == finished and torch.equal(weights("a"), trained)
    main(resume="a", total_timesteps=72)
    assert saved_timesteps("a") == 72


@one_of_each
def test_resume_makes_up_the_last_evaluation(command, main, at_step, assert_finished):
    at_step(50, ctrl_c)
    with pytest.raises(SystemExit, match="130"):
        main(**command)
    assert saved_timesteps("a") == 48 and results("a")["eval"] == {}
    trained = weights("a")
    main(resume="a")
    assert_finished()
    assert torch.equal(weights("a"), trained)
