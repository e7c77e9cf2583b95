"""Times each script and Stable-Baselines3 from launch to a given return. Needs Linux.

pip install -e ".[bench]"
python -m benchmarks.time_to_score.race --results my-results
"""

import math
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Literal

import tyro
from tqdm import tqdm

from onefile_rl.compare.tables import markdown

from ..programs import ROOT, Program
from ..records import RESULTS, Row, commits_of, provenance, publish, read_rows, write_rows
from .goals import GOALS

NAME = "time-to-score"
SEEDS = (1, 2, 3)
COLUMNS = "goal library seed reached seconds timesteps commit versions evaluations".split()


def race(goal: str, library: str, seed: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        with closing(Program(folder, "time_to_score.racers", goal, library, seed)) as program:
            result = program.read()
    script = GOALS[goal].script
    values = [goal, library, seed, int(result["reached"])]
    values += [round(result["ended"] - program.launched, 1), result["timesteps"]]
    values += provenance(script, [ROOT / f"{script}.py"]).values()
    values.append(" ".join(f"{score:.4g}" for score in result["scores"]))
    return dict(zip(COLUMNS, map(str, values), strict=True))


def summary(rows: list[Row]) -> tuple[bool, float, str]:
    """Whether the median run missed the goal, its seconds, and the table's cell."""
    times, cells = [], []
    for row in sorted(rows, key=lambda row: row["seed"]):
        reached, seconds, steps = (float(row[x]) for x in ("reached", "seconds", "timesteps"))
        times.append((not reached, seconds))
        spent = f"{seconds:,.0f} s ({steps / 1000:,.0f}k)"
        cells.append(spent if reached else f"not by {spent}")
    median = sorted(times)[len(times) // 2] if len(times) == len(SEEDS) else (True, math.nan)
    return *median, " / ".join(cells) or "not run"


def table(rows: list[Row]) -> str:
    lines = []
    for name, goal in GOALS.items():
        ours = [row for row in rows if (row["goal"], row["library"]) == (name, "ours")]
        theirs = [row for row in rows if (row["goal"], row["library"]) == (name, "sb3")]
        we_missed, own, own_cell = summary(ours)
        peer_missed, peer, peer_cell = summary(theirs)
        ratio = f"{'over ' * peer_missed}{peer / own:.1f}×"
        ratio = "" if we_missed or math.isnan(peer) else ratio
        score = f"{goal.score:,}".replace("-", "−")
        lines.append(
            [goal.script, goal.env_id, score, own_cell, peer_cell, ratio, commits_of(ours)]
        )
    header = ["Script", "Task", "Return", "onefile-rl", "Stable-Baselines3", "Sooner by", "Commit"]
    return markdown(header, lines)


def main(
    goals: tuple[str, ...] = tuple(GOALS),
    libraries: tuple[Literal["ours", "sb3"], ...] = ("ours", "sb3"),
    results: Path = RESULTS,
) -> None:
    """Make each run that has no result yet, one at a time on one core, and print the table.

    Args:
        goals: which ones to time
        libraries: which side to run
        results: the folder of time-to-score.csv. To redo a run, delete its row
    """
    if set(goals) - set(GOALS):
        sys.exit(f"Give --goals among {', '.join(GOALS)}.")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    file = results / f"{NAME}.csv"
    rows = read_rows(file, COLUMNS)
    runs = [(goal, library, str(seed)) for goal in goals for seed in SEEDS for library in libraries]
    for run in tqdm(runs, unit="run"):
        if run not in [(row["goal"], row["library"], row["seed"]) for row in rows]:
            rows.append(race(*run))
            write_rows(file, rows)
    publish(NAME, table(rows), results)


if __name__ == "__main__":
    tyro.cli(main)
