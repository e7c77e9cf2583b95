"""What differs on Windows and macOS, as far as Linux can simulate it."""

import io
import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import dqn
import probes
import sac
from harness import ROOT, finish, flags, one_of_each, saved_timesteps, settings, start, weights

LAUNCHER = """
import json, multiprocessing, sys
from onefile_rl import workers
method, script, *commands = sys.argv[1:]
multiprocessing.set_start_method(method)
for command in commands:
    sys.argv[1:] = [script, *json.loads(command)]
    workers.main()
"""
NOT_ON_WINDOWS = {
    os: "fork getpgid getuid killpg sched_getaffinity setsid statvfs sysconf",
    signal: "SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 alarm pthread_kill "
    "pthread_sigmask setitimer",
}


@pytest.mark.parametrize(("script", "method"), [(sac, "spawn"), (dqn, "forkserver")])
def test_workers_that_are_not_forked(script, method, train, tmp_path):
    """Two runs share one launch, which is slow: one that ends well, and one that is refused."""
    shutil.copy(ROOT / "tests/envs/probes.py", tmp_path)
    copy = shutil.copy(script.__file__, tmp_path / "my copy.py")
    refused = {"fault": "reward", "fault_at": 3}
    commands = [
        json.dumps(flags(settings(script, probe, run_dir=folder)))
        for folder, probe in {"a": probes.RANDOM, "b": refused}.items()
    ]
    launch = start("-c", LAUNCHER, method, copy, *commands, cwd=tmp_path)
    output = finish(launch, code=1)
    assert torch.equal(weights("a"), weights(train(probes.RANDOM).folder))
    assert "Non-finite reward" in output.partition("error: ")[2]


def test_output_in_cp1252(script, main, monkeypatch):
    def printed(*words, **values):
        stream = io.TextIOWrapper(io.BytesIO(), "cp1252")
        monkeypatch.setattr(sys, "stdout", stream)
        monkeypatch.setattr(sys, "stderr", stream)
        try:
            main(*words, **values)
        except SystemExit as stop:
            assert stop.code == 0
        stream.flush()
        return stream.buffer.getvalue().decode("cp1252")

    assert "--gamma" in printed("--help")
    output = printed(**settings(script, {"lengths": [5]}, run_dir="γ", eval_episodes=1))
    assert "return 5.00" in output
    assert saved_timesteps("γ") == 48


@pytest.fixture
def windows(monkeypatch):
    """Takes away what Windows lacks. Libraries that are already imported keep their own ways."""
    for module, names in NOT_ON_WINDOWS.items():
        for name in names.split():
            monkeypatch.delattr(module, name, raising=False)
    for name in ("fcntl", "pwd", "resource", "termios"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(signal, "SIGBREAK", signal.SIGWINCH, raising=False)  # harmless if unheard
    replace = os.replace

    def replace_unless_in_use(source, target):
        opened = map(os.path.realpath, Path("/proc/self/fd").iterdir())
        in_use = Path("/proc/self/maps").read_text() + " ".join(opened)
        if any(os.path.realpath(file) in in_use for file in (source, target)):
            raise PermissionError(f"{target} is open or mapped")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_in_use)


def test_trains_stops_and_resumes_without_what_windows_lacks(script, windows, at_step, monkeypatch):
    def run(**values):
        monkeypatch.setattr(sys, "argv", ["script", *flags(values)])
        runpy.run_path(script.__file__, run_name="__main__")  # its imports are tried too

    at_step(30, lambda: signal.raise_signal(signal.SIGBREAK))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGBREAK)):
        run(**settings(script, {"lengths": [5]}, run_dir="a"))
    assert saved_timesteps("a") == 30
    run(resume="a", eval_episodes=1, eval_frequency=10)
    assert saved_timesteps("a") == 48


@one_of_each
def test_saving_goes_on_while_a_live_runs_policies_are_in_use(script, train, windows):
    held = []

    def load(*_):
        held.extend(map(script.load_policy, ("a", "a/best")))

    train({"lengths": [2]}, on_evaluation=load, run_dir="a", eval_episodes=1, eval_frequency=24)
    train(resume="a", on_evaluation=load, total_timesteps=72)
    assert len(held) == 6 and saved_timesteps("a") == 72
