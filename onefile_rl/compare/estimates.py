"""Means over seeds and over tasks, with their bootstrap intervals."""

from math import nan

import numpy as np

from .groups import Group, by_task, known

RESAMPLES = 10_000


def interval(values: np.ndarray) -> np.ndarray:
    """The 95% percentile-bootstrap interval of the mean over seeds, which are the first axis."""
    resamples = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    return np.percentile(values[resamples].mean(1), [2.5, 97.5], axis=0)


def band(curves: list) -> np.ndarray:
    """The mean curve and its interval, over the runs that reached each point. -> [3, points]"""
    points = [known(point) for point in np.transpose(curves)]
    return np.transpose([[x.mean(), *interval(x)] if len(x) else [nan] * 3 for x in points])


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis, less the lowest quarter and the highest."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def stratified(tasks: list[np.ndarray]) -> tuple[float, float, float]:
    """The interquartile mean of all the scores, and its 95% interval (Agarwal et al. 2021).

    Each resample draws seeds within each task, so that every task keeps its weight.
    """
    random = np.random.default_rng(0)
    resamples = np.hstack([random.choice(scores, (RESAMPLES, len(scores))) for scores in tasks])
    low, high = np.percentile(interquartile_mean(resamples), [2.5, 97.5])
    return float(interquartile_mean(np.hstack(tasks))), low, high


def over_tasks(groups: list[Group]) -> dict[str, tuple[float, float, float]]:
    """For each label that has scores on every task, if there are several.

    Tasks pay in their own units, so on each the worst score compared is 0, and the best is 1.
    """
    panels = by_task(groups)
    scores: dict[str, list[np.ndarray]] = {}
    for panel in panels.values():
        finals = {group.label: group.values("deterministic") for group in panel}
        everyone = np.hstack(list(finals.values()))
        for label, final in finals.items():
            if len(final):
                scaled = (final - everyone.min()) / (np.ptp(everyone) or 1)
                scores.setdefault(label, []).append(scaled)
    return {label: stratified(x) for label, x in scores.items() if len(x) == len(panels) > 1}
