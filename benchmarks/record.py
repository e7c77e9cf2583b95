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
EVALUATE = ("-c", "from onefile_rl.evaluate import main; main()")  # its command may be off the PATH
COPY = "patched.py"
STOPS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR2") if hasattr(signal, name)]


def python(*words: str | Path) -> None:
    """Run a script or a tool. Its errors go to our own stderr.

    A request to stop is passed on, so that this process ends only once the script has saved.
    """
    command = [sys.executable, *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as script:
        before = {x: signal.signal(x, lambda number, _: script.send_signal(number)) for x in STOPS}
        script.wait()
    for stop, handler in before.items():
        signal.signal(stop, handler)
    if script.returncode < 0:
        sys.exit(f"The run was stopped by {signal.Signals(-script.returncode).name}.")
    if script.returncode:
        sys.exit(f"The run ended with status {script.returncode}.")


def script_file(setup: Setup, folder: Path) -> Path:
    """The script to train, which is a copy in `folder` if it is to be patched."""
    source = ROOT / f"{setup.script}.py"
    if not setup.patch:
        return source
    subprocess.run(
        ["patch", "--silent", "-o", folder / COPY, source, ROOT / setup.patch], check=True
    )
    return folder / COPY


def shown_command(setup: Setup, seed: int) -> str:
    """What a reader would type to get the same result."""
    name, *flags = setup.command(seed)
    steps = []
    if setup.patch:
        steps.append(["patch", "-o", COPY, name, setup.patch])
        name = COPY
    steps.append(["onefile-rl-compile" if setup.compiled else "python", name, *flags])
    if setup.evaluation_flags:
        steps[-1] += ["--run-dir", "RUN"]
        steps.append(["onefile-rl-evaluate", "RUN", "--script", name, *setup.evaluation_flags])
    return " && ".join(map(shlex.join, steps))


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
    script = script_file(setup, folder)
    tool = ["-m", "onefile_rl.compile"] if setup.compiled else []
    python(*tool, script, *setup.command(seed)[1:], "--run-dir", folder, "--auto-resume")

    results = read_json(folder / "results.json")
    scores = mean_returns(results)
    if setup.evaluation_flags:
        scored = folder / "evaluation"
        python(*EVALUATE, folder, "--script", script, "--output", scored, *setup.evaluation_flags)
        scores = mean_returns(read_json(scored / "results.json"))
    history = [json.loads(line) for line in launches.read_text().splitlines()]
    num_envs = read_json(folder / "args.json")["num_envs"]
    curve = charted_curve(folder, setup.timesteps, results["global_step"], num_envs)
    row = {
        "deterministic": round(scores[0], 2),
        "stochastic": round(scores[1], 2),
        "updates": results["updates"],
        "train_seconds": round(results["train_seconds"]),
        "command": shown_command(setup, seed),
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
