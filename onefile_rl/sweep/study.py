"""A study, from a TOML file or a command line, and the runs that it is made of."""

import csv
import json
import re
import tomllib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from ..launch import LAUNCHERS, split
from ..scripts import ToolError
from ..wrappers import merged

MOST_RUNS = 10_000
TOOLS = {tool.removeprefix("onefile-rl-"): tool for tool in LAUNCHERS}  # each is a setting
NOT_SETTINGS = {
    "seed": "Give the study's `seeds` instead.",
    "run_dir": "The study has one, and each run is a folder below it.",
    "resume": "The same command carries a study on.",
    "evaluate": "Use onefile-rl-evaluate.",
}
for option in ("seeds", "vary", "jobs", "slurm", "baseline", "draw", "plot"):
    NOT_SETTINGS[option] = "It is an option of the whole study: in a command, put it before `--`."

Settings = dict[str, Any]  # by a flag's name, with underscores


@dataclass
class Study:
    settings: Settings = field(default_factory=dict)  # of every run
    tasks: dict[str, Settings] = field(default_factory=dict)
    variants: dict[str, Settings] = field(default_factory=dict)
    vary: dict[str, list] = field(default_factory=dict)
    seeds: list[int] = field(default_factory=list)
    baselines: dict[str, Any] = field(default_factory=dict)
    run_dir: str = ""


@dataclass
class Trial:
    """One run of a study."""

    task: str
    variant: str
    settings: Settings  # with its script and its tools
    seed: int | None
    folder: Path


def trials_of(study: Study) -> list[Trial]:
    """Every first seed comes before any second, so that a part of a study already compares."""
    if not study.run_dir:
        raise ToolError("Give --run-dir, the folder that the runs go below.")
    axes = [study.seeds, study.tasks, study.variants, *study.vary.values()]
    if (count := prod(len(axis) or 1 for axis in axes)) > MOST_RUNS:
        raise ToolError(f"That is {count:,} runs, and a study has {MOST_RUNS:,} at most.")
    seeds: list = study.seeds or [None]
    varied = sorted(study.vary)  # so that their order in a command moves no folder
    if empty := [name for name in varied if not study.vary[name]]:
        raise ToolError(f"{empty[0]} is varied over no values.")
    trials = []
    for seed, task, variant in product(seeds, study.tasks or [""], study.variants or [""]):
        own = dict(study.variants.get(variant, {}))
        if task not in own.pop("tasks", [task]):
            continue
        for values in product(*(study.vary[name] for name in varied)):
            settings = merged(merged(study.settings, study.tasks.get(task, {})), own)
            names = [task, variant]
            for name, value in zip(varied, values):
                settings = merged(settings, nested(name, value))
                names.append(f"{name}={as_text(value)}")
            if seed is not None:
                names.append(f"seed={seed}")
            folder = Path(study.run_dir, *map(folder_name, names)).expanduser()
            trials.append(Trial(task, variant, checked(settings, seed), seed, folder))
    seen = set()
    for trial in trials:
        if (key := str(trial.folder).casefold()) in seen:
            raise ToolError(f"Two runs would share {trial.folder}. Is a value or a seed repeated?")
        seen.add(key)
    return trials


def checked(settings: Settings, seed: int | None) -> Settings:
    if not isinstance(settings.get("script"), str):
        raise ToolError('Every run needs a script, such as script = "sac.py".')
    for name, remedy in NOT_SETTINGS.items():
        is_lone_seed = name == "seed" and seed is None and not isinstance(settings.get(name), list)
        if name in settings and not is_lone_seed:
            raise ToolError(f"{name} cannot be set for a run of a study. {remedy}")
    for tool in TOOLS:
        if not isinstance(settings.get(tool, False), bool):
            raise ToolError(f"{tool} must be true or false, not {settings[tool]!r}.")
    return settings


