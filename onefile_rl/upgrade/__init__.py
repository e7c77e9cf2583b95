"""Brings a run folder of an earlier format up to the present one.

onefile-rl-upgrade runs/a
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import filelock
import torch
import tyro

from ..scripts import ToolError, read_saved, script_for
from .to_format_4 import to_format_4

FILES = ("policy.pt", "checkpoint.pt", "best/policy.pt")


def upgrade(run_dir: tyro.conf.Positional[str | Path], script: str | Path | None = None) -> None:
    """Rewrite a run's files in the present format. Each original stays, as NAME.format-N.pt.

    Args:
        run_dir: the folder of a run
        script: an edited copy of the present script, if the run needs its changes
    """
    folder = Path(run_dir).expanduser()
    paths = [folder / name for name in FILES if (folder / name).exists()]
    if not paths:
        raise ToolError(f"{folder} has no policy.pt or checkpoint.pt. Give the folder of a run.")
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            for path in paths:
                upgrade_file(path, script)
    except filelock.Timeout as error:
        raise ToolError(f"Another process is training in {folder}.") from error


def upgrade_file(path: Path, copy: str | Path | None) -> None:
    saved = read_saved(path)
    algorithm, version = saved["algorithm"], saved["format"]
    script = script_for(algorithm, copy)
    if version > script.FORMAT:
        raise ToolError(f"{path} is in format {version}, which is newer than this release.")
    if version == script.FORMAT:
        print(f"{path} is already in format {version}.")
        return
    try:
        saved = to_format_4(saved)
        require_fit(saved, script)
    except (KeyError, RuntimeError, ValueError, script.RunError) as error:
        remedy = "If an edited copy made it, make that edit to today's, and give --script PATH."
        raise ToolError(f"{path} does not fit {algorithm}.py. {remedy}") from error
    original = path.with_suffix(f".format-{version}.pt")
    shutil.copyfile(path, original)
    script.write_file(path, saved)
    print(f"{path} is now in format {script.FORMAT}. The original is {original.name}.")


def require_fit(saved: dict[str, Any], script: Any) -> None:
    """Find a misfit now, before anything is written."""
    args = script.Args()
    vars(args).update(saved["args"], device="cpu")
    observation_space, action_space = map(script.build_space, saved["spaces"])
    layout = script.Layout(observation_space, args)
    with torch.random.fork_rng(devices=[]):  # making networks draws random numbers
        agent = script.Agent(args, layout, script.ActionMap(action_space))
    script.load_states(agent, saved["parts"])


def main() -> None:
    try:
        tyro.cli(upgrade)
    except ToolError as error:
        sys.exit(f"error: {error}")
