"""What a study needs of a run: its own measures, its best policy, a callback and its source."""

import gc
import json
import os
import re
import struct
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock, call

import psutil
import pytest
import torch
from wandb.proto.wandb_internal_pb2 import Record

import sac
import scored
from harness import ROOT, charts, checkpoint, files, finish, one_of_each, results, settings, start

SHORT = {"lengths": [2]}
PERIODIC = dict(eval_frequency=16, eval_episodes=1)  # at 16, at 32, and at the end, 48
only_sac = pytest.mark.parametrize("script", [sac], ids=["sac"])  # the plumbing is the same in all


def history(folder):
    evaluations = results(folder)["evaluations"]
    return [(x["global_step"], *x["eval"]["deterministic"]) for x in evaluations]


def study_run(script, callback, folder="run", **changes):
    values = settings(script, SHORT, run_dir=folder, **PERIODIC | changes)
    return script.train(script.Args(**values), on_evaluation=callback)


# ---- The task's own measures


@one_of_each
def test_numbers_in_the_last_info_are_charted(train):
    run = train({"lengths": [16]}, env_id="scored:Reporting-v0")
    constant = dict(cost=0.5, single=1.5, byte=7, flag=1, numpy_flag=0)
    expected = {f"info/{name}": [number] * 3 for name, number in constant.items()}
    charted = {tag: points for tag, points in charts(run.dir).items() if tag.startswith("info/")}
    assert charted == expected | {"info/steps": [16, 32, 48]}


@one_of_each
def test_success_rate_is_of_each_episodes_last_step(train, capsys):
    run = train(SHORT, env_id="scored:Goal-v0", eval_episodes=4, eval_frequency=48)
    assert results(run.dir)["success_rate"] == {"deterministic": 0.75, "stochastic": 0.25}
    assert charts(run.dir)["eval/deterministic_success_rate"] == [0.75]
    assert re.findall(r"success (\d+)%", capsys.readouterr().out) == ["75", "25"]


@one_of_each
def test_plain_run_has_no_success_rate_and_no_best(train):
    run = train(SHORT, eval_episodes=1)
    assert results(run.dir).keys() == {"global_step", "updates", "train_seconds", "eval"}
    assert not (run.dir / "best").exists()


@one_of_each
def test_evaluation_writes_its_results_only_to_another_folder(train, main):
    run = train(SHORT, env_id="scored:Goal-v0")
    before = files(run.dir)
    for folder in ("other", run.dir):
        main(evaluate=run.dir, run_dir=folder, eval_episodes=4)
    assert files(run.dir) == before
    assert json.loads(Path("other/args.json").read_text())["evaluate"] == str(run.dir)
    found = results("other")
    assert found.pop("measures")["stochastic"]["is_success"]["last"] == [1, 0, 0, 0]
    assert found == {
        "global_step": 48,
        "eval": {"deterministic": [2] * 4, "stochastic": [2] * 4},
        "success_rate": {"deterministic": 0.75, "stochastic": 0.25},
    }


# ---- The best policy


@pytest.fixture
def scoring(script, train, monkeypatch):
    """Trains, with the policy of each timestep scoring as given, now and in later runs."""
    score, wages = script.score, {}

    def paid(agent, *rest):
        with monkeypatch.context() as patch:
            patch.setattr(scored.Paid, "wage", wages[agent.timesteps])
            return score(agent, *rest)

    def trained(scores, **changes):
        wages.update(scores)
        if "resume" not in changes:
            changes |= PERIODIC | dict(probe={"lengths": [1]}, env_id="scored:Paid-v0")
        return train(**changes).dir

    monkeypatch.setattr(script, "score", paid)
    return trained


def best(script, folder):
    timesteps = script.load_policy(folder / "best").agent.timesteps
    assert results(folder / "best")["global_step"] == timesteps
    return timesteps


