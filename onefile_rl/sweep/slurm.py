"""Sends a study's jobs to a Slurm cluster, as one array, through submitit."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import submitit

from ..launch import launch
from ..scripts import ToolError
from .jobs import Job
from .running import Launched


class Training(submitit.helpers.Checkpointable):
    """On Slurm's warning the script saves, and then calls submitit's handler, which requeues."""

    def __call__(self, job: Job) -> None:
        job.prepare()
        try:
            launch(job.tools + job.words())
        except SystemExit as stop:
            if isinstance(stop.code, str):  # a refusal. submitit reports only an Exception
                raise ToolError(stop.code) from stop
            raise


class Submitted:
    def __init__(self, job: Job, handle: Any) -> None:
        self.job = job
        self.handle = handle
        self.is_cancelled = False

    def has_ended(self) -> bool:
        return self.is_cancelled or self.handle.done()

    def failure(self) -> str:
        if not (error := self.handle.exception()):
            return ""
        trace = str(error).partition("\n----------------------\nYou can check")[0].strip()
        return f"{trace.splitlines()[-1]}\n  See {self.handle.paths.stderr}"

    def stop(self, number: int) -> None:
        self.handle.cancel(check=False)  # which sends SIGTERM, and a kill half a minute later
        self.is_cancelled = True


def submitted(
    jobs: list[Job], at_once: int, running: list[Launched], folder: Path
) -> Iterator[None]:
    try:
        logs = folder / "slurm"
        cluster = submitit.AutoExecutor(logs, cluster="slurm", slurm_max_num_timeout=100)
        cluster.update_parameters(
            name="onefile-rl",
            timeout_min=24 * 60,
            mem_gb=12,
            slurm_array_parallelism=at_once,
            slurm_signal_delay_s=300,  # enough to save a replay of several GB
        )
        handles = cluster.map_array(Training(), jobs)
    except (RuntimeError, subprocess.SubprocessError) as error:
        raise ToolError(f"--slurm could not submit the runs: {error}") from error
    running += map(Submitted, jobs, handles)
    yield
