"""The comparing figure. matplotlib is an extra, so it is imported only where it is used."""

import textwrap
from collections.abc import Sequence
from math import ceil, nan
from pathlib import Path
from typing import Any

import numpy as np

from ..scripts import ToolError
from .estimates import band, interval
from .groups import Group, known
from .tables import literal, measure_names

# Distinct to colour-blind readers too.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#000000", "#56b4e9", "#e69f00", "#888888")
FEW_SEEDS = 5  # up to this, each has a line of its own, in place of a band
AXES = dict(training="training return", evaluation="evaluation return", final="final return")


def is_measure(kind: str) -> bool:
    """Whether it is a figure that onefile-rl-evaluate adds."""
    return kind == "success" or kind.endswith((" (sum)", " (last)"))


def is_curve(kind: str) -> bool:
    return kind != "final" and not is_measure(kind)


def kinds_in(groups: list[Group]) -> list[str]:
    """All that can be drawn of these runs."""
    runs = [run for group in groups for run in group.runs]
    kinds = []
    if any(len(known(run.curve)) for run in runs):
        kinds.append("training")
    if any(run.evaluations for run in runs):
        kinds.append("evaluation")
    kinds.append("final")
    if any(len(group.values("success")) for group in groups):
        kinds.append("success")
    return kinds + measure_names(groups) + sorted({tag for run in runs for tag in run.charts})


def letter(index: int) -> str:
    """An experiment's, in the legend and on an axis. A number would pass for a seed."""
    return chr(ord("A") + index % 26) * (1 + index // 26)


def palette(labels: list[str]) -> dict[str, Any]:
    """A label has one colour in every panel."""
    from matplotlib import colormaps

    colours: Any = COLOURS
    if len(labels) > len(COLOURS):
        colours = 0.85 * colormaps["turbo"](np.linspace(0.03, 0.97, len(labels)))[:, :3]
    return dict(zip(labels, colours, strict=False))


def curves_of(group: Group, kind: str) -> tuple[Any, list]:
    """The timesteps, and each seed's values at them."""
    if kind == "evaluation":
        steps = sorted({step for run in group.runs for step in run.evaluations})
        return steps, [[run.evaluations.get(step, nan) for step in steps] for run in group.runs]
    points = len(group.runs[0].curve)
    middles = (np.arange(points) + 0.5) * group.timesteps / points
    if kind == "training":
        return middles, [run.curve for run in group.runs]
    return middles, [run.charts.get(kind, np.full(points, nan)) for run in group.runs]


def finals_of(group: Group, kind: str) -> np.ndarray:
    if kind in ("final", "success"):
        return group.values("deterministic" if kind == "final" else kind)
    return known([run.measures.get(kind, nan) for run in group.runs])


def draw_curves(axes: Any, panel: list[Group], colours: dict, kind: str) -> None:
    from matplotlib import ticker

    for group in panel:
        colour = colours[group.label]
        steps, curves = curves_of(group, kind)
        if not len(known(curves)):
            continue
        line, low, high = band(curves)
        if len(curves) > FEW_SEEDS:
            axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
        else:
            axes.plot(steps, np.transpose(curves), color=colour, alpha=0.3, linewidth=0.7)
        marker = "." if len(known(line)) == 1 else None  # one point makes no line
        axes.plot(steps, line, color=colour, marker=marker, linewidth=1.8)
    axes.set(xlabel="timesteps", xlim=(0, 1.02 * max(group.timesteps for group in panel) or 1))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def draw_finals(axes: Any, panel: list[Group], colours: dict, kind: str) -> None:
    """A dot for each seed, beside their mean and its interval. The letters are the legend's."""
    trained = [group for group in panel if not group.is_baseline]
    trained.sort(key=lambda group: list(colours).index(group.label))
    for place, group in enumerate(trained):
        finals = finals_of(group, kind)
        if len(finals):
            colour = colours[group.label]
            spread = np.linspace(-0.3, -0.05, len(finals))  # so that equal scores show
            axes.scatter(place + spread, finals, s=12, color=colour, alpha=0.6, linewidth=0)
            axes.vlines(place + 0.12, *interval(finals), color=colour, linewidth=1)
            axes.hlines(finals.mean(), place + 0.02, place + 0.22, color=colour, linewidth=2)
    letters = [letter(list(colours).index(group.label)) for group in trained]
    axes.set_xticks(range(len(trained)), letters)
    axes.set(xlabel="seeds, mean and 95% interval", xlim=(-0.6, len(trained) - 0.4))


def draw_panel(axes: Any, panel: list[Group], colours: dict, kind: str, measured: str) -> None:
    """`measured` is the figure of the baselines that this panel shows, if any."""
    (draw_curves if is_curve(kind) else draw_finals)(axes, panel, colours, kind)
    for group in panel:
        if group.is_baseline and measured:
            for level in finals_of(group, measured):
                axes.axhline(level, color=colours[group.label], linestyle="--", linewidth=1.2)
    axes.set_ylabel(textwrap.fill(literal(AXES.get(kind, kind)), 30))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="both" if is_curve(kind) else "y", alpha=0.25)


