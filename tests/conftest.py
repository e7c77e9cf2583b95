import importlib.util
import itertools
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import hypothesis
import pytest
import torch

import probes
from harness import DIVIDER, ROOT, SCRIPTS, flags, settings, transitions_in
from onefile_rl.compile import compiled
from onefile_rl.workers import in_workers

hypothesis.settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")
# The C++ that calls the kernels compiles sooner unoptimised. The kernels are not affected.
os.environ.setdefault("AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL", "O0")
# A shell starts its background jobs deaf to Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=SCRIPTS, ids=lambda script: script.ALGORITHM)
def script(request):
    return request.param


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    probes.opened.clear()


@pytest.fixture
def train(script, tmp_path, monkeypatch):
    """Calls the script's own `train`, and gives back its Run: folder, agent, experience, envs.

    The Run also has `args`, `results`, and `added`: each transition that went to the rollout or the
    replay, in order. A probe's fault is one of its arguments, so a resume is always the same task.
    """
    runs, numbers = [], itertools.count()
    experience = getattr(script, "Rollout", None) or script.Replay

    class KeptRun(script.Run):
        def __init__(self, *given):
            super().__init__(*given)
            self.args, self.results, self.added = self.agent.args, self.agent.results, []
            runs.append(self)

    def add(self, step, *rest, original=experience.add):
        if runs and runs[-1].experience is self:
            runs[-1].added += transitions_in(step)
        return original(self, step, *rest)

    monkeypatch.setattr(script, "Run", KeptRun)
    monkeypatch.setattr(experience, "add", add)

    def call(
        probe=None, on_evaluation=None, make_env=None, compile=False, workers=False, **changes
    ):
        if "resume" not in changes:
            probes.opened.clear()
            folder = {"run_dir": tmp_path / f"run {next(numbers)}"}
            changes = folder | settings(script, probe, **changes)
        else:
            changes = {"same_task": True, "device": "cpu"} | changes
        with ExitStack() as tools:
            if compile:
                tools.enter_context(compiled(script))
            if workers:
                tools.enter_context(in_workers(script))
            results = script.train(script.Args(**changes), on_evaluation, make_env)
        assert results == runs[-1].results
        return runs[-1]

    return call


@pytest.fixture
def main(script, monkeypatch):
    """The script's command line, in this process."""

    def call(*words, **values):
        monkeypatch.setattr(sys, "argv", ["script", *flags(values), *map(str, words)])
        script.main()

    return call


@pytest.fixture
def parsed(script, main, monkeypatch):
    """The Args that a command line would train with."""

    def call(*words, **values):
        with monkeypatch.context() as patch:
            patch.setattr(script, "train", (given := []).append)
            main(*words, **values)
        return given[0]

    return call


@pytest.fixture
def refusal(main):
    """The message with which the command line turns something down."""

    def call(*words, **values):
        with pytest.raises(SystemExit) as stop:
            main(*words, **values)
        message = stop.value.code
        assert message.startswith("error: ") and len(message.splitlines()) <= 2
        return message

    return call


@pytest.fixture
def tracing_only(monkeypatch):
    """torch.compile traces as ever, but builds no C++, which is most of its time."""

    def trace(function, options, original=torch.compile, **given):
        return original(function, backend="aot_eager", **given)

    monkeypatch.setattr(torch, "compile", trace)


@pytest.fixture
def spy(monkeypatch):
    """Records `note(arguments, result)` at each call of a function or method."""

    def watch(owner, name, note=lambda arguments, result: arguments):
        original, calls = getattr(owner, name), []

        def watched(*arguments, **keywords):
            result = original(*arguments, **keywords)
            calls.append(note(arguments, result))
            return result

        monkeypatch.setattr(owner, name, watched)
        return calls

    return watch


@pytest.fixture
def patched(monkeypatch):
    """A script with one of tests/patches applied, which must change only its algorithm."""

    def apply(name, script="sac"):
        source = ROOT / f"{script}.py"
        patch = ROOT / f"tests/patches/{name}.patch"
        subprocess.run(["patch", "--fuzz=0", "-o", "copy.py", source, patch], check=True)
        old, new = (x.read_text().partition(DIVIDER) for x in (source, Path("copy.py")))
        assert old[0] != new[0] and old[2] == new[2]
        spec = importlib.util.spec_from_file_location(name, "copy.py")
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return apply
