"""Scores a rule of the user's own on the episodes that the runs were scored on."""

import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir
from copy import deepcopy
from itertools import count, islice
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium.vector.utils import iterate

from ..evaluate.episodes import Episode, measures_of, step_limit, success_rate
from ..scripts import ALGORITHMS, ToolError
from ..wrappers import batched
from .groups import Group, by_task, task_of
from .runs import Run, mean_measures


def parse(text: str) -> tuple[str, float | Callable]:
    """NAME=NUMBER, or NAME=module:function, whose module may be in the working folder."""
    name, _, value = text.rpartition("=")
    if not name:
        raise ToolError(f"--baseline {text} must be NAME=NUMBER or NAME=module:function.")
    module, _, function = value.rpartition(":")
    try:
        if not module:
            return name, float(value.replace("−", "-"))
        sys.path.insert(0, os.getcwd())
        return name, getattr(importlib.import_module(module.removesuffix(".py")), function)
    except (AttributeError, ModuleNotFoundError, ValueError) as error:
        raise ToolError(f"--baseline {text} is no number or module:function: {error}") from error


def baseline_groups(
    groups: list[Group], key: str, baseline: float | Callable, make_env: Callable | None
) -> list[Group]:
    """A group on each task or, for a key of NAME@TASK, on that one."""
    name, _, only = key.partition("@")
    panels = by_task(groups)
    if only and only not in panels:
        raise ToolError(f"{only!r} is not among the tasks, which are {list(panels)}.")
    if not only and len(panels) > 1 and (make_env or not callable(baseline)):
        raise ToolError(f"Say which task {name} is for, as {name}@TASK, among {list(panels)}.")
    if not (callable(baseline) or math.isfinite(baseline)):
        raise ToolError(f"The baseline {name} must be finite.")
    found = []
    for task in [only] if only else panels:
        if not callable(baseline):
            found.append(Group(task, name, 0, [Run(deterministic=baseline)], is_baseline=True))
            continue
        runs = runs_to_match([run for group in panels[task] for run in group.runs], task, name)
        counts = sorted({run.episodes for run in runs})
        for episodes in counts:
            alike = [run for run in runs if run.episodes == episodes]
            label = name if len(counts) == 1 else f"{name} episodes={episodes}"
            found.append(Group(task, label, 0, [scored(baseline, alike, make_env)], True))
    return found


def runs_to_match(runs: list[Run], task: str, name: str) -> list[Run]:
    """Those whose episodes a rule can play."""
    runs = [run for run in runs if run.episodes]
    if not runs:
        raise ToolError(f"No run on {task} was evaluated, so {name} has no episodes to play.")
    if all(run.own_episodes for run in runs):
        raise ToolError(
            f"An older release scored the runs on {task}, on episodes that {name} cannot play. "
            "Give each to onefile-rl-upgrade, and then to onefile-rl-evaluate."
        )
    runs = [run for run in runs if not run.own_episodes]
    for run in runs:
        if run.settings.get("native_envs") and run.rows > 1:  # its rows may share one generator
            raise ToolError(
                f"{name} cannot play the episodes that {run.rows} native environments played "
                f'together. Run: onefile-rl-evaluate "{run.folder}"'
            )
    return runs


def scored(rule: Callable, runs: list[Run], make_env: Callable | None) -> Run:
    """On the episodes of these runs, in the environment that the first one's script builds."""
    settings = runs[0].settings
    env_id, kwargs = task_of(settings)
    if make_env is None and env_id.startswith("make_env"):
        raise ToolError("This task came from a function. In Python, give compare that make_env=.")
    if settings["algorithm"] not in ALGORITHMS:
        raise ToolError(f"No installed script builds the task of {settings['algorithm']}'s runs.")
    script: Any = importlib.import_module(settings["algorithm"])
    native = settings.get("native_envs", False)
    max_steps = max(run.settings["eval_max_steps"] for run in runs)
    try:
        with chdir("."), ExitStack() as stack, script.fixed_randomness("cpu"):
            args = script.Args(env_id=env_id, env_kwargs=kwargs, num_envs=1, native_envs=native)
            envs = script.Environments(args, make_env, stack)
            if envs.count > 1:
                raise ToolError(f"A baseline plays one environment, and this is {envs.count}.")
            limit = step_limit(envs.first, max_steps, max(run.longest_episode for run in runs))
            plays = played(rule, envs.vector, script, limit)
            episodes, cut = map(list, zip(*islice(plays, runs[0].episodes)))
    except script.RunError as error:
        raise ToolError(str(error)) from error
    run = Run(deterministic=fmean(episode.score for episode in episodes), cut=sum(cut))
    run.measures = mean_measures(measures_of(episodes))
    if (rate := success_rate(episodes)) is not None:
        run.success = rate
    return run


def played(rule: Any, vector: Any, script: Any, limit: int) -> Iterator[tuple[Episode, bool]]:
    """Each episode of a vector of one environment, and whether it was cut."""
    for seed in count(script.EVALUATION_SEED):
        script.seed_process(seed)  # for an environment that draws global numbers
        observations, infos = vector.reset(seed=seed)
        if hasattr(rule, "reset"):
            rule.reset()
        episode = Episode()
        actions = None
        ended = False
        while not ended and episode.length < limit:
            if not is_discarded(infos):  # or the action's outcome is still to come
                (observation,) = iterate(vector.observation_space, deepcopy(observations))
                actions = batch_of(rule(observation), vector.single_action_space)
            counts = actions is not None  # a simulator has called in
            step = vector.step(actions if counts else vector.action_space.sample())
            observations, rewards, terminated, truncated, infos = step
            ended = terminated[0] or truncated[0]
            if counts and not is_discarded(infos):
                episode.add(rewards[0], infos, 0)
        if not is_discarded(infos):  # or its ending was lost
            yield episode, not ended


def batch_of(action: Any, space: Any) -> Any:
    if space.shape:  # a rule may give a number for a Box of one
        action = np.reshape(action, space.shape)
    return batched(space, [action])


def is_discarded(infos: dict) -> bool:
    return bool(np.any(infos.get("discard_step", False)))
