"""Times each script and Stable-Baselines3 from launch to a given return. Needs Linux.

pip install -e ".[bench]"
python benchmarks/time_to_score.py --results my-results
"""

import csv
import math
import os
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import tyro
from tqdm import tqdm

from race_goals import GOALS
from record import commits_in, provenance
from speed import Program
from suites import RESULTS

SEEDS = (1, 2, 3)
LIBRARIES = ("ours", "sb3")


def file_of(results: Path, goal: str, library: str, seed: int) -> Path:
    return results / f"time-to-score/{goal}_{library}_{seed}.csv"


def race(goal: str, library: str, seed: int, file: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with closing(Program(folder, "racers.py", goal, library, str(seed))) as program:
            result = program.read()
    peer = f"stable-baselines3=={version('stable-baselines3')}" if library == "sb3" else ""
    row = {
        "reached": int(result["reached"]),
        "seconds": round(result["ended"] - program.launched, 1),
        "timesteps": result["timesteps"],
        "settings": peer or f"--total-timesteps {GOALS[goal].budget}",
        **provenance(GOALS[goal].script),
        "evaluations": " ".join(f"{score:.4g}" for score in result["scores"]),
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows([row.keys(), row.values()])


def summary(files: list[Path]) -> tuple[bool, float, str]:
    """Whether the median run missed the goal, its seconds, and the table's cell."""
    times, cells = [], []
    for file in files:
        if not file.exists():
            cells.append("not run")
            continue
        try:
            (row,) = csv.DictReader(file.read_text("utf-8-sig").splitlines())
            reached, seconds, steps = (float(row[x]) for x in ("reached", "seconds", "timesteps"))
        except (ValueError, KeyError, TypeError):
            sys.exit(f"{file} is damaged. Delete it, and the run will be made again.")
        times.append((not reached, seconds))
        spent = f"{seconds:,.0f} s ({steps / 1000:,.0f}k)"
        cells.append(spent if reached else f"not by {spent}")
    median = sorted(times)[len(times) // 2] if len(times) == len(files) else (True, math.nan)
    return *median, " / ".join(cells) if times else "not run"


def table(results: Path) -> str:
    header = ["Script", "Task", "Return", "onefile-rl", "Stable-Baselines3", "Sooner by", "Commit"]
    rows = [header, ["---"] * len(header)]
    for name, goal in GOALS.items():
        (we_missed, own, own_cell), (peer_missed, peer, peer_cell) = (
            summary([file_of(results, name, library, seed) for seed in SEEDS])
            for library in LIBRARIES
        )
        ratio = f"{'over ' * peer_missed}{peer / own:.1f}×"
        ratio = "" if we_missed or math.isnan(peer) else ratio
        score = f"{goal.score:,}".replace("-", "−")
        commits = commits_in(file_of(results, name, "ours", seed) for seed in SEEDS)
        rows.append([goal.script, goal.env_id, score, own_cell, peer_cell, ratio, commits])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main(
    goals: tuple[str, ...] = tuple(GOALS),
    libraries: tuple[Literal["ours", "sb3"], ...] = ("ours", "sb3"),
    results: Path = RESULTS,
) -> None:
    """Make each run that has no result yet, one at a time on one core, and print the table.

    Args:
        goals: which ones to time
        libraries: which side to run
        results: the folder of results, one CSV file for each run
    """
    if set(goals) - set(GOALS):
        sys.exit(f"Give --goals among {', '.join(GOALS)}.")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    runs = [(goal, library, seed) for goal in goals for seed in SEEDS for library in libraries]
    for run in tqdm(runs, unit="run"):
        if not (file := file_of(results, *run)).exists():
            race(*run, file)
    print(table(results))


if __name__ == "__main__":
    tyro.cli(main)
