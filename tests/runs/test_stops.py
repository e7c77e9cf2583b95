"""However a run is stopped, its progress is kept and the same command can carry it on."""

import itertools
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # or each forked process takes seconds to import it, for its optimiser
from torch.utils.tensorboard import FileWriter

import probes
from harness import checkpoint, files, one_of_each, results, settings, weights

EPISODES = {"lengths": [5], "pays_for_action": True}


@pytest.fixture
def command(script):
    """The settings of a run of 48 timesteps in the folder "a"."""
    return settings(script, EPISODES, run_dir="a", eval_episodes=1)


@pytest.fixture
def fork(main):
    """Starts a command line in a copy of this process, which leads a process group of its own."""
    children = []

    def call(values, set_up=lambda: None):
        def work():
            os.setsid()
            multiprocessing.set_start_method("fork", force=True)  # so workers keep the spies
            set_up()
            main(**values)

        children.append(multiprocessing.get_context("fork").Process(target=work))
        children[-1].start()
        return children[-1]

    yield call
    for child in children:
        if child.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def status(child):
    child.join(120)
    return child.exitcode


@pytest.fixture
def at_step(spy):
    """Does something once, inside the given step of the probes, before its outcome is known."""

    def arrange(number, act):
        steps = itertools.count(1)
        spy(probes.Probe, "step", lambda *_: next(steps) == number and act())

    return arrange


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def assert_finished(folder):
    assert results(folder)["global_step"] == checkpoint(folder)["global_step"] == 48
    assert len(results(folder)["eval"]["deterministic"]) == 1


@one_of_each
@pytest.mark.parametrize(
    ("name", "workers"),
    [("SIGHUP", False), ("SIGHUP", True), ("SIGUSR1", False), ("SIGUSR2", False)],
)
def test_closed_terminal_and_slurms_warning_save(command, fork, at_step, name, workers):
    number = getattr(signal, name)

    def set_up():
        signal.signal(number, signal.SIG_DFL)  # the tests themselves may be under nohup
        at_step(30, lambda: os.killpg(0, number))

    assert status(fork(command | {"async_envs": workers}, set_up)) == 128 + number
    assert checkpoint("a")["global_step"] == 29


@one_of_each
def test_signal_that_nohup_ignores_stays_ignored(command, fork, at_step):
    at_step(30, lambda: signal.raise_signal(signal.SIGHUP))
    assert status(fork(command, lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))) == 0
    assert_finished("a")


@one_of_each
@pytest.mark.parametrize(
    ("connect", "stopped"), [(os.pipe, True), (os.pipe, False), (os.openpty, False)]
)
def test_run_outlives_the_reader_of_its_output(command, fork, at_step, connect, stopped):
    def set_up():
        reader, writer = connect()
        sys.stdout, sys.stderr = open(writer, "w"), open(os.dup(writer), "w")
        at_step(20, lambda: os.close(reader))
        if stopped:
            at_step(30, ctrl_c)

    code = status(fork(command, set_up))
    # Python's own last flush fails on a terminal that has closed, where nobody sees the status.
    assert connect is os.openpty or code == (130 if stopped else 0)
    if stopped:
        assert checkpoint("a")["global_step"] == 29
    else:
        assert_finished("a")


