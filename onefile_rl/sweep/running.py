"""Runs a study's jobs with a progress bar, in processes here or through any other launcher."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Protocol

from tqdm import tqdm

from ..launch import LAUNCHERS
from .jobs import Job

LOG = "log.txt"  # in a run's folder


class Launched(Protocol):
    job: Job

    def has_ended(self) -> bool: ...

    def failure(self) -> str:
        """Its cause, or nothing if the run finished."""

    def stop(self, number: int) -> None:
        """Ask the run to save and end."""


class Process:
    def __init__(self, job: Job) -> None:
        self.job = job
        command = [sys.executable]
        if job.tools:
            command += ["-m", LAUNCHERS[job.tools[0]].partition(":")[0], *job.tools[1:]]
        job.prepare()
        with (job.folder / LOG).open("ab") as log:
            self.process = subprocess.Popen(
                command + job.words(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def failure(self) -> str:
        status = self.process.returncode
        if status == 0:
            return ""
        log = self.job.folder / LOG
        if status < 0:
            return f"It was ended by {signal.Signals(-status).name}. See {log}"
        last = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        return f"{last[:300]}\n  See {log}"

    def stop(self, number: int) -> None:
        with suppress(ValueError):  # Windows cannot send Ctrl-C, but gives it to every process
            self.process.send_signal(number)


def processes(jobs: list[Job], at_once: int, running: list[Launched]) -> Iterator[None]:
    """Fills `running`, and pauses whenever it is full."""
    for job in jobs:
        while len(running) >= at_once:
            yield
        running.append(Process(job))


@contextmanager
def stops_passed_on(running: list[Launched]) -> Iterator[list[int]]:
    """Each signal goes to the runs. Afterwards, the last has its usual effect here."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        for launched in running:
            launched.stop(number)

    with ExitStack() as stack:
        for name in "SIGINT SIGTERM SIGHUP SIGUSR1 SIGUSR2 SIGBREAK".split():
            with suppress(AttributeError, ValueError):  # this system lacks it, or this is a thread
                number = getattr(signal, name)
                if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                    stack.callback(signal.signal, number, signal.signal(number, pass_on))
        try:
            yield received
        finally:
            for launched in running:  # there are any only after an error here
                launched.stop(signal.SIGTERM)
    if received:
        with suppress(OSError):  # the terminal may be gone
            print("Stopped. The same command carries on.", file=sys.stderr)
        signal.raise_signal(received[-1])
        sys.exit(128 + received[-1])


def watch(jobs: list[Job], running: list[Launched], starts: Iterator[None]) -> list[Job]:
    """Advance `starts` until no job is left, and give those that failed."""
    failed: list[Job] = []
    saved = {job.folder: job.timesteps() for job in jobs}
    bar = tqdm(
        total=sum(job.budget for job in jobs),
        initial=sum(saved.values()),
        unit=" timesteps",
        unit_scale=True,
        smoothing=0,
        disable=None,  # unless it has a terminal
    )
    with stops_passed_on(running) as stops, bar:
        next_look = 0.0
        while True:
            if not stops:
                next(starts, None)
                if stops:  # it came as runs were starting, and may have missed some
                    for launched in running:
                        launched.stop(stops[-1])
            if not running:
                return failed
            time.sleep(0.02)
            ended = [launched for launched in running if launched.has_ended()]
            for launched in ended:
                running.remove(launched)
                if stops:
                    continue
                if cause := launched.failure():
                    failed.append(launched.job)
                bar.write(f"{launched.job.folder}: " + (f"FAILED\n  {cause}" if cause else "done"))
            if ended or time.monotonic() > next_look:
                next_look = time.monotonic() + 1
                saved |= {x.job.folder: x.job.timesteps() for x in running + ended}
                bar.update(sum(saved.values()) - bar.n)
