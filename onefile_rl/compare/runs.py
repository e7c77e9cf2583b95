"""Reads run folders, and the folders that onefile-rl-evaluate writes."""

import ast
import hashlib
import importlib
import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from math import nan
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ..evaluate import OWN_TASK
from ..scripts import ALGORITHMS, ToolError
from ..wrappers import HELD_OUT

POINTS = 40  # on a training curve
MODES = ("deterministic", "stochastic")
UNNAMED = "make_env"  # the id of a task that a function built, if the run gave it no name


@dataclass
class Run:
    """One seed's results. NaN is a figure that it lacks."""

    deterministic: float = nan
    stochastic: float = nan
    success: float = nan  # the deterministic policy's rate
    seconds: float = nan
    curve: np.ndarray = field(default_factory=lambda: np.full(POINTS, nan))
    charts: dict[str, np.ndarray] = field(default_factory=dict)  # by tag; NaN unless asked for
    evaluations: dict[int, float] = field(default_factory=dict)  # deterministic, by timestep
    measures: dict[str, float] = field(default_factory=dict)  # the task's own, from its `info`
    stopped: tuple[int, float] | None = None  # the timestep and score, if it has no final one
    episodes: int = 0  # that its latest score is the mean of
    cut: int = 0  # of those, the ones that evaluation cut short
    own_episodes: bool = False  # an older release scored it, on episodes that go by its seed
    rows: int = 1  # the environments that played those episodes together
    longest_episode: int = 0  # in training
    note: str = ""  # stands in the table for a missing final score
    name: str = ""  # that the user gave its group
    task_name: str = ""  # that a study gave its task
    folder: Path = Path()
    settings: dict[str, Any] = field(default_factory=dict)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ToolError(f"cannot read {path}: {error}") from error


def is_best(folder: Path) -> bool:
    whole = folder.resolve()
    return whole.name == "best" and (whole.parent / "args.json").exists()


def is_run(folder: Path) -> bool:
    settings = read_json(folder / "args.json")
    ours = isinstance(settings, dict) and {"algorithm", "env_id"} <= settings.keys()
    return ours and not is_best(folder)


def scored_folder(folder: Path) -> Path | None:
    """The folder of the policy that an evaluation's results are of. A run has none."""
    settings = read_json(folder / "args.json")
    if "scored" in settings:
        return (folder / settings["scored"]).resolve()
    return Path(settings["evaluate"]) if settings.get("evaluate") else None  # an older release's


def is_stale(folder: Path) -> bool:
    """Whether this is an evaluation of a policy that training has since replaced."""
    scored = scored_folder(folder)
    if scored is None or not (scored / "results.json").exists():
        return False
    then, now = (read_json(x / "results.json").get("global_step") for x in (folder, scored))
    return then != now


def is_part_of_run(folder: Path) -> bool:
    """Whether this is a run's evaluation on its own task, which its row shows."""
    whole = folder.resolve()
    if not (whole.name == OWN_TASK and is_run(whole.parent) and is_run(whole)):
        return False
    ours, theirs = (read_json(x / "args.json") for x in (whole, whole.parent))
    task = ("env_id", "env_kwargs", "eval_env_id", "eval_env_kwargs")
    same_task = all((ours.get(key) or None) == (theirs.get(key) or None) for key in task)
    return same_task and scored_folder(whole) == whole.parent


def find(folder: Path) -> list[Path]:
    """The runs in or under a folder, each once. Links are followed."""
    if not folder.exists():
        raise ToolError(f"there is no folder {folder}.")
    if is_part_of_run(folder):
        return [Path(os.path.normpath(folder / ".."))]
    seen, runs = set(), []
    for place, below, _ in os.walk(folder, followlinks=True):
        whole = Path(place).resolve()
        if whole in seen:
            below.clear()
        elif is_run(Path(place)) and not is_part_of_run(Path(place)):
            runs.append(Path(place))
        seen.add(whole)
        below.sort()
    return runs


