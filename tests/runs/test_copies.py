"""A copy of a script runs alone, and its runs open only with networks that act as its own do."""

import importlib.util
import shutil
import signal
import sys
from pathlib import Path

import pytest

import probes
from harness import (
    PPOS,
    files,
    finish,
    flags,
    one_of_each,
    results,
    settings,
    start,
    wait_until,
)


@pytest.fixture
def copied(script, monkeypatch):
    """The script, imported from a copy in which the first of each `old` is replaced."""

    def load(old="", new=""):
        source = Path(script.__file__).read_text()
        assert old in source
        Path("mine.py").write_text(source.replace(old, new, 1))
        spec = importlib.util.spec_from_file_location("mine", Path("mine.py").absolute())
        monkeypatch.setitem(sys.modules, "mine", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


@pytest.mark.parametrize("task", ["probe", "default"])
def test_run_of_a_copy_with_another_activation_is_refused(script, copied, refusal, spy, task):
    stock, other = ("nn.Tanh", "nn.ReLU") if script in PPOS else ("nn.ReLU", "nn.Tanh")
    copy = copied(stock, other)
    default = dict(env_id=script.Args.env_id, hidden_sizes=script.Args.hidden_sizes)
    values = settings(script, probes.RANDOM) if task == "probe" else settings(script, **default)
    copy.train(copy.Args(**values, run_dir="a"))
    before, steps = files("a"), spy(probes.Probe, "step")
    assert "acts otherwise" in refusal(evaluate="a")
    assert "acts otherwise" in refusal(resume="a", total_timesteps=72)
    assert "acts otherwise" in refusal(init_from="a", run_dir="b")
    with pytest.raises(script.RunError, match="acts otherwise"):
        script.load_policy("a")
    assert not steps and files("a") == before and not list(Path("b").glob("*.pt"))
    assert copy.train(copy.Args(resume="a", total_timesteps=72))["global_step"] >= 72


def test_copy_that_differs_by_a_comment_opens_the_run_and_is_kept(script, train, copied, capsys):
    def resume(module, budget):
        capsys.readouterr()
        module.train(module.Args(resume=folder, total_timesteps=budget))
        named = "new to the run" in capsys.readouterr().out
        return named, {path.name: path.read_bytes() for path in folder.glob("script*")}

    folder = train(probes.RANDOM).folder
    copy = copied("import json", "import json  # for results")
    scores = [module.evaluate(module.Args(evaluate=folder)) for module in (script, copy)]
    assert scores[0] == scores[1]
    sources = {"script.py": Path(script.__file__).read_bytes()}
    assert resume(script, 72) == (False, sources)
    sources["script-72.py"] = Path(copy.__file__).read_bytes()
    assert resume(copy, 96) == (True, sources)
    assert resume(copy, 120) == (False, sources)


@one_of_each
def test_lone_copy_trains_stops_resumes_and_evaluates(script, tmp_path):
    name = Path(shutil.copy(script.__file__, tmp_path / "my copy.py"))
    values = settings(script, env_id=script.Args.env_id, total_timesteps=10**9)
    process = start(name, *flags(values), "--run-dir", "my run", cwd=tmp_path)
    wait_until(Path("my run/results.json").exists, process)
    process.send_signal(signal.SIGTERM)
    assert "my run" in finish(process, code=-signal.SIGTERM)
    more = flags(dict(total_timesteps=results("my run")["global_step"] + 48, eval_episodes=2))
    trained = finish(start(name, "--resume", "my run", *more, cwd=tmp_path))
    report = finish(start(name, "--evaluate", "my run", cwd=tmp_path))
    assert report in trained
    assert "deterministic" in report