@one_of_each
def test_best_is_kept_and_the_last_is_published(script, scoring, main):
    folder = scoring({16: -3, 32: -2, 48: -5})
    assert history(folder) == [(16, -3), (32, -2), (48, -5)]
    assert results(folder)["eval"]["deterministic"] == [-5]
    assert (best(script, folder), script.load_policy(folder).agent.timesteps) == (32, 48)
    main(evaluate=folder / "best", run_dir="again")
    assert results("again")["global_step"] == 32


def test_best_holds_the_weights_that_were_scored(script):
    scored = []

    def note(timesteps, returns):
        scored.append(torch.load("run/policy.pt", weights_only=True)["parts"])

    study_run(script, note, eval_frequency=32)  # both scores are the same, and the earlier is kept
    kept = torch.load("run/best/policy.pt", weights_only=True)["parts"]
    torch.testing.assert_close(kept, scored[0], rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(kept, scored[1])


@one_of_each
def test_best_across_a_resume_and_a_branch(script, scoring):
    trunk = scoring({16: 1, 32: 5, 48: 2})
    scoring({72: 4}, resume=trunk, total_timesteps=72, eval_frequency=24)
    assert best(script, trunk) == 32
    before = files(trunk)
    branch = scoring({96: 3}, resume=trunk, run_dir="branch", total_timesteps=96)
    assert best(script, branch) == 32
    scoring({120: 6}, resume=branch, total_timesteps=120, eval_frequency=0)
    assert best(script, branch) == 120
    assert history(branch) == [(16, 1), (32, 5), (48, 2), (72, 4), (96, 3), (120, 6)]
    assert files(trunk) == before


# ---- Sweeps


@one_of_each
def test_callback_sees_every_evaluation_and_cannot_spoil_it(script):
    seen = []

    def watch(timesteps, returns):
        seen.append((timesteps, returns.pop("deterministic"), returns.pop("stochastic")))

    assert study_run(script, watch) == results("run")
    assert seen == [(timesteps, [2], [2]) for timesteps in (16, 32, 48)]
    assert history("run") == [(16, 2), (32, 2), (48, 2)]


@one_of_each
@pytest.mark.parametrize("end", [32, 48])
def test_true_result_saves_and_ends_the_run(script, end):
    returned = study_run(script, lambda timesteps, returns: timesteps == end)
    assert returned == results("run")
    assert returned["global_step"] == checkpoint("run")["global_step"] == end
    assert returned["eval"]["deterministic"] == [2]


@one_of_each
@pytest.mark.parametrize("end", [32, 48])
def test_callback_that_raises_finds_the_run_saved(script, train, end):
    with pytest.raises(ZeroDivisionError):
        study_run(script, lambda timesteps, returns: 0 / (end - timesteps))
    assert checkpoint("run")["global_step"] == end
    train(resume="run", total_timesteps=72, eval_frequency=0)
    assert history("run") == [(timesteps, 2) for timesteps in (*range(16, end + 1, 16), 72)]


@one_of_each
def test_callback_with_no_evaluation_is_refused(script):
    with pytest.raises(script.RunError, match="on_evaluation needs eval_episodes"):
        study_run(script, print, eval_frequency=0, eval_episodes=0)


@only_sac
def test_a_dozen_runs_leave_nothing_behind(script, spy):
    made = [
        spy(kind, "__init__", lambda arguments, _: weakref.ref(arguments[0]))
        for kind in (script.Agent, script.Replay, script.Environments)
    ]
    endings = [lambda *_: False, lambda *_: True, lambda *_: 1 / 0]

    def sweep(numbers):
        for number in numbers:
            with suppress(ZeroDivisionError):
                study_run(script, endings[number % 3], str(number), total_timesteps=18)
        held = set(threading.enumerate()), psutil.Process().num_fds()
        gc.collect()  # only now, as it would close a file that a run had left open
        return held

    threads, descriptors = sweep(range(3))  # libraries open some things once
    threads_after, descriptors_after = sweep(range(3, 12))
    assert threads_after <= threads and descriptors_after <= descriptors
    assert all(len(references) >= 12 for references in made)
    assert [x() for references in made for x in references if x() is not None] == []


# ---- Weights & Biases


def wandb_records(path):
    """A .wandb file is a 7-byte header, then LevelDB's log: pieces of records in 32 KiB blocks."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""
        if (padding := -at % 32768) < 7:
            at += padding


def wandb_values(items):
    return {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in items}


TRACKED = """
import sys, time
sys.path[:0] = {paths}
from sac import Args, train
train(Args(**{values}))
for budget, folder in [(64, "run"), (80, "branch")]:
    time.sleep(1)  # wandb tells old files from new by the second in their names
    train(Args(resume="run", total_timesteps=budget, run_dir=folder))
"""


@only_sac
def test_track_mirrors_charts_and_settings_and_resumes_as_one_run(script, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in dict(MODE="offline", ERROR_REPORTING="false", PROJECT="mine").items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    values = settings(script, {"lengths": [16]}, run_dir="run", track=True, eval_episodes=1)
    program = TRACKED.format(paths=[str(ROOT), str(ROOT / "tests")], values=values)
    finish(start("-c", program, cwd=tmp_path))  # a process of its own, as wandb patches TensorBoard

    logs = sorted(tmp_path.rglob("offline-run-*/*.wandb"), key=lambda path: path.parent.name)
    ids = []
    for log, (budget, episodes) in zip(logs, [(48, 3), (64, 1), (80, 1)], strict=True):
        records = list(wandb_records(log))
        run = next(x.run for x in records if x.HasField("run"))
        config = wandb_values(run.config.update)
        ids.append(run.run_id)
        assert (run.project, config["batch_size"]) == ("mine", 8)
        assert config["total_timesteps"] == budget
        rows = [wandb_values(x.history.item) for x in records if x.HasField("history")]
        for tag, count in (("charts/episodic_return", episodes), ("eval/deterministic_return", 1)):
            points = [(row["global_step"], row[tag]) for row in rows if tag in row]
            assert points == [(budget - 16 * i, 16) for i in reversed(range(count))], (log, tag)
    assert ids[0] == ids[1] != ids[2]


# ---- The source, and folders with no run


@one_of_each
def test_source_is_kept_and_a_change_is_named(script, train, monkeypatch, capsys):
    def resume(source, budget, **changes):
        monkeypatch.setattr(script, "SOURCE", source)
        kept = train(resume=folder, total_timesteps=budget, **changes).dir.glob("script*")
        warned = "warning" in capsys.readouterr().out
        return warned, {path.name: path.read_bytes() for path in kept}

    folder = train().dir
    original = (folder / "script.py").read_bytes()
    assert original == Path(script.__file__).read_bytes()
    edited, sources = original + b"# an edit\n", {"script.py": original}
    assert resume(original, 72) == (False, sources)
    sources["script-72.py"] = edited
    assert resume(edited, 96) == (True, sources)
    assert resume(edited, 120) == (False, sources)
    assert resume(edited, 144, run_dir="branch") == (False, sources)


@one_of_each
def test_folder_with_no_run_is_named(script, refusal):
    Path("empty").mkdir()
    assert "empty" in refusal(evaluate="empty", run_dir="other")
    assert not Path("other").exists()
    with pytest.raises(script.RunError, match="best.*Give the folder of a run"):
        script.load_policy("empty/best")


@only_sac
def test_track_leaves_the_callers_run_open_and_marks_none_as_failed(script, monkeypatch):
    wandb = Mock(run=None)
    wandb.init.side_effect = lambda **_: setattr(wandb, "run", Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for folder in ("own", "in the caller's"):  # the second finds the first's run still there
        with pytest.raises(ZeroDivisionError):
            study_run(script, lambda *_: 1 / 0, folder, track=True)
        assert wandb.init.call_count == 1 and wandb.finish.call_args_list == [call()]
        assert wandb.run.log.called and not wandb.run.finish.called
        wandb.run.log.reset_mock()
