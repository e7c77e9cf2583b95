"""Takes one run to its end through the script's command line, and writes its result as CSV.

learn.py starts one of these for each run, here or on a cluster's node.
"""

import csv
import json
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

import filelock

from onefile_rl.compare.runs import charted_curve, mean_returns, read_json
from suites import Setup

ROOT = Path(__file__).resolve().parent.parent
LIBRARIES = "torch gymnasium numpy mujoco ale-py minatar box2d popgym sb3_contrib".split()
STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR2") if hasattr(signal, name)]


def python(*words: str, compiled: bool = False) -> str:
    """Run a script, and give what it printed. Its errors go to our own stderr.

    A request to stop is passed on, so that this process ends only once the script has saved.
    """
    tool = ["-m", "onefile_rl.compile"] if compiled else []
    command = [sys.executable, *tool, str(ROOT / words[0]), *words[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        before = {x: signal.signal(x, lambda number, _: script.send_signal(number)) for x in STOPS}
        printed = script.communicate()[0]
    for stop, handler in before.items():
        signal.signal(stop, handler)
    if script.returncode:
        sys.exit(f"{words[0]} ended with status {script.returncode}.")
    return printed


def provenance(script: str) -> dict[str, str]:
    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True).stdout

    commit = git("rev-parse", "--short=10", "HEAD").strip() or "unknown"
    edited = git("status", "--porcelain", "--", f"{script}.py")
    found = {package.name.lower(): package.version for package in distributions()}
    return {
        "commit": commit + ("-edited" if edited else ""),
        "versions": " ".join(f"{name}=={found[name]}" for name in LIBRARIES if name in found),
    }


def commits_in(files: Iterable[Path]) -> str:
    """The commits that made these results, in short. A resumed run may have several."""
    commits = set()
    for file in filter(Path.exists, files):
        for row in csv.DictReader(file.read_text("utf-8-sig").splitlines()):
            for commit in row.get("commit", "unknown").split("; "):
                commits.add(commit[:7] + ("-edited" if commit.endswith("-edited") else ""))
    return ", ".join(sorted(commits))


def record(setup: Setup, seed: int, folder: Path, result: Path) -> None:
    launches = folder / "launches.jsonl"  # a resumed run may have met more than one commit
    with launches.open("a") as file:
        print(json.dumps(provenance(setup.script)), file=file)
    command = setup.command(seed)
    python(*command, "--run-dir", str(folder), "--auto-resume", compiled=setup.compiled)

    results = read_json(folder / "results.json")
    scores = mean_returns(results)
    shown = shlex.join(["onefile-rl-compile" if setup.compiled else "python", *command])
    if setup.evaluation_flags:
        scored = folder / "evaluation"
        python(
            command[0], "--evaluate", str(folder), "--run-dir", str(scored), *setup.evaluation_flags
        )
        scores = mean_returns(read_json(scored / "results.json"))
        again = ["python", command[0], "--evaluate", "RUN", *setup.evaluation_flags]
        shown += f" --run-dir RUN && {shlex.join(again)}"
    history = [json.loads(line) for line in launches.read_text().splitlines()]
    num_envs = read_json(folder / "args.json")["num_envs"]
    curve = charted_curve(folder, setup.timesteps, results["global_step"], num_envs)
    row = {
        "deterministic": round(scores[0], 2),
        "stochastic": round(scores[1], 2),
        "updates": results["updates"],
        "train_seconds": round(results["train_seconds"]),
        "command": shown,
        **{key: "; ".join(dict.fromkeys(launch[key] for launch in history)) for key in history[0]},
        "curve": " ".join(f"{x:.5g}" for x in curve),
    }
    result.parent.mkdir(parents=True, exist_ok=True)
    draft = result.with_suffix(".partial")  # a result that exists counts as whole
    with draft.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([row.keys(), row.values()])
    draft.replace(result)


if __name__ == "__main__":
    described, seed, folder, result = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(Path(folder, "lock")):  # a second learn.py waits, then finds the result
        if not Path(result).exists():
            record(Setup(**json.loads(described)), int(seed), Path(folder), Path(result))
