"""Records the finished runs of each suite in results/, and makes its table and figure.

onefile-rl-sweep benchmarks/suites/classic.toml
python -m benchmarks.report
"""

import sys
from math import isfinite
from pathlib import Path

import numpy as np
import tyro

from onefile_rl.compare.groups import Group, by_task
from onefile_rl.compare.plots import draw_figure
from onefile_rl.compare.runs import Run, read
from onefile_rl.compare.tables import table
from onefile_rl.sweep.study import study_at

from .records import RESULTS, Row, commits_of, provenance, publish, read_rows, write_rows

SUITES = {path.stem: path for path in sorted(RESULTS.with_name("suites").glob("*.toml"))}
FIGURES = ["deterministic", "stochastic", "train_seconds"]
COLUMNS = ["task", "run", "seed", "timesteps", *FIGURES, "commit", "versions", "curve"]


def finished_in(folder: Path, commit: str) -> list[Row]:
    """From TASK/RUN/seed=N, which is where a sweep puts a run, and where a peer's may be put."""
    rows = []
    for file in sorted(folder.glob("*/*/seed=*/results.json")):
        run = read(file.parent)
        if isfinite(run.deterministic):
            settings = run.settings
            made_by = provenance(settings["algorithm"], list(run.folder.glob("script*.py")), commit)
            values = [*file.parts[-4:-2], settings["seed"], settings["total_timesteps"]]
            values += [round(run.deterministic, 2), round(run.stochastic, 2), round(run.seconds)]
            values += [*made_by.values(), " ".join(f"{x:.5g}" for x in run.curve)]
            rows.append(dict(zip(COLUMNS, map(str, values), strict=True)))
    return rows


def joined(old: list[Row], new: list[Row]) -> list[Row]:
    """A new row replaces its own seed's, and every seed's of another commit."""
    commits = {(row["task"], row["run"]): row["commit"] for row in new}
    kept = [x for x in old if commits.get((x["task"], x["run"]), x["commit"]) == x["commit"]]
    return list({(row["task"], row["run"], row["seed"]): row for row in kept + new}.values())


def experiments(suite: str, rows: list[Row]) -> list[list[Row]]:
    """The seeds of each, in the order of the suite's file. A peer is not in it, and comes last."""
    study = study_at(SUITES[suite])
    tasks = dict.fromkeys([*study.tasks, *(row["task"] for row in rows)])
    labels = dict.fromkeys([*study.variants, *(row["run"] for row in rows)])
    rows = sorted(rows, key=lambda row: int(row["seed"]))
    found = [[x for x in rows if (x["task"], x["run"]) == (a, b)] for a in tasks for b in labels]
    return [seeds for seeds in found if seeds]


def group_of(seeds: list[Row]) -> Group:
    runs = []
    for row in seeds:
        deterministic, stochastic, seconds = (float(row[name]) for name in FIGURES)
        curve = np.array(row["curve"].split(), float)
        runs.append(Run(deterministic, stochastic, seconds=seconds, curve=curve))
    return Group(seeds[0]["task"], seeds[0]["run"], int(seeds[0]["timesteps"]), runs)


def table_of(suite: str, rows: list[Row]) -> str:
    """The comparing tool's table, with one more column, of the commits that made each row."""
    found = experiments(suite, rows)
    lines = table(list(map(group_of, found))).splitlines()
    cells = ["Commit", "---", *map(commits_of, found)]
    return "".join(f"{line} {cell} |\n" for line, cell in zip(lines, cells, strict=True))


def main(
    suites: tyro.conf.Positional[tuple[str, ...]] = tuple(SUITES),
    runs: Path = Path("runs"),
    results: Path = RESULTS,
    commit: str = "HEAD",
) -> None:
    """Print each suite's table, and save its rows and its figure.

    Args:
        suites: names of files in benchmarks/suites
        runs: the folder above those of the suites' runs
        results: where to keep them. The project's own also replace the tables in its README.md
        commit: that made the runs
    """
    if set(suites) - set(SUITES):
        sys.exit(f"The suites are {', '.join(SUITES)}.")
    for suite in suites:
        file = results / f"{suite}.csv"
        if rows := joined(read_rows(file, COLUMNS), finished_in(runs / suite, commit)):
            found = experiments(suite, rows)
            write_rows(file, [row for seeds in found for row in seeds])
            draw_figure(by_task(list(map(group_of, found))), file.with_suffix(".png"))
            publish(suite, table_of(suite, rows), results)


if __name__ == "__main__":
    tyro.cli(main)
