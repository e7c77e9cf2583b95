"""The comparing figure. matplotlib is an extra, so it is imported only where it is used."""

import textwrap
from math import ceil, nan
from pathlib import Path
from typing import Any

import numpy as np

from .estimates import band
from .groups import Group, known
from .tables import literal

# Distinct to colour-blind readers too.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#000000", "#56b4e9", "#e69f00")


def palette(panels: dict[str, list[Group]]) -> dict[str, Any]:
    """A label has one colour in every panel."""
    from matplotlib import colormaps

    labels = list(dict.fromkeys(group.label for panel in panels.values() for group in panel))
    colours: Any = COLOURS
    if len(labels) > len(COLOURS):
        colours = 0.85 * colormaps["turbo"](np.linspace(0.03, 0.97, len(labels)))[:, :3]
    return dict(zip(labels, colours, strict=False))


def row_name(group: Group) -> str:
    name = group.label
    if not group.is_baseline:
        name += f" ({len(group.runs)} seed{'s' if len(group.runs) > 1 else ''})"
    return textwrap.fill(literal(name), 44, break_on_hyphens=False)


def training_curves(group: Group) -> tuple[Any, list]:
    points = len(group.runs[0].curve)
    steps = (np.arange(points) + 0.5) * group.timesteps / points
    return steps, [run.curve for run in group.runs]


def evaluation_curves(group: Group) -> tuple[Any, list]:
    steps = sorted({step for run in group.runs for step in run.evaluations})
    return steps, [[run.evaluations.get(step, nan) for step in steps] for run in group.runs]


def draw_curves(axes: Any, panel: list[Group], colours: dict, kind: str) -> None:
    from matplotlib import ticker

    curves_of = training_curves if kind == "training" else evaluation_curves
    budget = 0
    for group in panel:
        colour = colours[group.label]
        steps, curves = curves_of(group)
        if group.is_baseline:
            level = group.values("deterministic").mean()
            axes.axhline(level, color=colour, linestyle="--", label=literal(group.label))
        elif len(known(curves)):
            budget = max(budget, group.timesteps)
            line, low, high = band(curves)
            marker = "." if len(known(line)) == 1 else None  # one point makes no line
            axes.plot(steps, line, color=colour, marker=marker, label=literal(group.label))
            axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
    axes.set(xlabel="timesteps", ylabel=f"{kind} return", xlim=(0, 1.02 * budget or 1))
    _, labels = axes.get_legend_handles_labels()
    if 0 < len(labels) <= 5 and max(map(len, labels)) <= 24:  # or it would hide the curves
        axes.legend(frameon=False, fontsize=8)
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def draw_finals(axes: Any, panel: list[Group], colours: dict) -> None:
    """A dot for each seed, and a bar at their mean. The rows' names have the curves' colours."""
    from matplotlib import ticker

    for row, group in enumerate(panel):
        final = group.values("deterministic")
        if len(final):
            gap = min(0.12, 0.7 / len(final))  # so that equal scores show
            heights = row + gap * (np.arange(len(final)) - (len(final) - 1) / 2)
            axes.scatter(final, heights, s=14, color=colours[group.label])
            axes.vlines(final.mean(), row - 0.4, row + 0.4, color="black", linewidth=1)
        else:
            place = axes.get_yaxis_transform()
            axes.text(0.01, row, "no final score", transform=place, va="center", fontsize=8)
    axes.set_yticks(range(len(panel)), [row_name(group) for group in panel])
    for name, group in zip(axes.get_yticklabels(), panel, strict=True):
        name.set(color=colours[group.label], fontsize=9)
    axes.set(xlabel="final return: each seed, and the mean", ylim=(len(panel) - 0.5, -0.5))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4))


def draw(panels: dict[str, list[Group]], path: Path) -> None:
    """For each task: the training curves, any evaluation curves, and the final scores."""
    from matplotlib.figure import Figure

    groups = [group for panel in panels.values() for group in panel]
    runs = [run for group in groups for run in group.runs]
    kinds = []
    if any(len(known(run.curve)) for run in runs):
        kinds.append("training")
    if any(run.evaluations for run in runs):
        kinds.append("evaluation")
    columns = min(3, len(panels))
    rows = ceil(len(panels) / columns)
    lines = max(row_name(group).count("\n") + 1 for group in groups)
    finals = max(0.8, max(map(len, panels.values())) * (0.1 + 0.16 * lines))  # inches
    heights = ([2.4] * len(kinds) + [finals]) * rows
    width = 4.0 + 0.07 * max(len(row_name(group).partition("\n")[0]) for group in groups)
    figure = Figure((width * columns, sum(heights) + 0.6 * len(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    colours = palette(panels)
    for index, (title, panel) in enumerate(panels.items()):
        row, column = divmod(index, columns)
        top = row * (len(kinds) + 1)
        stack = [figure.add_subplot(grid[top + i, column]) for i in range(len(kinds) + 1)]
        stack[0].set_title(textwrap.fill(literal(title), 44))
        for axes, kind in zip(stack, kinds, strict=False):
            # A baseline is scored on the evaluation's task, which may not be training's.
            shown = [group for group in panel if kind == kinds[-1] or not group.is_baseline]
            draw_curves(axes, shown, colours, kind)
        draw_finals(stack[-1], panel, colours)
        for axes in stack:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)