def curve(steps: np.ndarray, returns: np.ndarray, budget: int, points: int = POINTS) -> list[float]:
    """The mean return of the episodes that ended in each equal part of the budget.

    A part in which none ended takes the value before it, or else the first that there is. Episodes
    that ended on one step count once, since they are charted as their mean.
    """
    parts = np.minimum((steps - 1) * points // budget, points - 1)  # PPO may overshoot its budget
    means = [float(returns[parts == parts.min()].mean())]
    for part in range(points):
        means.append(float(returns[parts == part].mean()) if part in parts else means[-1])
    return means[1:]


def charts_in(folder: Path) -> dict[str, list]:
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def charted_curve(points: list | None, budget: int, lead: float, saved: int) -> np.ndarray:
    """A chart of a run last saved at `saved`, with NaN where it was not being charted."""
    if not points:
        return np.full(POINTS, nan)
    steps, values = np.array([x.step for x in points]), np.array([x.value for x in points])
    edges = np.linspace(0, budget, POINTS + 1)
    charted = (edges[1:] > steps[0] - lead) & (edges[:-1] < max(saved, steps[-1]))
    return np.where(charted, curve(steps, values, budget), nan)


def add_curves(run: Run, saved: int, wanted: Collection[str]) -> None:
    charts = charts_in(run.folder)
    budget = run.settings["total_timesteps"]
    lengths = charts.get("charts/episodic_length")
    lead = lengths[0].value * run.settings.get("num_envs", 1) if lengths else 0  # the first episode
    run.curve = charted_curve(charts.get("charts/episodic_return"), budget, lead, saved)
    for tag in charts:
        run.charts[tag] = charted_curve(charts[tag] if tag in wanted else None, budget, lead, saved)


def mean_returns(results: dict[str, Any]) -> list[float]:
    """The deterministic and the stochastic score in a results.json, or NaN if it has none."""
    return [fmean(results["eval"].get(mode) or [nan]) for mode in MODES]


def mean_measures(measures: dict[str, Any]) -> dict[str, float]:
    """Over the episodes, of those that have each."""
    means = {}
    for key, kinds in measures.items():
        for kind, values in kinds.items():
            if numbers := [value for value in values if value is not None]:
                means[f"{key} ({kind})"] = fmean(numbers)
    return means


def is_unnamed(settings: dict[str, Any]) -> bool:
    """A function's task that is given no name has the script's default id for one."""
    algorithm, env_id = settings["algorithm"], settings["env_id"]
    if not (env_id.startswith("make_env:") and algorithm in ALGORITHMS):
        return False
    return env_id == f"make_env:{importlib.import_module(algorithm).Args.env_id}"


@cache
def digest(source: bytes) -> str:
    """Of a script's code, less its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()[:7]


def read_settings(folder: Path) -> dict[str, Any]:
    """Its args.json, with its earlier settings as "history", and its code's digest as "source"."""
    settings = read_json(folder / "args.json")
    if "env_id" not in settings:
        return settings
    if digests := {digest(file.read_bytes()) for file in folder.glob("script*.py")}:
        settings["source"] = "+".join(sorted(digests))
    settings["history"] = read_json(folder / "results.json").get("history", [])
    if scored := scored_folder(folder):
        settings["evaluate"] = str(scored)
    if settings["env_id"] == HELD_OUT:  # its arguments name training's task, and evaluation's
        settings |= {"env_kwargs": {}} | settings["env_kwargs"]
    if is_unnamed(settings):
        settings["env_id"] = UNNAMED
    return settings


def evaluation_curve(results: dict[str, Any], settings: dict[str, Any]) -> dict[int, float]:
    """Each score by the timestep at which it fell due, which seeds share.

    It is taken a little later, at the end of a step of all the environments, or of PPO's rollout.
    """
    evaluations = results.get("evaluations", [])
    period = settings.get("eval_frequency")
    if not period and len(evaluations) < 2:  # the final score alone is no curve
        return {}
    scores = {}
    for evaluation in evaluations:
        step = evaluation["global_step"]
        if period and step % period < max(settings.get("num_envs", 1), period // 20):
            step -= step % period
        scores[min(step, settings["total_timesteps"])] = mean_returns(evaluation)[0]
    return scores


def add_score(run: Run, scores: dict[str, Any], is_final: bool) -> None:
    run.episodes = len(scores["eval"]["deterministic"])
    run.cut = sum(scores.get("cut", {}).get("deterministic", []))
    run.own_episodes = not scores.get("cut")
    if is_final:
        run.deterministic, run.stochastic = mean_returns(scores)
        run.success = scores.get("success_rate", {}).get("deterministic", nan)
        run.measures = mean_measures(scores.get("measures", {}).get("deterministic", {}))
    else:  # an earlier score measures something else, so it stays out of the means
        run.stopped = scores["global_step"], mean_returns(scores)[0]


def read(folder: Path, charts: Collection[str] = ()) -> Run:
    results = read_json(folder / "results.json")
    try:
        settings = read_settings(folder)
        run = Run(folder=folder, settings=settings)
        step, budget = int(results.get("global_step", 0)), settings["total_timesteps"]
        add_curves(run, step, charts)
        run.evaluations = evaluation_curve(results, settings)
        policy = Path(settings.get("evaluate") or folder)
        run.longest_episode = read_json(policy / "results.json").get("longest_episode", 0)
        if not settings.get("eval_frequency"):
            run.rows = settings.get("num_envs", 1)  # training's own environments scored it
        finished = step >= budget or is_best(policy)
        if finished:
            run.seconds = float(results.get("train_seconds", nan))
        scores = [*results.get("evaluations", []), results]
        evaluated = folder / OWN_TASK
        if is_part_of_run(evaluated) and not is_stale(evaluated):
            # Its returns too, so that all of a row's figures are of the same episodes.
            scores.append(read_json(evaluated / "results.json"))
            settings["eval_max_steps"] = read_json(evaluated / "args.json")["eval_max_steps"]
            run.rows = 1
        if scores := [x for x in scores if x.get("eval", {}).get("deterministic")]:
            add_score(run, scores[-1], finished and scores[-1]["global_step"] == step)
        else:
            run.note = "not scored" if finished else f"unfinished at {step:,}"
        return run
    except (AttributeError, KeyError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise ToolError(f"the run in {folder} is damaged: {error!r}") from error
