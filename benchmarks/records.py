"""The files in results/, and their tables in README.md."""

import csv
import re
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from onefile_rl.compare.runs import digest

from .programs import ROOT

RESULTS = ROOT / "benchmarks/results"
LIBRARIES = "torch gymnasium numpy mujoco ale-py minatar box2d popgym stable_baselines3".split()

Row = dict[str, str]


def read_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    if not path.exists():
        return []
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    if any(list(row) != list(columns) or None in row.values() for row in rows):
        sys.exit(f"{path} is damaged. Each row needs these columns: {', '.join(columns)}.")
    return rows


def write_rows(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def git(*words: str) -> bytes:
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True).stdout


def provenance(script: str, copies: Sequence[Path], commit: str = "HEAD") -> Row:
    """The commit is marked as edited unless every copy has the code of its script."""
    name = git("rev-parse", "--short=7", commit).decode().strip() or "unknown"
    original = digest(git("show", f"{commit}:{script}.py"))
    if any(digest(copy.read_bytes()) != original for copy in copies):
        name += "-edited"
    found = {package.name.lower(): package.version for package in distributions()}
    versions = " ".join(f"{x}=={found[x]}" for x in LIBRARIES if x in found)
    return {"commit": name, "versions": versions}


def commits_of(rows: list[Row]) -> str:
    return ", ".join(sorted({commit for row in rows for commit in row["commit"].split(", ")}))


def publish(name: str, table: str, results: Path) -> None:
    """Print a table. The project's own results also replace the one in README.md."""
    print(f"{name}\n\n{table}")
    if results.resolve() == RESULTS:
        readme = RESULTS.parent / "README.md"
        place = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        text = re.sub(place, lambda _: table, readme.read_text("utf-8"), count=1, flags=re.DOTALL)
        readme.write_text(text, "utf-8")
