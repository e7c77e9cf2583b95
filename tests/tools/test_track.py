"""onefile-rl-track, in wandb's offline mode or with a stand-in for wandb."""

import json
import os
import shutil
import signal
import struct
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from wandb.proto.wandb_internal_pb2 import Record

import dqn
from harness import ROOT, finish, flags, settings, start
from onefile_rl import track
from onefile_rl.track import tracked

pytestmark = pytest.mark.parametrize("script", [dqn], ids=["dqn"])
EPISODES = {"lengths": [16]}
RETURN = "charts/episodic_return"

# ---- With wandb itself


@pytest.fixture
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in dict(MODE="offline", ERROR_REPORTING="false", PROJECT="mine").items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    shutil.copy(ROOT / "tests/envs/probes.py", tmp_path)


def records_in(path):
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


def logs():
    """For each launch, its records by their kind."""
    for path in sorted(Path().rglob("offline-run-*/*.wandb")):
        kinds = {}
        for record in records_in(path):
            kind = record.WhichOneof("record_type")
            kinds.setdefault(kind, []).append(getattr(record, kind))
        yield kinds


def values(items):
    return {x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in items}


def points(rows, tag=RETURN):
    return [row["global_step"] for row in rows if tag in row]


STOPPING = """
import os, signal, gymnasium as gym, probes

class Stopping(probes.Probe):
    def step(self, action):
        if len(self.seen) == 32:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)

gym.register("Stopping-v0", Stopping)
"""


def test_run_that_is_stopped_and_resumed_is_one_whole_run_by_timesteps(script, offline, tmp_path):
    Path("stopping.py").write_text(STOPPING)
    given = settings(script, EPISODES, env_id="stopping:Stopping-v0", run_dir="run")
    command = ["-m", "onefile_rl.track", "dqn.py"]
    finish(start(*command, *flags(given), cwd=tmp_path), code=-signal.SIGTERM)
    more = flags(dict(total_timesteps=49, eval_episodes=1, eval_frequency=49))
    more += ["--same-task", "--env-id", "probes:Probe-v0"]
    finish(start(*command, "--resume", "run", *more, cwd=tmp_path))

    first, second = logs()
    for log, budget, ends in ((first, 48, [16, 32]), (second, 49, [49])):
        run = log["run"][0]
        assert (run.project, run.run_id) == ("mine", Path("run/wandb-id").read_text())
        assert values(run.config.update)["total_timesteps"] == budget
        assert points([values(x.item) for x in log["history"]]) == ends
        assert {x.name: x.step_metric for x in log["metric"]}[RETURN] == "global_step"
        assert log["exit"][0].exit_code == 0
    assert values(second["history"][-1].item)["eval/deterministic_return"] == 16


# ---- With a stand-in


@pytest.fixture
def wandb(monkeypatch):
    """Its `started` has each run that `init` gave."""

    def init(id, **_):
        wandb.started.append(Mock(id=id))
        return wandb.started[-1]

    wandb = Mock(run=None, init=init, started=[])
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return wandb


def sent(remote, tag=RETURN):
    return points([call.args[0] for call in remote.log.call_args_list], tag)


def test_finished_run_is_mirrored_once(script, train, wandb):
    folder = train(EPISODES, eval_episodes=1).folder
    with tracked(script):
        train(resume=folder)
        train(resume=folder)
    train(resume=folder, total_timesteps=64)
    with tracked(script):
        train(resume=folder, total_timesteps=80)
    assert [sent(x) for x in wandb.started] == [[16, 32, 48], [], [64, 80]]
    assert [sent(x, "eval/stochastic_return") for x in wandb.started] == [[48], [], [64, 80]]
    assert len({x.id for x in wandb.started}) == 1


def test_timesteps_that_a_kill_lost_are_not_sent_again(script, train, wandb):
    with tracked(script):
        folder = train(EPISODES).folder
        earlier = (folder / "checkpoint.pt").read_bytes()
        train(resume=folder, total_timesteps=80)
        (folder / "checkpoint.pt").write_bytes(earlier)
        train(resume=folder, total_timesteps=96)
    assert [sent(x) for x in wandb.started] == [[16, 32, 48], [64, 80], [96]]


def test_older_folders_id_is_kept_and_its_points_were_sent(script, train, wandb):
    folder = train(EPISODES).folder
    (folder / "wandb-id").write_text("older")
    with tracked(script):
        train(resume=folder, total_timesteps=64)
    assert [(x.id, sent(x)) for x in wandb.started] == [("older", [64])]


def test_copied_folder_is_another_run_and_a_moved_one_is_not(script, train, wandb):
    with tracked(script):
        folder = train(EPISODES).folder
        train(resume=shutil.copytree(folder, "branch"), total_timesteps=64)
        train(resume=folder.rename("moved"), total_timesteps=64)
    trunk, branch, moved = wandb.started
    assert trunk.id == moved.id != branch.id
    assert (sent(branch), sent(moved)) == ([16, 32, 48, 64], [64])


class TrialPruned(Exception):
    pass


@pytest.mark.parametrize(
    "ending, code", [(ZeroDivisionError, 1), (KeyboardInterrupt, 0), (TrialPruned, 0)]
)
def test_only_a_crash_is_marked_as_failed(script, train, wandb, ending, code):
    with tracked(script), pytest.raises(ending):
        train(EPISODES, Mock(side_effect=ending), eval_episodes=1)
    wandb.started[0].finish.assert_called_once_with(exit_code=code)
    assert sent(wandb.started[0], "eval/stochastic_return") == [48]


def test_callers_run_gets_the_points_and_stays_open(script, train, wandb):
    wandb.run = Mock()
    with tracked(script), pytest.raises(ZeroDivisionError):
        train(EPISODES | {"fault": "raise", "fault_at": 40}, run_dir="run")
    assert sent(wandb.run) == [16, 32]
    assert not (wandb.started or wandb.run.finish.called or list(Path("run").glob("wandb*")))


@pytest.mark.parametrize("words, cause", [([], "script first"), (["dqn"], "track extra")])
def test_bad_request_gets_one_line(script, monkeypatch, words, cause):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(sys, "argv", ["onefile-rl-track", *words])
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        track.main()
