"""Compares runs of the scripts in a table and a figure.

onefile-rl-compare PPO=runs/ppo SAC=runs/sac --baseline "base stock=rules:order" --plot runs.pdf
"""

import importlib.util
import io
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import tyro

from ..scripts import ToolError
from .baselines import baseline_groups, parse
from .groups import Group, by_task, grouped, ranked
from .plots import draw
from .runs import UNNAMED, Run, find, is_stale, read
from .tables import table, table_over_tasks, write_csv


def compare(
    run_dirs: Sequence[str | Path],
    plot: str | Path | None = None,
    csv: str | Path | None = None,
    baselines: dict[str, float | Callable] | None = None,
    make_env: Callable | None = None,
) -> list[Group]:
    """As the command. `make_env` builds the environment for a baseline, where no id can."""
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ToolError("--plot needs the plot extra: pip install matplotlib")
    groups = grouped(gather(run_dirs))
    rules = []
    for key, baseline in (baselines or {}).items():
        rules += baseline_groups(groups, key, baseline, make_env)
    everything = ranked(groups + rules)
    print(table(everything))
    if overall := table_over_tasks(everything):
        print(overall)
    for group in groups:
        describe(group)
    for rule in rules:
        if cut := rule.runs[0].cut:
            print(f"warning: {rule.task}, {rule.label} had {cut} of its episodes cut short.")
    if plot:
        path = Path(plot) if Path(plot).suffix else Path(f"{plot}.png")
        save(path, lambda path: draw(by_task(everything), path))
    if csv:
        save(Path(csv), lambda path: write_csv(everything, path))
    return everything


def gather(run_dirs: Sequence[str | Path]) -> list[Run]:
    """Each run once. A folder may have a name before it, as NAME=FOLDER."""
    if not run_dirs:
        raise ToolError("give one or more run folders, or a folder above some.")
    runs: dict[Path, Run] = {}
    for given in map(str, run_dirs):
        name, folder = "", Path(given).expanduser()
        if "=" in given and not folder.exists():
            name, _, rest = given.partition("=")
            folder = Path(rest).expanduser()
        found = find(folder)
        if not found and not (folder.is_file() and len(run_dirs) > 1):  # runs/* may match a plot
            raise ToolError(f"{folder} holds no run. Give a --run-dir, or a folder above some.")
        for place in found:
            run = runs.setdefault(place.resolve(), read(place))
            run.name = name or run.name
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
) -> None:
    """Print a row for each experiment, over its seeds.

    Runs are seeds of one experiment if they share their task, settings, parent's experiment and
    the source of their script. A task is the id and the arguments of the evaluations. Name a
    make_env= task by env_id, or each of its runs stands alone.

    Brackets and bands are 95% bootstrap intervals of the mean over seeds. Area is the mean height
    of the training curve. A run that ended before its budget shows its latest score and timestep,
    and counts only toward the curves. Over several tasks, the experiments that are on all of them
    get an interquartile mean, with a stratified bootstrap interval (Agarwal et al. 2021).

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
    """
    compare(run_dirs, plot, csv, dict(map(parse, baseline)))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no minus sign otherwise
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        tyro.cli(command)
    except ToolError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
