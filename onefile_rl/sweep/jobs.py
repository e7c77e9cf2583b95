"""Turns a study's runs into commands, and refuses a wrong one before any has started."""

import io
import json
import re
import sys
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym

from ..compare.runs import digest, read_json
from ..scripts import ToolError, script_named
from .study import TOOLS, Trial, as_text

ENVIRONMENT = "environment.txt"  # in a run's folder


@dataclass
class Job:
    task: str
    variant: str
    folder: Path
    budget: int
    tools: list[str]
    script: str
    flags: list[str]
    environment: str  # a digest of its code, if that is the user's own

    def prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / ENVIRONMENT).write_text(self.environment)
        (self.folder / "versions.txt").write_text(versions())

    def words(self) -> list[str]:
        """What follows the tools: it starts the run, or carries it on."""
        opening = "resume" if (self.folder / "checkpoint.pt").exists() else "run-dir"
        return [self.script, *self.flags, f"--{opening}={self.folder}"]

    def results(self) -> dict[str, Any]:
        try:
            return read_json(self.folder / "results.json")
        except ToolError:  # it is being written
            return {}

    def timesteps(self) -> int:
        return min(self.results().get("global_step", 0), self.budget)

    def is_finished(self) -> bool:
        return self.timesteps() == self.budget and bool(self.results().get("eval"))


@cache
def versions() -> str:
    """Of every installed package, as a file of requirements."""
    return "".join(sorted({f"{x.name}=={x.version}\n" for x in distributions()}))


def jobs_for(trials: list[Trial]) -> list[Job]:
    scripts: dict[str, Any] = {}
    parsed: dict[tuple, Any] = {}  # seeds share their flags
    spaces: dict[str, Any] = {}
    jobs = []
    for trial in trials:
        settings = dict(trial.settings)
        tools = [tool for name, tool in TOOLS.items() if settings.pop(name, False)]
        name = settings.pop("script")
        if name not in scripts:
            scripts[name] = script_named(name)
        script = scripts[name]
        try:
            flags = flags_for(settings, script)
            if (key := (name, *flags)) not in parsed:
                parsed[key] = args_for(flags, script)
                try_out(parsed[key], script, spaces)
            args = parsed[key]
            if trial.seed is not None:
                args = replace(args, seed=trial.seed)
                flags.append(f"--seed={trial.seed}")
            environment = environment_digest(args.env_id)
            require_same_run(trial.folder, args, script, environment)
        except (ToolError, script.RunError) as error:
            raise ToolError(f"{trial.folder}: {error}") from error
        place = trial.task, trial.variant, trial.folder
        jobs.append(Job(*place, args.total_timesteps, tools, script.__file__, flags, environment))
    return jobs


def flags_for(settings: dict[str, Any], script: Any) -> list[str]:
    words = []
    known = [field.name for field in fields(script.Args)]
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if name not in known:
            hints = "".join(
                f" Is it --{x}?".replace("_", "-") for x in get_close_matches(name, known, 1)
            )
            raise ToolError(f"{Path(script.__file__).name} has no --{flag}.{hints}")
        if isinstance(getattr(script.Args, name, None), tuple) and isinstance(value, str):
            value = value.split()
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *map(as_text, value)]
        else:
            words.append(f"--{flag}={'None' if value is None else as_text(value)}")
    return words


def args_for(flags: list[str], script: Any) -> Any:
    """By the script's own command line, which an edited copy may have added to."""
    given: list = []
    printed = io.StringIO()
    quiet = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with patch("sys.argv", [script.ALGORITHM, *flags]), patch.object(script, "train", given.append):
        try:
            with redirect_stdout(quiet), redirect_stderr(printed):
                script.main()
        except SystemExit as stop:
            cause = stop.code if isinstance(stop.code, str) else printed.getvalue()
            # Less the colours, the box with its title, and the help that follows.
            plain = re.sub(r"\x1b\[[\d;]*m", "", cause)
            plain = re.sub(r"(?s)╭.*?╮|[─-╿]|^error:|(For full|Argument) helptext.*", " ", plain)
            raise ToolError(" ".join(plain.split())) from stop
    return script.checked(given[0], None)


def try_out(args: Any, script: Any, spaces: dict[str, Any]) -> None:
    """Build what a run would, but each task only once."""
    args = replace(args, device="cpu")  # a cluster's GPUs are elsewhere
    key = repr((script.__file__, args.env_id, args.env_kwargs, args.native_envs))
    if key not in spaces:
        spaces[key] = spaces_of(args, script)
    if spaces[key]:
        task = script.Task(args, *spaces[key])
        task.count = args.num_envs
        try:
            script.Agent(args, task)
            (getattr(script, "Replay", None) or script.Rollout)(args, task)
        except RuntimeError as error:  # torch's, for a layer that cannot be
            raise ToolError(str(error)) from error


def spaces_of(args: Any, script: Any) -> list | None:
    try:
        with chdir("."), ExitStack() as stack:
            return script.Environments(replace(args, num_envs=1), None, stack).spaces
    except (gym.error.Error, ModuleNotFoundError, script.RunError) as error:
        raise ToolError(str(error)) from error
    except Exception as error:
        if "unexpected keyword" in str(error):
            raise ToolError(str(error)) from error
        return None  # it may need a node of its own. If not, its run reports this


def environment_digest(env_id: str) -> str:
    """For module:Name-v0, of that module and of the one that holds the entry point."""
    module, _, name = env_id.rpartition(":")
    if not module or module.startswith("onefile_rl"):
        return ""
    entry = getattr(gym.registry.get(name), "entry_point", None)
    home = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")
    files = [getattr(sys.modules.get(x), "__file__", None) or "" for x in (module, home)]
    return " ".join(digest(Path(x).read_bytes()) for x in files if x.endswith(".py"))


def require_same_run(folder: Path, args: Any, script: Any, environment: str) -> None:
    """Or results of other settings or code would pass for these."""
    if not (folder / "checkpoint.pt").exists():
        return
    remedy = "Give another --run-dir, or delete the runs that differ."
    saved = read_json(folder / "args.json")
    wanted = json.loads(json.dumps(script.settings_of(args)))
    del wanted["threads"]
    if wanted.get("learning_starts") is None:  # SAC's goes by the first budget
        wanted.pop("learning_starts", None)
    if wanted["total_timesteps"] > saved.get("total_timesteps", 0):
        del wanted["total_timesteps"]
    for name, value in wanted.items():
        if saved.get(name, value) != value:
            raise ToolError(f"This run's {name} is {saved[name]}, not {value}. {remedy}")
    sources = {digest(file.read_bytes()) for file in folder.glob("script*.py")}
    if digest(Path(script.__file__).read_bytes()) not in sources:
        raise ToolError(f"{script.__file__} has changed since it made this run. {remedy}")
    if (folder / ENVIRONMENT).exists() and (folder / ENVIRONMENT).read_text() != environment:
        raise ToolError(f"The code of {args.env_id} has changed since this run began. {remedy}")
