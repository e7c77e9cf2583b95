"""What is kept of an evaluation's episodes: their returns, and the numbers in their `info`."""

from dataclasses import dataclass, field
from math import isfinite
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np


@dataclass
class Episode:
    score: float = 0.0
    length: int = 0
    sums: dict[str, float] = field(default_factory=dict)  # of each number, over the steps
    last: dict[str, float] = field(default_factory=dict)  # the latest step's numbers

    def add(self, reward: float, infos: dict, row: int) -> None:
        """One step, which is this row of a vector environment's."""
        self.score += float(reward)
        self.length += 1
        self.last = numbers_in(infos, row)
        for key, number in self.last.items():
            self.sums[key] = self.sums.get(key, 0.0) + number


def numbers_in(infos: dict, row: int) -> dict[str, float]:
    numbers = {}
    for key, values in infos.items():
        if str(key).startswith("_") or key == "discard_step":  # gymnasium's masks, and ours
            continue
        if not (isinstance(values, np.ndarray) and values.ndim == 1 and row < len(values)):
            continue
        if f"_{key}" in infos and not infos[f"_{key}"][row]:
            continue
        value = values[row]
        if isinstance(value, Real | np.bool_) and isfinite(value):
            numbers[str(key)] = float(value)
    return numbers


def measures_of(episodes: list[Episode]) -> dict[str, Any]:
    """For each number in `info`: each episode's sum of it, and its value at the last step."""
    measures = {}
    for key in sorted({key for episode in episodes for key in episode.sums}):
        measures[key] = {
            "sum": [episode.sums.get(key, 0.0) for episode in episodes],
            "last": [episode.last.get(key) for episode in episodes],
        }
    return measures


def success_rate(episodes: list[Episode]) -> float | None:
    """The share that ended with info["is_success"], or None if the task does not say."""
    if not any("is_success" in episode.last for episode in episodes):
        return None
    return fmean(bool(episode.last.get("is_success")) for episode in episodes)


def step_limit(env: Any, eval_max_steps: int, longest_in_training: int) -> int:
    """Where a script's evaluation cuts an episode."""
    limit = getattr(env.spec, "max_episode_steps", None)
    return limit or max(eval_max_steps, 2 * longest_in_training)
