"""Compares runs of the scripts in a table and a figure.

onefile-rl-compare PPO=runs/ppo SAC=runs/sac --baseline "base stock=rules:order" --plot runs.pdf
"""

import importlib.util
import io
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import tyro

from ..scripts import ToolError
from .baselines import baseline_groups, parse
from .groups import Group, by_task, grouped, ranked
from .plots import draw_figure
from .runs import UNNAMED, Run, find, is_stale, read
from .tables import measure_names, table, table_of_differences, table_over_tasks, write_csv


class Place(NamedTuple):
    folder: Path
    name: str = ""  # of its runs' experiment
    task: str = ""  # and of their task, in place of its id


Named = str | Path | Place  # a folder, or NAME=FOLDER


def compare(
    run_dirs: Sequence[Named],
    plot: str | Path | None = None,
    csv: str | Path | None = None,
    baselines: dict[str, float | Callable] | None = None,
    make_env: Callable | None = None,
    draw: Sequence[str] = (),
) -> list[Group]:
    """As the command. `make_env` builds the environment for a baseline, where no id can."""
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ToolError("--plot needs the plot extra: pip install matplotlib")
    if draw and not plot:
        raise ToolError("--draw chooses the panels of a figure, so give --plot FILE too.")
    groups = grouped(gather(run_dirs, draw))
    rules = []
    for key, baseline in (baselines or {}).items():
        rules += baseline_groups(groups, key, baseline, make_env)
    everything = ranked(groups + rules)
    print(table(everything))
    for further in (table_of_differences(everything), table_over_tasks(everything)):
        if further:
            print(further)
    for group in groups:
        describe(group)
    if measure_names(rules) and not measure_names(groups):
        print("note: for the runs' own measures, give each to onefile-rl-evaluate.")
    for rule in rules:
        if cut := rule.runs[0].cut:
            print(f"warning: {rule.task}, {rule.label} had {cut} of its episodes cut short.")
    if csv:
        save(Path(csv), lambda path: write_csv(everything, path))
    if plot:
        path = Path(plot) if Path(plot).suffix else Path(f"{plot}.png")
        save(path, lambda path: draw_figure(by_task(everything), path, draw))
    return everything


def named(given: Named) -> Place:
    if isinstance(given, Place):
        return given
    if "=" in str(given) and not Path(given).expanduser().exists():
        name, _, rest = str(given).partition("=")
        return Place(Path(rest).expanduser(), name)
    return Place(Path(given).expanduser())


def gather(run_dirs: Sequence[Named], charts: Sequence[str] = ()) -> list[Run]:
    """Each run once."""
    if not run_dirs:
        raise ToolError("give one or more run folders, or a folder above some.")
    runs: dict[Path, Run] = {}
    for folder, name, task in map(named, run_dirs):
        found = find(folder)
        if not found and not (folder.is_file() and len(run_dirs) > 1):  # runs/* may match a plot
            raise ToolError(f"{folder} holds no run. Give a --run-dir, or a folder above some.")
        for place in found:
            run = runs.setdefault(place.resolve(), read(place, charts))
            run.name = name or run.name
            run.task_name = task
    if not runs:
        raise ToolError("these are files. Give a --run-dir, or a folder above some.")
    return without_stale(list(runs.values()))


def without_stale(runs: list[Run]) -> list[Run]:
    fresh = []
    for run in runs:
        if is_stale(run.folder):
            print(f"note: {run.folder} is left out, as the run that it scored has trained on.")
        else:
            fresh.append(run)
    if not fresh:
        raise ToolError("these results are out of date. Run onefile-rl-evaluate again.")
    return fresh


def describe(group: Group) -> None:
    name, first = f"{group.task}, {group.label}", group.runs[0]
    print(f"{name}: {shlex.join(str(run.folder) for run in group.runs)}")
    if len({run.settings.get("seed") for run in group.runs}) < len(group.runs):
        print(f"warning: {name} repeats a seed, so its intervals are too narrow.")
    if cut := sum(run.cut for run in group.runs):
        print(f"warning: {name} had {cut} of its episodes cut short, at --eval-max-steps.")
    if older := sum(run.own_episodes for run in group.runs):
        print(f"note: an older release scored {older} of these, each on its own seed's episodes.")
    if group.task == UNNAMED and not first.name:
        print("note: its task has no name, so it stands alone. To pool seeds, give NAME=FOLDER.")


def save(path: Path, write: Callable[[Path], None]) -> None:
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path)
    except (OSError, ValueError) as error:
        raise ToolError(f"cannot write {path}: {error}") from error
    print(f"\nWrote {path}")


def command(
    run_dirs: Annotated[list[str], tyro.conf.arg(metavar="[NAME=]FOLDER...")],
    /,
    plot: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None,
    csv: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None,
    baseline: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="NAME=RULE")
    ] = (),
    draw: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PANEL...")] = (),
) -> None:
    """Print a row for each experiment, over its seeds.

    Runs are seeds of one experiment if they share their task, their settings throughout, their
    parent's settings, the code of their script, and any limit at which episodes were cut. A task is
    the id and the arguments of the evaluations. Name a make_env= task by env_id, or each of its
    runs stands alone.

    Brackets are Student's 95% intervals of the mean over seeds, which on a few seeds are wide. Area
    is the mean height of the training curve. A run that ended before its budget shows its latest
    score and timestep, and counts only toward the curves.

    A task's best experiment is set against each other one: the difference, with Welch's 95%
    interval, and the probability of improvement, which is the share of pairs of seeds that it wins
    (Agarwal et al. 2021). Being picked as the best flatters it. Over several tasks, each experiment
    has an interquartile mean and, from 10 seeds a task, its stratified bootstrap interval.

    After `onefile-rl-evaluate RUN`, and until the run trains on, its row has that evaluation's
    scores. Each number in `info` then has a column for its sum over an episode, and one for its
    last value.

    Args:
        run_dirs: run folders, results of onefile-rl-evaluate, or folders above some, each with an
            optional name for its group
        plot: also draw the curves and the final scores, in this .png, .svg or .pdf file; needs the
            plot extra
        csv: also write a row for each seed
        baseline: a row and a line, as NAME=NUMBER or NAME=module:function. The function maps an
            observation to an action, and plays the runs' own evaluation episodes. NAME@TASK keeps
            it to one task. May be repeated.
        draw: the figure's panels, among training, evaluation and final, which are the default; any
            chart, such as losses/entropy or info/cost, which is at each episode's last step; and
            success or a measure's column, such as "cost (sum)"
    """
    compare(run_dirs, plot, csv, dict(map(parse, baseline)), draw=draw)


def print_any_text() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no minus sign otherwise
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")


def main() -> None:
    print_any_text()
    try:
        tyro.cli(command)
    except ToolError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
