"""Finds the script that a tool is to work with."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

ALGORITHMS = ("dqn", "rainbow", "sac", "ppo_continuous", "ppo_discrete", "ppo_recurrent")


class ToolError(Exception):
    """A problem that the user can put right. The command line shows it without a traceback."""


def import_file(path: Path) -> Any:
    if not (path.is_file() and path.suffix == ".py"):
        raise ToolError(f"{path} is not a Python file.")
    sys.path.insert(0, str(path.resolve().parent))  # as `python PATH` does, for its own imports
    loaded = sys.modules.get(path.stem)
    if loaded and path.samefile(loaded.__file__ or "."):
        module = loaded
    else:
        spec: Any = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)  # pickle finds a class's module by its name
        spec.loader.exec_module(module)
    if not hasattr(module, "ALGORITHM"):
        raise ToolError(f"{path} is not one of the scripts, nor a copy of one.")
    return module


def script_named(name: str) -> Any:
    """A file, or else one of the installed scripts, as `sac` or `sac.py`."""
    path = Path(name).expanduser()
    if not path.is_file() and name.removesuffix(".py") in ALGORITHMS:
        return importlib.import_module(path.stem)
    return import_file(path)


def script_for(algorithm: str, copy: str | Path | None) -> Any:
    """The script that reads a run. Never the run's own script.py: it may be a stranger's."""
    if copy is not None:
        script = import_file(Path(copy).expanduser())
        if script.ALGORITHM != algorithm:
            raise ToolError(f"This is a run of {algorithm}, and {copy} is {script.ALGORITHM}.")
        return script
    if algorithm not in ALGORITHMS:
        raise ToolError(f"This is a run of {algorithm!r}. Give that script with --script PATH.")
    return importlib.import_module(algorithm)


def read_saved(path: Path) -> dict[str, Any]:
    """A policy.pt or a checkpoint.pt, of any format."""
    try:
        saved = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise ToolError(f"{path} is missing or damaged. Give the folder of a run.") from error
    if not (isinstance(saved, dict) and saved.keys() >= {"algorithm", "format"}):
        raise ToolError(f"{path} is not from one of the scripts.")
    return saved


def open_policy(run_dir: str | Path, copy: str | Path | None) -> tuple[Any, Any]:
    """A run's script, and its policy. The script refuses a policy that other networks made."""
    folder = Path(run_dir).expanduser()
    saved = read_saved(folder / "policy.pt")
    script = script_for(saved["algorithm"], copy)
    remedy = "If an edited copy made the run, give that with --script PATH."
    try:
        return script, script.load_policy(folder)
    except script.RunError as error:
        is_current = saved["format"] == script.FORMAT  # if not, the error has its own remedy
        raise ToolError(f"{error} {remedy}" if is_current else str(error)) from error
    except RuntimeError as error:  # torch's, which takes a line for each weight
        misfit = f"The weights in {folder} do not fit the networks of {script.__file__}."
        raise ToolError(f"{misfit} {remedy}") from error
