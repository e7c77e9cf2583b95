"""Decides which runs are seeds of one experiment, and names each by what tells it apart."""

import json
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from ..wrappers import merged
from .runs import UNNAMED, Run, is_best, read_settings

# These make no group. A preset only gives defaults to other settings, which do.
NOT_LEARNING = {
    *("seed", "versions", "preset", "device", "threads", "compile", "async_envs", "track"),
    *("checkpoint_frequency", "capture_video", "eval_episodes", "eval_frequency", "eval_max_steps"),
    *("eval_env_id", "eval_env_kwargs"),  # which make the task
    "history",
}
ALWAYS_SHOWN = ("init_from", "scored", "earlier")


@dataclass
class Group:
    """Runs that differ only in their seeds, or a baseline's scores on their episodes."""

    task: str
    label: str
    timesteps: int
    runs: list[Run]
    is_baseline: bool = False

    def values(self, figure: str) -> np.ndarray:
        return known([getattr(run, figure) for run in self.runs])


def known(values: Any) -> np.ndarray:
    return np.asarray(values, float)[np.isfinite(values)]


def task_of(settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The id and the arguments of the environment that a run was scored in."""
    kwargs = merged(settings.get("env_kwargs") or {}, settings.get("eval_env_kwargs") or {})
    return settings.get("eval_env_id") or settings["env_id"], kwargs


def learning(settings: dict[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in settings.items() if key not in NOT_LEARNING}
    kwargs = found.pop("env_kwargs", None) or {}
    return found | {f"env.{key}": value for key, value in kwargs.items()}


def earlier(settings: dict[str, Any]) -> str:
    """What was changed on a resume, and when. A run that was only carried on has nothing."""
    stages = [stage for stage in settings.get("history", []) if stage["until"]]
    changes = []
    for stage, after in pairwise([*stages, settings]):
        until = min(stage["until"], stage["total_timesteps"])  # PPO overshoots its budget
        for key in sorted(stage.keys() - NOT_LEARNING - {"until", "env_id", "env_kwargs"}):
            if stage[key] != after.get(key):
                changes.append(f"{key}={stage[key]} until {until:,}")
    return "; ".join(changes)


def experiment(settings: dict[str, Any], folder: Path, name: str, depth: int = 0) -> dict[str, Any]:
    """All that two runs must share to be seeds of one experiment."""
    if scored := settings.get("evaluate"):
        found = experiment_in(Path(scored), name, depth) or {"algorithm": settings["algorithm"]}
        if not Path(scored, "args.json").exists():  # so nothing is known of its training
            found["folder"] = scored
        found["scored"] = "best" if is_best(Path(scored)) else "last"
        return found | {"scored_on": settings.get("env_digests")}
    found = learning(settings)
    history = settings.get("history", [])
    if parent := found.pop("init_from", None):
        found["init_from"] = {"best": Path(parent).name == "best"}
        if history and history[0]["until"] == 0:  # the parent's settings, wherever it is now
            found["init_from"] |= learning(history[0]) | {"init_from": None}
        else:  # an older release kept only its path
            found["init_from"] |= experiment_in(Path(parent), name, depth) or {"folder": parent}
    if changes := earlier(settings):
        found["earlier"] = changes
    if UNNAMED in (settings["env_id"], settings.get("eval_env_id")) and not name:
        found["folder"] = str(folder)  # a function with no name may have built any task
    return found


def experiment_in(folder: Path, name: str, depth: int) -> dict[str, Any] | None:
    folder = folder.parent if is_best(folder) else folder
    settings = read_settings(folder)
    if "env_id" not in settings or depth > 20:  # renamed folders can be each other's parents
        return None
    return experiment(settings, folder, name, depth + 1)


def shown(value: Any, others: list[Any]) -> str:
    """A setting's value. A float gets as few digits as tell it from the others, from three up."""
    if isinstance(value, float):
        rivals = [x for x in others if isinstance(x, int | float) and x != value]
        for digits in range(3, 17):
            if all(f"{x:.{digits}g}" != f"{value:.{digits}g}" for x in rivals):
                return repr(float(f"{value:.{digits}g}"))
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def differences(own: dict[str, Any], peers: list[dict[str, Any]]) -> dict[str, str]:
    """The values in which `own` is unlike some peer. What it lacks is left out."""
    found = {}
    for key, value in own.items():
        others = [peer.get(key, ...) for peer in peers]  # not None, which a setting may be
        if others.count(value) < len(others):
            found[key] = shown(value, others)
    return found


def title(task: tuple[str, dict], tasks: list[tuple[str, dict]]) -> str:
    env_id, kwargs = task
    unlike = differences(kwargs, [other for other_id, other in tasks if other_id == env_id])
    name = env_id.removeprefix("make_env:")
    if name in dict(tasks):  # a function's task is not the id that it is named after
        name = env_id
    return " ".join([name, *(f"{k}={x}" for k, x in unlike.items())])


def label(run: Run, own: dict[str, Any], peers: list[dict[str, Any]]) -> str:
    """The given name or the script, and what tells this from others of that name on its task."""
    words = differences(own, peers)
    if not run.name:
        words |= {key: str(own[key]) for key in ALWAYS_SHOWN if key in own}
    if "init_from" in words:
        words["init_from"] = run.settings.get("init_from") or "yes"
    history = [f"({own['earlier']})"] if words.pop("earlier", None) else []
    settings = [f"{key}={value}" for key, value in words.items()]
    return " ".join([run.name or own["algorithm"], *settings, *history])


def grouped(runs: list[Run]) -> list[Group]:
    """A task's best group comes first, and a group's runs are in the order of their seeds."""
    keys: list[tuple] = []  # a list, as settings cannot be hashed
    members: dict[int, list[Run]] = {}
    was_cut = [task_of(run.settings) for run in runs if run.cut]
    for run in sorted(runs, key=lambda run: run.settings.get("seed", 0)):
        settings = experiment(run.settings, run.folder, run.name)
        if task_of(run.settings) in was_cut:  # then the limit is a part of every score
            settings["cut_at"] = max(run.settings["eval_max_steps"], 2 * run.longest_episode)
        env_id, kwargs = task_of(run.settings)
        key = ((run.task_name or env_id, kwargs), run.name or settings["algorithm"], settings)
        if key not in keys:
            keys.append(key)
        members.setdefault(keys.index(key), []).append(run)

    groups, tasks = [], [task for task, _, _ in keys]
    for index, (task, name, settings) in enumerate(keys):
        first = members[index][0]
        peers = [other for *place, other in keys if place == [task, name]]
        timesteps = first.settings["total_timesteps"]
        names = title(task, tasks), label(first, settings, peers)
        groups.append(Group(*names, timesteps, members[index]))
    return ranked(groups)


def ranked(groups: list[Group]) -> list[Group]:
    def rank(group: Group) -> tuple[str, bool, float]:
        final = group.values("deterministic")
        return group.task, group.is_baseline, -final.mean() if len(final) else inf

    return sorted(groups, key=rank)


def by_task(groups: list[Group]) -> dict[str, list[Group]]:
    return {group.task: [x for x in groups if x.task == group.task] for group in groups}
