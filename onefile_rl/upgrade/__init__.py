"""Brings a run folder of an earlier format up to the present one.

onefile-rl-upgrade runs/a
"""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import filelock
import torch
import tyro

from ..scripts import ToolError, script_for
from .format_5_settings import HELD_OUT, dropped
from .opening import opened
from .released import is_released
from .to_format_4 import to_format_4
from .to_format_5 import to_format_5

# A policy of format 1 borrows from the checkpoint, so that is replaced last.
FILES = ("policy.pt", "best/policy.pt", "checkpoint.pt")
WITH_A_COPY = "make that edit to today's script, and give it with --script PATH."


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
    drafts: dict[Path, tuple[Path, int]] = {}  # for a file, its new content and its old format
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            notes = {note for path in paths for note in write_drafts(path, script, drafts)}
            for path, (draft, version) in drafts.items():  # only now that every file fits
                original = keep_original(path, version)
                draft.replace(path)
                print(f"{path} is up to date. The original is {original.name}.")
    except filelock.Timeout as error:
        raise ToolError(f"Another process is training in {folder}.") from error
    finally:
        for draft, _ in drafts.values():
            draft.unlink(missing_ok=True)
    for note in sorted(notes):
        print(f"warning: {note}", file=sys.stderr)


def write_drafts(
    path: Path, copy: str | Path | None, drafts: dict[Path, tuple[Path, int]]
) -> list[str]:
    """Add to `drafts` a file's new form, and those of a policy's JSON. It gives any warnings."""
    old = read_mapped(path)
    algorithm, version = old["algorithm"], old["format"]
    script = script_for(algorithm, copy)
    if version > script.FORMAT:
        raise ToolError(f"{path} is in format {version}, which is newer than this release.")
    if version == script.FORMAT:
        print(f"{path} is already in format {version}.")
        return []
    if copy is None:
        require_released(path.parent)
    saved, notes = converted(old, path, script)

    def draft_for(file: Path) -> Path:
        drafts[file] = file.with_name(f"{file.name}.upgraded"), version
        return drafts[file][0]

    if path.name == "policy.pt":
        for name, content in described(saved, path.parent).items():
            if path.with_name(name).exists():
                draft_for(path.with_name(name)).write_text(json.dumps(content, indent=2))
    script.write(draft_for(path), saved)
    return notes


def converted(old: dict[str, Any], path: Path, script: Any) -> tuple[dict[str, Any], list[str]]:
    """A file's content in the present format, and any warnings."""
    algorithm, version = old["algorithm"], old["format"]
    results = read_json(path.with_name("results.json"))
    best_results = read_json(path.parent / "best/results.json")
    try:
        if version == 1 and "experience" not in old:
            old["parts"] = learning_parts(old, path.with_name("checkpoint.pt")) | old["parts"]
        if version < 4:  # on a file of format 4, it would wipe the value scale
            old = to_format_4(old)
        saved = to_format_5(old, results, best_results)
        # An edited copy may still have a setting that the stock script has lost.
        own = {name: x for name, x in old["args"].items() if hasattr(script.Args, name)}
        saved["args"] = own | saved["args"]
        notes = [note for name, note in dropped(algorithm, old["args"]).items() if name not in own]
        if (
            algorithm in ("sac", "ppo_continuous")
            and not {"critic", "critics"} & old["parts"].keys()
        ):
            notes.append(
                f"{path} has no critic, and no checkpoint has one. It gets an untrained one."
            )
        return opened(saved, script, may_lack_critics=version == 1), notes
    except (LookupError, RuntimeError, ValueError, script.RunError) as error:
        misfit = f"{path} does not fit {Path(script.__file__).name}."
        raise ToolError(f"{misfit} If an edited copy made it, {WITH_A_COPY}") from error


def learning_parts(policy: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """A policy of format 1 held only what acts. These stand in for the rest."""
    if checkpoint.exists() and (saved := read_mapped(checkpoint))["format"] == 1:
        return saved["parts"]
    return {"target": policy["parts"]["online"]} if "online" in policy["parts"] else {}


def require_released(folder: Path) -> None:
    """Weights that fit prove nothing: an edit may have changed an activation, or the loss."""
    if folder.resolve().name == "best":
        folder = folder.resolve().parent
    for file in sorted(folder.glob("script*.py")):
        if not is_released(file):
            cause = f"{file} is not a released script, so an edited copy made this run."
            raise ToolError(f"{cause} To upgrade it, {WITH_A_COPY}")


def described(policy: dict[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    """The args.json and results.json for a policy. onefile-rl-compare reads what they keep."""

    def kept(name: str, *keys: str) -> dict[str, Any]:
        return {key: x for key, x in read_json(folder / name).items() if key in keys}

    about = {"algorithm": policy["algorithm"]} | kept("args.json", "versions", "env_digests")
    held_out = kept("args.json", "eval_env_id", "eval_env_kwargs")
    if any(held_out.values()) and policy["args"]["env_id"] != HELD_OUT:
        about |= held_out  # the run has lost them, but its scores so far are of that task
    measures = kept("results.json", "measures", "success_rate")
    results = policy["attributes"]["results"] | measures
    return {"args.json": policy["args"] | about, "results.json": results}


def keep_original(path: Path, version: int) -> Path:
    original = path.with_suffix(f".format-{version}{path.suffix}")
    original.unlink(missing_ok=True)
    try:
        os.link(path, original)  # a checkpoint may be gigabytes
    except OSError:  # some file systems have no links
        shutil.copyfile(path, original)
    return original


def read_mapped(path: Path) -> dict[str, Any]:
    """Without reading a replay into memory."""
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise ToolError(f"{path} is damaged.") from error
    if not (isinstance(saved, dict) and saved.keys() >= {"algorithm", "format"}):
        raise ToolError(f"{path} is not from one of the scripts.")
    return saved


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ToolError(f"{path} is damaged. Mend it or delete it.") from error


def main() -> None:
    try:
        tyro.cli(upgrade)
    except ToolError as error:
        sys.exit(f"error: {error}")
