"""Means over seeds and over tasks, and differences, with their 95% intervals. NaN is none."""

from math import nan

import numpy as np
from scipy import stats

from .groups import Group, by_task, known

ENOUGH_TO_RESAMPLE = 10  # seeds; on fewer, a bootstrap interval covers far less than it says


def interval(values: np.ndarray) -> tuple[float, float]:
    """Student's, of the mean. A bootstrap's would be the range of three seeds, and cover 75%."""
    if len(set(values)) < 2:  # equal scores say nothing of their spread
        return nan, nan
    error = values.std(ddof=1) / len(values) ** 0.5
    return stats.t.interval(0.95, len(values) - 1, values.mean(), error)


def difference(ours: np.ndarray, theirs: np.ndarray, exact: bool) -> tuple[float, float, float]:
    """Of the means, with Welch's interval. An `exact` score has no seed, and so adds no doubt."""
    mean = ours.mean() - theirs.mean()
    if exact or (len(theirs) > 1 and np.ptp(theirs) == 0):
        return mean, *interval(ours - theirs.mean())
    if len(ours) > 1 and np.ptp(ours) == 0:
        return mean, *interval(ours.mean() - theirs)
    if min(len(ours), len(theirs)) < 2:
        return mean, nan, nan
    low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval(0.95)
    return mean, low, high


def improvement(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The chance that a seed of ours beats one of theirs, with a tie as half."""
    return stats.mannwhitneyu(ours, theirs).statistic / (len(ours) * len(theirs))


def band(curves: list) -> np.ndarray:
    """The mean curve and its interval, over the runs that reached each point. -> [3, points]"""
    points = [known(point) for point in np.transpose(curves)]
    return np.transpose([[x.mean(), *interval(x)] if len(x) else [nan] * 3 for x in points])


def interquartile_mean(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis=axis)


def stratified(tasks: list[np.ndarray]) -> tuple[float, float, float]:
    """The interquartile mean of all the scores, and its interval (Agarwal et al. 2021).

    Each resample draws seeds within each task, so that every task keeps its weight.
    """
    mean = float(interquartile_mean(*tasks))
    if min(map(len, tasks)) < ENOUGH_TO_RESAMPLE:
        return mean, nan, nan
    resampled = stats.bootstrap(tasks, interquartile_mean, method="percentile", rng=0)
    low, high = resampled.confidence_interval
    return mean, low, high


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
