"""Times each script beside its peers, and prints the tables of README.md. Needs Linux.

pip install -e ".[bench]"
python -m benchmarks.speed.race
python -m benchmarks.speed.race --contestants plain --against ../earlier-checkout --no-scale
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any, Literal

import torch
import tyro
from tqdm import tqdm

from onefile_rl.compare.tables import markdown

from ..programs import Program
from .workloads import WORKLOADS, Workload

NAMES = {
    "plain": "onefile-rl",
    "compiled": "onefile-rl, compiled",
    "earlier": "onefile-rl, the other checkout",
    "sb3": "Stable-Baselines3",
    "sb3-contrib": "sb3-contrib",
    "sbx": "SBX",
    "tianshou": "Tianshou",
    "floor": "floor",
}
CONTESTANTS = tuple(name for name in NAMES if name != "earlier")
SCALE = (
    "environments",
    "replay_size",
    "flat_memory",
    "atari_memory",
    "atari_time",
    "bfloat16",
    "round_trip",
    "fleet",
)


def entrants(work: Workload, chosen: Sequence[str], device: str, against: Path | None) -> list[str]:
    """Those of the chosen that can do this work, and the other checkout if it has the script."""
    # The bench extra's JAX has no CUDA, and the floor is a CPU's.
    others = work.peers + ("floor",) * work.floor if device == "cpu" else work.peers[:1]
    ours = ("plain",) if work.defaults else ("plain", "compiled")
    names = [name for name in (*ours, *others) if name in chosen]
    return names + ["earlier"] if against and (against / f"{work.script}.py").exists() else names


def race(
    folder: str, workload: str, names: list[str], turns: int, device: str, against: Path | None
) -> list[list[str]]:
    """The libraries take short turns, so that a drift in the machine's speed meets them all."""

    def launch(name: str) -> Program:
        if against and name == "earlier":  # by its own benchmarks, which know its interface
            return Program(folder, "speed.contestants", workload, "plain", device, root=against)
        return Program(folder, "speed.contestants", workload, name, device)

    work = WORKLOADS[workload]
    programs, warm_ups = {}, {}
    for name in names:
        programs[name] = launch(name)
        warm_ups[name] = programs[name].read()
    played: dict[str, list[dict[str, Any]]] = {name: [] for name in programs}
    order = list(programs)
    for _ in tqdm(range(turns), desc=workload):
        for name in order:
            played[name].append(turn := programs[name].turn())
            if name != "floor" and turn["updates"] != round(work.turn * work.updates_per_timestep):
                sys.exit(f"{NAMES[name]} made {turn['updates']} updates: the work is not equal.")
        order.reverse()
    for program in programs.values():
        program.close()
    if "compiled" in names:
        with closing(launch("compiled")) as again:
            cached = again.read()["seconds"]

    rows, yardstick = [], next(x for x in ("earlier", *work.peers, *names) if x in names)
    for name, own in played.items():
        pairs = zip(own, played[yardstick], strict=True)
        ratios = [peer["seconds"] / turn["seconds"] for turn, peer in pairs]
        ratio = f"{median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
        speed = f"{work.turn / median(turn['seconds'] for turn in own):,.0f}"
        start_up = f"{warm_ups[name]['first_step'] - programs[name].launched:.0f}"
        warm_up = f"{warm_ups[name]['seconds']:.0f}"
        warm_up += f" ({cached:.0f} cached)" if name == "compiled" else ""
        costs = ["", "", ""] if name == "floor" else [start_up, warm_up, f"{own[-1]['memory']:.0f}"]
        rows.append([workload, NAMES[name], speed, "1" if name == yardstick else ratio, *costs])
    return rows


def main(
    workloads: tuple[str, ...] = tuple(WORKLOADS),
    contestants: tuple[str, ...] = CONTESTANTS,
    against: Path | None = None,
    turns: int = 15,
    scale: bool = True,
    device: Literal["cpu", "cuda"] = "cpu",
) -> None:
    """Time the scripts beside their peers, on one core of an otherwise idle machine.

    Args:
        workloads: which ones to time
        contestants: who takes part, wherever they can do the work
        against: another checkout, whose plain scripts also take part; ratios are then against them
        turns: timed stretches of each library
        scale: also measure how speed and memory scale, always on the CPU
        device: where every library keeps its networks
    """
    if turns < 1 or set(workloads) - set(WORKLOADS):
        sys.exit(f"Give --turns of 1 or more, and --workloads among {', '.join(WORKLOADS)}.")
    if set(contestants) - set(CONTESTANTS):
        sys.exit(f"Give --contestants among {', '.join(CONTESTANTS)}.")
    if against and not (against / "benchmarks/speed").exists():
        sys.exit(f"--against needs a checkout, but {against} has no benchmarks/speed.")
    against = against and against.resolve()
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda needs a GPU, and a build of torch for it.")
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as folder:
        os.sched_setaffinity(0, {max(cores)})  # JAX has no setting for its thread count
        rows = []
        for workload in workloads:
            if names := entrants(WORKLOADS[workload], contestants, device, against):
                rows += race(folder, workload, names, turns, device, against)
        if rows:
            header = ["Work", "Library", "Timesteps/s", "Ratio (range)", "Start-up, s"]
            print(markdown([*header, "Warm-up, s", "Peak MB"], rows), flush=True)
        os.sched_setaffinity(0, cores)
        if scale:
            results: dict[str, str] = {}
            for name in tqdm(SCALE, desc="Scale"):
                with closing(Program(folder, "speed.scale", name)) as program:
                    results |= program.read()
            print(markdown(["Measure", "Result"], list(map(list, results.items()))))


if __name__ == "__main__":
    tyro.cli(main)
