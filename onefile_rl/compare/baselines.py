"""Scores a rule of the user's own on the episodes that the runs were scored on."""

import importlib
import math
import os
import sys
from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

from ..scripts import ALGORITHMS, ToolError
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
        if callable(baseline):
            settings = [run.settings for group in panels[task] for run in group.runs]
            by_seed = {each["seed"]: each for each in settings if each["eval_episodes"]}
            runs = [scored(baseline, by_seed[seed], make_env) for seed in sorted(by_seed)]
        else:
            runs = [Run(deterministic=baseline)]
        if not runs:
            raise ToolError(f"No run on {task} was evaluated, so {name} has no episodes to play.")
        found.append(Group(task, name, 0, runs, is_baseline=True))
    return found


def scored(rule: Callable, settings: dict[str, Any], make_env: Callable | None) -> Run:
    """On the episodes of the run that has these settings."""
    algorithm = settings["algorithm"]
    script: Any = importlib.import_module(algorithm if algorithm in ALGORITHMS else "ppo_recurrent")
    env_id, kwargs = task_of(settings)
    if make_env is None and env_id.startswith("make_env"):
        raise ToolError("This task came from a function. In Python, give compare that make_env=.")
    try:
        env = (
            make_env()
            if make_env
            else script.make_env(script.Args(env_id=env_id, env_kwargs=kwargs))
        )
    except script.RunError as error:
        raise ToolError(str(error)) from error
    limit = (env.spec and env.spec.max_episode_steps) or settings["eval_max_steps"]
    seeds = script.derive_seeds(settings["eval_episodes"], settings["seed"], script.EVALUATION_ENVS)
    with env:
        episodes = [played(rule, env, seed, limit, script) for seed in seeds]
    run = Run(deterministic=fmean(x.score for x in episodes), settings={"seed": settings["seed"]})
    run.measures = mean_measures(script.measures_of(episodes))
    if any("is_success" in episode.info for episode in episodes):
        run.success = fmean(bool(episode.info.get("is_success")) for episode in episodes)
    return run


def played(rule: Any, env: Any, seed: int, limit: int, script: Any) -> Any:
    observation, _ = env.reset(seed=seed)
    if hasattr(rule, "reset"):
        rule.reset()
    score, length, ended = 0.0, 0, False
    sums: Any = Counter()
    while not ended and length < limit:
        observation, reward, terminated, truncated, info = env.step(rule(observation))
        info = dict(info or {})  # a copy, as the environment may reuse its own
        sums.update(script.numbers_in(info))
        score += float(reward)
        length += 1
        ended = terminated or truncated
    return script.Episode(score, length, info, sums)
