"""Trains with a script, and mirrors the run's settings and charts to Weights & Biases.

    onefile-rl-track sac.py --env-id HalfCheetah-v5 --run-dir runs/a
    onefile-rl-track sac.py --resume runs/a

The script is a path, or the name of an installed one, and the flags after it are its own. It needs
the track extra, and WANDB_PROJECT names the project. From Python:

    with tracked(sac):
        sac.train(args)

A resumed run stays the same W&B run, and first sends the charts that W&B has not had. So the second
command also mirrors a run that has finished. A crash marks the run as failed, and a stop does not.
If the caller has a W&B run open, the new points go to that one, and it stays open.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from .launch import main_of
from .scripts import ToolError

X_AXIS = "global_step"  # timesteps
ID_FILE = "wandb-id"
SENT_FILE = "wandb-sent.json"  # the folder that the id is for, and each chart's last timestep


@contextmanager
def tracked(script: Any) -> Iterator[None]:
    """While this lasts, each run that the script trains is mirrored."""
    try:
        wandb = import_module("wandb")
    except ImportError as error:
        raise ToolError("Tracking needs the track extra: pip install wandb") from error
    plain_started, plain_pass_signal_on = script.started, script.pass_signal_on
    mirrors: dict[int, Mirror] = {}  # by thread, as a sweep may train in several

    def finish(failed: bool) -> None:
        if mirror := mirrors.pop(threading.get_ident(), None):
            mirror.finish(failed)

    @contextmanager
    def started(*arguments: Any) -> Iterator:
        logs = os.environ.get("WANDB_DIR") or Path.cwd()  # before a simulator can change it
        failed = False
        try:
            with plain_started(*arguments) as parts:
                run = parts[-1]
                settings = script.settings_of(run.agent.args) | {"algorithm": script.ALGORITHM}
                mirrors[threading.get_ident()] = Mirror(wandb, run, settings, logs)
                yield parts
        except BaseException as error:
            failed = is_crash(error)
            raise
        finally:
            finish(failed)

    def pass_signal_on() -> None:
        if script.SIGNALS:  # the handler that is next may end the process at once
            finish(failed=False)
        plain_pass_signal_on()

    script.started, script.pass_signal_on = started, pass_signal_on
    try:
        yield
    finally:
        script.started, script.pass_signal_on = plain_started, plain_pass_signal_on


def is_crash(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return bool(error.code)
    # Optuna stops a trial by raising.
    return isinstance(error, Exception) and type(error).__name__ != "TrialPruned"


class Mirror:
    """Sends a script's Run's points to W&B, as a row for each timestep."""

    def __init__(self, wandb: Any, run: Any, settings: dict, logs: Any) -> None:
        self.folder = run.folder
        self.row: dict[str, float] = {}  # the points that are yet to go
        self.sent: dict[str, int] = {}
        self.charts: set[str] = set()  # those whose x-axis is set
        self.is_callers = wandb.run is not None
        if self.is_callers:
            self.remote = wandb.run
            self.remote.config.setdefaults(settings)
        else:
            self.remote = wandb.init(
                id=run_id(self.folder),
                name=self.folder.name,
                dir=logs,
                config=settings,
                resume="allow",
                allow_val_change=True,  # a resume may change a setting
                reinit="create_new",  # so that it never passes for the caller's
            )
            self.catch_up(run.agent.timesteps)
        self.listen_to(run)

    def listen_to(self, run: Any) -> None:
        plain_chart, plain_tick = run.chart, run.tick

        def chart(tag: str, value: Any, step: int) -> None:
            plain_chart(tag, value, step)
            self.add(tag, float(value), step)

        def tick(step: Any) -> None:
            plain_tick(step)
            self.send()

        run.chart, run.tick = chart, tick

    def catch_up(self, saved: int) -> None:
        """Send what was charted up to the checkpoint while nothing tracked the run."""
        events = EventAccumulator(str(self.folder), size_guidance={"scalars": 0}).Reload()
        tags = events.Tags()["scalars"]
        points = sorted((x.step, tag, x.value) for tag in tags for x in events.Scalars(tag))
        record = read_record(self.folder)
        # An id with no record is from --track, which sent each point as it was charted.
        self.sent = record["sent"] if record else dict.fromkeys(tags, saved)
        for step, tag, value in points:
            if step <= saved:
                self.add(tag, value, step)
        self.send()

    def add(self, tag: str, value: float, step: int) -> None:
        if step <= self.sent.get(tag, -1):  # after a kill, a run goes over some timesteps again
            return
        if self.row.get(X_AXIS) != step:
            self.send()
        if tag not in self.charts:  # one by one, as the caller's own charts keep their axis
            self.remote.define_metric(tag, step_metric=X_AXIS)
            self.charts.add(tag)
        self.row |= {X_AXIS: step, tag: value}
        self.sent[tag] = step

    def send(self) -> None:
        if row := self.row:
            self.row = {}
            self.remote.log(row)
            if not self.is_callers:
                write_record(self.folder, self.sent)

    def finish(self, failed: bool) -> None:
        try:
            self.send()
        finally:
            if not self.is_callers:
                self.remote.finish(exit_code=int(failed))


def run_id(folder: Path) -> str:
    """The folder's id in W&B. A copy of a folder is a branch, and gets one of its own."""
    file = folder / ID_FILE
    original = Path(read_record(folder).get("folder", folder), ID_FILE)
    is_new = not file.exists()
    if not is_new and original.exists() and not original.samefile(file):
        is_new = original.read_text() == file.read_text()
    if is_new:
        write_record(folder, {})
        file.write_text(os.urandom(16).hex())
    return file.read_text().strip()


def read_record(folder: Path) -> dict[str, Any]:
    file = folder / SENT_FILE
    return json.loads(file.read_bytes()) if file.exists() else {}


def write_record(folder: Path, sent: dict[str, int]) -> None:
    draft = (folder / SENT_FILE).with_suffix(".partial")  # so that a kill leaves the old one whole
    draft.write_text(json.dumps({"folder": str(folder), "sent": sent}))
    draft.replace(folder / SENT_FILE)


def main() -> None:
    main_of("onefile-rl-track", __doc__)


if __name__ == "__main__":
    main()
