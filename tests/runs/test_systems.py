"""What differs on Windows and macOS, as far as Linux can simulate it."""

import io
import itertools
import json
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

import dqn
import probes
import sac
from harness import ROOT, checkpoint, finish, flags, settings, start, weights

LAUNCHER = """
import json, multiprocessing, pathlib, sys
method, __file__, *commands = sys.argv[1:]
multiprocessing.set_start_method(method)
for command in commands:
    sys.argv[1:] = json.loads(command)
    exec(compile(pathlib.Path(__file__).read_bytes(), __file__, "exec"))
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
    commands = [
        json.dumps(flags(settings(script, probe, run_dir=folder, async_envs=True)))
        for folder, probe in {"a": probes.RANDOM, "b": {"observations": "wrong size"}}.items()
    ]
    quiet = ["-W", "ignore"]  # gymnasium repeats a worker's error as a warning, with its traceback
    launch = start(*quiet, "-c", LAUNCHER, method, script.__file__, *commands, cwd=tmp_path)
    output = finish(launch, code=1)
    assert torch.equal(weights("a"), weights(train(probes.RANDOM).dir))
    assert "size 2" in output.partition("error: ")[2]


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
    assert "5.00 ± 0.00" in output and "\\u03b3" in output
    assert checkpoint("γ")["global_step"] == 48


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
        in_use = Path("/proc/self/maps").read_text() + str(psutil.Process().open_files())
        if any(os.path.realpath(file) in in_use for file in (source, target)):
            raise PermissionError(f"{target} is open or mapped")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_in_use)


def test_trains_stops_and_resumes_without_what_windows_lacks(script, windows, spy, monkeypatch):
    def run(**values):
        monkeypatch.setattr(sys, "argv", ["script", *flags(values)])
        runpy.run_path(script.__file__, run_name="__main__")  # its imports are tried too

    def ctrl_break(*_):
        if next(steps) == 30:
            signal.raise_signal(signal.SIGBREAK)

    steps = itertools.count(1)
    spy(probes.Probe, "step", ctrl_break)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGBREAK)):
        run(**settings(script, {"lengths": [5]}, run_dir="a"))
    assert checkpoint("a")["global_step"] == 29
    run(resume="a", eval_episodes=1, eval_frequency=10, checkpoint_frequency=10)
    assert checkpoint("a")["global_step"] == 48
