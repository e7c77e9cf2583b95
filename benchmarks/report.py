"""Makes the learning tables and plots from the CSV files that learn.py records.

python benchmarks/report.py
"""

import csv
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro

from onefile_rl.compare.groups import Group, by_task
from onefile_rl.compare.plots import draw
from onefile_rl.compare.runs import Run
from onefile_rl.compare.tables import table
from record import commits_in
from suites import ABLATIONS, RESULTS, SUITES, Setup


def read_result(path: Path) -> Run:
    if not path.exists():
        return Run(note="not run")
    try:
        (row,) = csv.DictReader(path.read_text("utf-8-sig").splitlines())
        return Run(
            deterministic=float(row["deterministic"]),
            stochastic=float(row["stochastic"]),
            seconds=float(row["train_seconds"]),
            curve=np.array(row["curve"].split(), float),
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        sys.exit(f"{path} is damaged. Delete it, and learn.py will write it again.")


def files_of(setup: Setup, results: Path) -> list[Path]:
    return [results / f"{setup.name(1 + i)}.csv" for i in range(setup.seeds)]


def load(setup: Setup, results: Path) -> Group:
    runs = [read_result(file) for file in files_of(setup, results)]
    return Group(setup.task, setup.label, setup.timesteps, runs)


def table_of(setups: list[Setup], results: Path) -> str:
    """The comparing tool's table, with one more column, of the commits that made each row."""
    lines = table([load(setup, results) for setup in setups]).splitlines()
    cells = ["Commit", "---", *(commits_in(files_of(setup, results)) for setup in setups)]
    return "".join(f"{line} {cell} |\n" for line, cell in zip(lines, cells, strict=True))


def panels(suite: list[Group]) -> dict[str, list[Group]]:
    """A panel for each task or, in an ablation, for each component beside the whole."""
    ran = [replace(x, runs=[run for run in x.runs if not run.note]) for x in suite]
    ran = sorted((x for x in ran if x.runs), key=lambda x: x.label != "Rainbow")
    if any(x.label in ABLATIONS for x in suite):
        whole = [x for x in ran if x.label not in ABLATIONS]
        parts = [x for x in ran if x.label in ABLATIONS]
        return {f"{x.task.split('/')[-1]}: {x.label}": [*whole, x] for x in parts}
    return by_task(ran)


def main(results: Path = RESULTS) -> None:
    """Print each suite's table, and save its plot among the results.

    The project's own results also replace the tables in benchmarks/README.md.

    Args:
        results: the folder that learn.py wrote to
    """
    suites = {name: [load(setup, results) for setup in SUITES[name]] for name in SUITES}
    tables = {}
    for name, suite in suites.items():
        if titled := panels(suite):
            draw(titled, results / f"{name}.png")
            tables[name] = table_of(SUITES[name], results)
            print(f"{name}, plotted in {results / name}.png\n\n{tables[name]}")
    if not tables:
        sys.exit(f"{results} holds no results. Make some with learn.py.")
    if results.resolve() == RESULTS:
        readme = RESULTS.parent / "README.md"
        text = readme.read_text("utf-8")
        for name, made in tables.items():
            place = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
            text = re.sub(place, made, text, count=1, flags=re.DOTALL)
        readme.write_text(text, "utf-8")


if __name__ == "__main__":
    tyro.cli(main)