def test_non_finite_observation_keeps_the_healthy_progress(script, train, at_step):
    with pytest.raises(script.RunError, match="Non-finite observation"):
        train(EPISODES | {"fault": "observation", "fault_at": 43}, run_dir="a")
    at_step(43, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(EPISODES, run_dir="stopped")
    assert checkpoint("a")["global_step"] == 42
    assert torch.equal(weights("a"), weights("stopped"))


@one_of_each
@pytest.mark.parametrize("step", [30, 50], ids=["training", "last evaluation"])
def test_one_process_to_a_folder(script, command, fork, at_step, main, refusal, step):
    arrived = multiprocessing.get_context("fork").Event()
    first = fork(command, lambda: at_step(step, lambda: (arrived.set(), time.sleep(600))))
    assert arrived.wait(120)
    for second in ({"resume": "a"}, command, command | {"auto_resume": True}):
        assert "Another process is training in a" in refusal(**second)
    assert len(script.evaluate(script.Args(evaluate="a"))["stochastic"]) == 1
    first.kill()
    assert status(first) == -signal.SIGKILL
    main(resume="a")
    assert_finished("a")


def test_resume_that_fails_before_its_first_step_changes_nothing(script, train):
    folder = train().dir
    before = files(folder)
    failures = [
        ({"fault": "raise", "fault_at": 1}, ZeroDivisionError),
        ({"fault": "reward", "fault_at": 1}, script.RunError),
        ({"fault": "stop at reset"}, KeyboardInterrupt),
        ({"observations": "wrong size"}, script.RunError),
    ]
    for probe, error in failures:
        with pytest.raises(error):
            train(resume=folder, total_timesteps=72, seed=5, env_kwargs=probe)
        assert files(folder) == before, probe


@one_of_each
@pytest.mark.parametrize("write", [1, 4, 7, 11, 13])  # from the script's copy to the best policy
def test_kill_while_saving_leaves_no_partial_file(command, fork, main, spy, write):
    command, writes = command | {"eval_frequency": 48}, itertools.count(1)

    def die(*_):
        if next(writes) == write:
            signal.raise_signal(signal.SIGKILL)

    assert status(fork(command, lambda: spy(os, "fsync", die))) == -signal.SIGKILL
    assert list(Path("a").rglob("*.partial"))
    main(**command, auto_resume=True)
    assert not list(Path("a").rglob("*.partial"))
    assert_finished("a")


def test_auto_resume_starts_carries_on_and_finds_the_run_finished(command, main, at_step, spy):
    steps = spy(probes.Probe, "step")
    at_step(30, ctrl_c)
    with pytest.raises(SystemExit, match="130"):
        main(**command, auto_resume=True)
    steps.clear()
    main(**command, auto_resume=True)
    assert len(steps) == 48 - 29 + 10  # and an evaluation episode of each kind
    assert_finished("a")

    before = files("a")
    steps.clear()
    main(**command, auto_resume=True)
    assert not steps and files("a") == before
    main(**command | {"total_timesteps": 72}, auto_resume=True)
    assert checkpoint("a")["global_step"] == 72


def test_auto_resume_makes_up_the_last_evaluation(command, main, at_step):
    at_step(50, ctrl_c)
    with pytest.raises(SystemExit, match="130"):
        main(**command, auto_resume=True)
    trained = weights("a")
    main(**command, auto_resume=True)
    assert_finished("a")
    assert torch.equal(weights("a"), trained)


@one_of_each
def test_signal_inside_the_charts_waits_until_they_are_written(script, train, monkeypatch):
    """An exception inside TensorBoard's queue leaves its lock held, and closing it then hangs."""
    add, written = FileWriter.add_summary, []

    def interrupted(writer, *point):
        signal.raise_signal(signal.SIGTERM)
        written.append(add(writer, *point))

    monkeypatch.setattr(FileWriter, "add_summary", interrupted)
    with pytest.raises(SystemExit, match="143"):
        train(EPISODES, run_dir="a")
    assert len(written) == 1 and checkpoint("a")["global_step"] == 5


@one_of_each
def test_callers_own_handler_runs_once_the_run_is_saved(train, at_step):
    saved = []
    before = signal.signal(signal.SIGUSR2, lambda *_: saved.append(checkpoint("a")["global_step"]))
    at_step(30, lambda: signal.raise_signal(signal.SIGUSR2))
    try:
        with pytest.raises(SystemExit):
            train(run_dir="a")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert saved == [29]


@one_of_each
def test_signal_after_the_last_step_still_stops_the_caller(train):
    with pytest.raises(SystemExit, match="143"):
        train(eval_episodes=1, on_evaluation=lambda *_: signal.raise_signal(signal.SIGTERM))


@one_of_each
def test_save_that_fails_at_a_stop_is_not_hidden_by_it(script, train, at_step, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    at_step(30, lambda: (monkeypatch.setattr(script, "write_file", full_disk), ctrl_c()))
    with pytest.raises((OSError, KeyboardInterrupt)) as raised:
        train()
    assert raised.type is OSError


@one_of_each
@pytest.mark.parametrize("saving, expected", [(0, [1, 17, 33, 48]), (3, [1, 32, 48])])
def test_run_is_saved_by_the_clock_and_less_often_if_that_is_slow(
    script, train, spy, monkeypatch, saving, expected
):
    clock, saves = [1000], []

    def note(arguments, _):
        if arguments[0].name == "checkpoint.pt":
            saves.append(arguments[1]["global_step"])
            clock[0] += saving

    fake = SimpleNamespace(monotonic=lambda: clock[0], perf_counter=time.perf_counter)
    monkeypatch.setattr(script, "time", fake)
    spy(script, "write_file", note)
    spy(probes.Probe, "step", lambda *_: clock.append(clock.pop() + 2))  # seconds
    train()
    assert saves == expected
