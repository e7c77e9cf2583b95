"""Reads run folders, and the folders that --evaluate writes."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from math import nan
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ..scripts import ToolError

POINTS = 40  # on a training curve
MODES = ("deterministic", "stochastic")


@dataclass
class Run:
    """One seed's results. NaN is a figure that it lacks."""

    deterministic: float = nan
    stochastic: float = nan
    success: float = nan  # the deterministic policy's rate
    seconds: float = nan
    curve: np.ndarray = field(default_factory=lambda: np.full(POINTS, nan))
    evaluations: dict[int, float] = field(default_factory=dict)  # deterministic, by timestep
    measures: dict[str, float] = field(default_factory=dict)  # the task's own, from its `info`
    stopped: tuple[int, float] | None = None  # the timestep and score, if it has no final one
    note: str = ""  # stands in the table for a missing final score
    name: str = ""  # that the user gave its group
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


def find(folder: Path) -> list[Path]:
    """The runs in or under a folder, each once. Links are followed."""
    if not folder.exists():
        raise ToolError(f"there is no folder {folder}.")
    seen, runs = set(), []
    for place, below, _ in os.walk(folder, followlinks=True):
        whole = Path(place).resolve()
        if whole in seen:
            below.clear()
        elif is_run(Path(place)):
            runs.append(Path(place))
        seen.add(whole)
        below.sort()
    return runs


def curve(steps: np.ndarray, returns: np.ndarray, budget: int, points: int = POINTS) -> list[float]:
    """The mean return of the episodes that ended in each equal part of the budget.

    A part in which none ended takes the value before it, or else the first that there is.
    """
    parts = np.minimum((steps - 1) * points // budget, points - 1)  # PPO may overshoot its budget
    means = [float(returns[parts == parts.min()].mean())]
    for part in range(points):
        means.append(float(returns[parts == part].mean()) if part in parts else means[-1])
    return means[1:]


def charted_curve(folder: Path, budget: int, saved: int, num_envs: int) -> np.ndarray:
    """The training curve of a run last saved at `saved`, with NaN where it has no charts."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    charts = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    episodes, lengths = (charts.get(f"charts/episodic_{name}") for name in ("return", "length"))
    if not episodes:
        return np.full(POINTS, nan)
    steps, returns = np.array([x.step for x in episodes]), np.array([x.value for x in episodes])
    start = steps[0] - (lengths[0].value * num_envs if lengths else 0)
    edges = np.linspace(0, budget, POINTS + 1)
    charted = (edges[1:] > start) & (edges[:-1] < max(saved, steps[-1]))
    return np.where(charted, curve(steps, returns, budget), nan)


def mean_returns(results: dict[str, Any]) -> list[float]:
    """The deterministic and the stochastic score in a results.json, or NaN if it has none."""
    return [fmean(results["eval"][mode] or [nan]) for mode in MODES]


def mean_measures(measures: dict[str, Any]) -> dict[str, float]:
    """Over the episodes, of those that have each."""
    means = {}
    for key, kinds in measures.items():
        for kind, values in kinds.items():
            if numbers := [value for value in values if value is not None]:
                means[f"{key} ({kind})"] = fmean(numbers)
    return means


def read_settings(folder: Path) -> dict[str, Any]:
    """Its args.json, with a digest of any copies of its script as "source"."""
    settings = read_json(folder / "args.json")
    if scripts := [file.read_bytes().splitlines() for file in sorted(folder.glob("script*.py"))]:
        settings["source"] = hashlib.sha256(repr(scripts).encode()).hexdigest()[:7]
    return settings


def read(folder: Path) -> Run:
    results = read_json(folder / "results.json")
    try:
        run = Run(folder=folder, settings=read_settings(folder))
        step, budget = int(results.get("global_step", 0)), run.settings["total_timesteps"]
        run.curve = charted_curve(folder, budget, step, run.settings.get("num_envs", 1))
        scored_best = is_best(Path(run.settings.get("evaluate", folder)))
        finished = step >= budget or scored_best
        if finished:
            run.seconds = float(results.get("train_seconds", nan))
        periodic = results.get("evaluations", [])
        run.evaluations = {x["global_step"]: mean_returns(x)[0] for x in periodic}
        scores = [x for x in (*periodic, results) if x and x["eval"]["deterministic"]]
        if not scores:
            run.note = "not scored" if finished else f"unfinished at {step:,}"
        elif finished and scores[-1]["global_step"] == step:
            run.deterministic, run.stochastic = mean_returns(scores[-1])
            run.success = scores[-1].get("success_rate", {}).get("deterministic", nan)
            run.measures = mean_measures(scores[-1].get("measures", {}).get("deterministic", {}))
        else:  # an earlier score measures something else, so it stays out of the means
            run.stopped = scores[-1]["global_step"], mean_returns(scores[-1])[0]
        return run
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise ToolError(f"the run in {folder} is damaged: {error!r}") from error
