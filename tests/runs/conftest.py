"""Ways to stop a run at a chosen moment, in this process or in a copy of it."""

import itertools
import multiprocessing
import os
import signal
from contextlib import nullcontext, suppress

import pytest
import torch._dynamo  # noqa: F401, or each forked process takes seconds to import it, for its optimiser

import probes
from harness import results, saved_timesteps, settings
from onefile_rl.workers import in_workers


@pytest.fixture
def command(script):
    """The settings of a run of 48 timesteps in the folder "a"."""
    return settings(script, {"lengths": [5], "pays_for_action": True}, run_dir="a", eval_episodes=1)


@pytest.fixture
def assert_finished():
    """That the run of `command` has spent its budget and is scored."""

    def check():
        assert results("a")["global_step"] == saved_timesteps("a") == 48
        assert len(results("a")["eval"]["deterministic"]) == 1

    return check


class Child(multiprocessing.get_context("fork").Process):
    def status(self):
        self.join(60)
        return self.exitcode


@pytest.fixture
def fork(script, main):
    """Starts a command line in a copy of this process, which leads a process group of its own."""
    children = []

    def call(values, set_up=lambda: None, workers=False):
        def work():
            os.setsid()
            multiprocessing.set_start_method("fork", force=True)  # so workers keep the spies
            set_up()
            with in_workers(script) if workers else nullcontext():
                main(**values)

        children.append(Child(target=work))
        children[-1].start()
        return children[-1]

    yield call
    for child in children:
        if child.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


@pytest.fixture
def at_call(spy):
    """Does something once, at the end of the given call of a function or method."""

    def arrange(owner, name, number, act):
        calls = itertools.count(1)
        spy(owner, name, lambda *_: next(calls) == number and act())

    return arrange


@pytest.fixture
def at_step(at_call):
    """Does something once, inside the given step of the probes, before its outcome is known."""
    return lambda number, act: at_call(probes.Probe, "step", number, act)
