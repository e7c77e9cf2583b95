"""The comparing table, as Markdown and as CSV."""

import csv
from collections.abc import Callable
from math import isfinite, nan
from pathlib import Path
from typing import Any

import numpy as np

from .estimates import difference, improvement, interval, over_tasks
from .groups import Group, by_task, known
from .runs import Run


def number(value: float) -> str:
    if 0 < abs(value) < 0.995:  # a task may pay in any units
        return f"{value:.2g}".replace("-", "−")
    if abs(value) < 9.95 and round(value, 2) != round(value, 1):  # so that close seeds differ
        return f"{value:.2f}".replace("-", "−")
    return f"{value:,.{0 if abs(value) >= 100 else 1}f}".replace("-", "−")


def mean(values: np.ndarray, show: Callable[[float], str] = number) -> str:
    return show(values.mean()) if len(values) else ""


def estimate(values: np.ndarray) -> str:
    return mean(values) + brackets(*interval(values))


def brackets(low: float, high: float, show: Callable[[float], str] = number) -> str:
    return f" ({show(low)} to {show(high)})" if isfinite(low) else ""


def final_score(run: Run) -> str:
    if run.stopped:
        timestep, score = run.stopped
        return f"{number(score)} at {timestep:,}"
    return run.note or number(run.deterministic)


def literal(text: str) -> str:
    """Text that neither Markdown nor matplotlib will take for a formula."""
    return text.replace("$", r"\$")


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = []
    for row in (header, ["---"] * len(header), *rows):
        cells = [literal(cell).replace("|", r"\|").replace("\n", " ") for cell in row]
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


def measure_names(groups: list[Group]) -> list[str]:
    names = {name for group in groups for run in group.runs for name in run.measures}
    return sorted(name for name in names if not name.startswith("is_success ("))


def table(groups: list[Group]) -> str:
    header = ["Task", "Run", "Deterministic", "Each seed", "Stochastic", "Area", "Minutes"]
    succeeds = any(len(group.values("success")) for group in groups)
    if succeeds:
        header.append("Success")
    measures, rows = measure_names(groups), []
    for group in groups:
        row = [
            group.task,
            group.label,
            estimate(group.values("deterministic")),
            " / ".join(map(final_score, group.runs)),
            mean(group.values("stochastic")),
            estimate(known([run.curve.mean() for run in group.runs])),
            mean(group.values("seconds") / 60, "{:.1f}".format),
        ]
        if succeeds:
            row.append(mean(group.values("success"), "{:.0%}".format))
        for name in measures:
            row.append(mean(known([run.measures.get(name, nan) for run in group.runs])))
        rows.append(row)
    return markdown(header + measures, rows)


def table_of_differences(groups: list[Group]) -> str:
    """Each task's best experiment against each other one. Empty, if there are no two."""
    rows = []
    for task, panel in by_task(groups).items():
        scored = [group for group in panel if len(group.values("deterministic"))]
        if not scored or scored[0].is_baseline:
            continue
        best, *others = scored
        ours = best.values("deterministic")
        for other in others:
            theirs = other.values("deterministic")
            gap, low, high = difference(ours, theirs, exact=other.is_baseline)
            chance = f"{improvement(ours, theirs):.0%} of {len(ours) * len(theirs)} pairs"
            rows.append([task, best.label, other.label, number(gap) + brackets(low, high), chance])
    header = ["Task", "Run", "Against", "Difference", "Probability of improvement"]
    return markdown(header, rows) if rows else ""


def table_over_tasks(groups: list[Group]) -> str:
    """Empty, unless some experiment is on each of several tasks."""
    estimates = sorted(over_tasks(groups).items(), key=lambda item: -item[1][0])
    show = "{:.2f}".format
    rows = [[label, show(x) + brackets(low, high, show)] for label, (x, low, high) in estimates]
    header = ["Run", "Interquartile mean over the tasks, where each one's worst is 0 and best is 1"]
    baselines = {group.label for group in groups if group.is_baseline}
    return markdown(header, rows) if dict(estimates).keys() - baselines else ""


def cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    if isinstance(value, float) and not isfinite(value):
        return ""
    return value


def write_csv(groups: list[Group], path: Path) -> None:
    """A row for each seed, with every digit."""
    figures, measures = ["deterministic", "stochastic", "success", "seconds"], measure_names(groups)
    rows: list[list] = [["task", "group", "seed", *figures, "area", *measures, "folder"]]
    for group in groups:
        for run in group.runs:
            row = [group.task, group.label, run.settings.get("seed", "")]
            row += [getattr(run, figure) for figure in figures]
            row += [float(run.curve.mean()), *(run.measures.get(name, nan) for name in measures)]
            rows.append([*row, "" if group.is_baseline else str(run.folder)])
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([cell(value) for value in row] for row in rows)