def legend_entries(groups: list[Group], colours: dict, width: float) -> tuple[list, int, float]:
    """The entries, how many columns of them fit, and their height in inches."""
    from matplotlib.lines import Line2D

    characters = int(14 * width)  # that fit across the figure
    entries = []
    for index, (label, colour) in enumerate(colours.items()):
        own = [group for group in groups if group.label == label]
        seeds = " or ".join(map(str, sorted({len(group.runs) for group in own})))
        text = f"{letter(index)}: {label} ({seeds} seed{'s' if seeds != '1' else ''})"
        text = textwrap.fill(label if own[0].is_baseline else text, characters - 8)
        style: Any = "--" if own[0].is_baseline else "-"
        entries.append(Line2D([], [], color=colour, linestyle=style, label=literal(text)))
    labels = [str(entry.get_label()) for entry in entries]
    columns = max(1, characters // (8 + max(map(len, labels))))
    lines = sum(label.count("\n") + 1 for label in labels)
    return entries, columns, 0.15 + 0.21 * ceil(lines / columns)


def draw_figure(panels: dict[str, list[Group]], path: Path, kinds: Sequence[str] = ()) -> None:
    """One task's panels are side by side. Of several tasks, each has a column."""
    from matplotlib.figure import Figure

    groups = [group for panel in panels.values() for group in panel]
    possible = kinds_in(groups)
    if unknown := [kind for kind in kinds if kind not in possible]:
        raise ToolError(f"These runs have no {unknown[0]!r} to draw. They have {possible}.")
    kinds = kinds or [kind for kind in possible if kind in AXES]
    in_order = sorted(groups, key=lambda group: group.is_baseline)
    colours = palette(list(dict.fromkeys(group.label for group in in_order)))
    if len(panels) == 1:
        columns = min(3, len(kinds))
        rows = ceil(len(kinds) / columns)
        widths = [4.6 if any(map(is_curve, kinds[i::columns])) else 3.0 for i in range(columns)]
    else:
        columns = min(3, len(panels))
        rows = len(kinds) * ceil(len(panels) / columns)
        widths = [4.2] * columns
    entries, entry_columns, legend_height = legend_entries(groups, colours, sum(widths))
    height = (3.2 if rows == 1 else 2.5) * rows + legend_height
    figure = Figure((sum(widths), height), layout="constrained")
    grid = figure.add_gridspec(rows, columns, width_ratios=widths)
    # A baseline is scored on the evaluation's task, which may not be training's.
    scored = "evaluation" if "evaluation" in kinds else "training"
    for task, (title, panel) in enumerate(panels.items()):
        for index, kind in enumerate(kinds):
            place = divmod(index, columns)
            if len(panels) > 1:
                place = task // columns * len(kinds) + index, task % columns
            axes = figure.add_subplot(grid[place])
            measured = "final" if kind == scored else "" if is_curve(kind) else kind
            draw_panel(axes, panel, colours, kind, measured)
            if index == 0:
                axes.set_title(textwrap.fill(literal(title), 40))
    figure.legend(
        handles=entries, loc="outside lower center", ncols=entry_columns, frameon=False, fontsize=9
    )
    figure.savefig(path, dpi=110)