def nested(name: str, value: Any) -> Settings:
    """`env_kwargs.g` is the key g of that setting."""
    flag, *keys = name.split(".")
    for key in reversed(keys):
        value = {key: value}
    return {flag: value}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def folder_name(text: str) -> str:
    """The text itself, but for what some system forbids in a name."""
    name = re.sub(r'[\\/:*?"<>|%\x00-\x1f]|[. ]$', lambda x: f"%{ord(x[0]):02X}", text)
    if len(name.encode()) > 200:
        return f"{name[:40]}-{zlib.crc32(name.encode()):08x}"
    return name


# ---- From a command line


def study_in(command: Sequence[str]) -> Study:
    """[TOOL...] SCRIPT FLAGS..."""
    tools, script, words = split(command)
    settings: Settings = {name: True for name, tool in TOOLS.items() if tool in tools}
    settings["script"] = script
    flags: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, *value = word[2:].split("=", 1)
            flags[name := name.replace("-", "_")] = value
        elif flags:
            flags[name].append(word)
        else:
            raise ToolError(f"{word} follows the script, where a flag should.")
    for name, values in flags.items():
        if not values:
            settings[name.removeprefix("no_")] = not name.startswith("no_")
        elif name == "env_kwargs":  # so that a varied key joins the others
            settings[name] = decoded(" ".join(values))
        else:
            settings[name] = values[0] if len(values) == 1 else values
    return Study(settings, run_dir=str(settings.pop("run_dir", "")))


def decoded(text: str) -> Any:
    """JSON's value, or else the text."""
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return text


def values_in(text: str) -> tuple[str, list]:
    """NAME=A,B,C. A comma within quotes, brackets or braces is part of its value."""
    name, _, rest = text.partition("=")
    if not (name and rest):
        raise ToolError(f"--vary {text} must be NAME=VALUE,VALUE.")
    values = decoded(f"[{rest}]")
    if isinstance(values, str):
        values = list(map(decoded, next(csv.reader([rest], skipinitialspace=True))))
    return name.lstrip("-"), values


def with_underscores(name: str) -> str:
    flag, dot, keys = name.partition(".")
    return flag.replace("-", "_") + dot + keys


# ---- From a file


def study_at(path: Path) -> Study:
    try:
        data = path.read_bytes()
        table = tomllib.loads(data.decode(json.detect_encoding(data)))  # as any editor saves it
        return study_of(table, path)
    except (OSError, ValueError, ToolError) as error:
        raise ToolError(f"{path}: {error}") from error


def study_of(table: dict[str, Any], path: Path) -> Study:
    def layer(given: Any, place: str) -> Settings:
        settings = {with_underscores(key): x for key, x in of_kind(given, dict, place).items()}
        if isinstance(script := settings.get("script"), str) and (path.parent / script).is_file():
            settings["script"] = str(path.parent / script)
        return settings

    def layers(name: str) -> dict[str, Settings]:
        tables = of_kind(top.pop(name, {}), dict, name)
        return {key: layer(x, f"{name}.{key}") for key, x in tables.items()}

    top = layer(table, "the study")
    study = Study(top, layers("tasks"), layers("variants"))
    study.run_dir = of_kind(top.pop("run_dir", f"runs/{path.stem}"), str, "run-dir")
    study.seeds = [of_kind(x, int, "a seed") for x in of_kind(top.pop("seeds", []), list, "seeds")]
    study.baselines = of_kind(top.pop("baselines", {}), dict, "baselines")
    study.vary = dotted(of_kind(top.pop("vary", {}), dict, "vary"))
    for name, variant in study.variants.items():
        for task in of_kind(variant.get("tasks", []), list, f"variants.{name}.tasks"):
            if str(task) not in study.tasks:
                raise ToolError(f"variants.{name} has {task!r}, which is not among the tasks.")
    return study


def dotted(table: dict[str, Any], above: str = "") -> dict[str, list]:
    lists: dict[str, list] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            lists |= dotted(value, f"{above}{key}.")
        else:
            lists[with_underscores(above + key)] = of_kind(value, list, f"vary.{above}{key}")
    return lists


def of_kind(value: Any, kind: type, place: str) -> Any:
    kinds = {dict: "a table", list: "a list in brackets", str: "text", int: "a whole number"}
    if type(value) is not kind:
        raise ToolError(f"{place} must be {kinds[kind]}, not {value!r}.")
    return value
