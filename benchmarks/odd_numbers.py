"""Trains each script, at its default settings, on the tasks of odd_tasks.py.

python -m benchmarks.odd_numbers --scripts dqn sac
"""

import contextlib
import importlib
import io
import itertools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tyro

from onefile_rl.evaluate import evaluate

from .odd_tasks import Bet, Corridor, Cues, Gamble, Glitches, Inventory

SCRIPTS = ("dqn", "rainbow", "sac", "ppo_continuous", "ppo_discrete", "ppo_recurrent")
CONTINUOUS = ("sac", "ppo_continuous")
# Timesteps for a cue task: some hundreds of updates, or some rollouts.
SHORT = dict(dqn=5_000, rainbow=5_000, sac=3_500, ppo_discrete=10_000)
SHORT |= dict(ppo_continuous=20_000, ppo_recurrent=20_000)


@dataclass
class Row:
    make_env: Callable
    budget: int
    scored_on: Callable | None = None  # if not on the task that it trains on
    parent: Callable | None = None  # the task of a run to start from


def rows(script: Any) -> dict[str, Row]:
    discrete, short = script.ALGORITHM not in CONTINUOUS, SHORT[script.ALGORITHM]
    whole, base = script.Args().total_timesteps, "CartPole-v1" if discrete else "Pendulum-v1"
    glitches = partial(Glitches, base, itertools.count(1), (500, whole * 19 // 20), (500,))
    cues = partial(partial, Cues, discrete)
    found = {
        "price": Row(cues("price"), short),
        "tiny": Row(cues(scale=0.001), short),
        "huge": Row(cues(scale=10_000), short),
        "cost": Row(cues(length=10, cost=1_000), short),
        "sensor": Row(cues("sensor"), short),
        "market": Row(cues("market"), short),
        "constants": Row(cues("constants"), short, scored_on=cues("moved constants")),
        "spikes": Row(cues("spikes"), 4 * short, scored_on=cues("only spikes")),
        "units": Row(cues("other units"), short, parent=cues("price")),
        "corridor": Row(partial(Corridor, discrete, itertools.count(1)), 8_000 + short),
        "prize": Row(partial(Gamble, discrete, 100), 2 * short),
        "crash": Row(partial(Gamble, discrete, -100), 2 * short),
        "bet": Row(partial(Bet, discrete), 4 * short),
        "glitches": Row(glitches, whole),
    }
    if script.ALGORITHM == "ppo_discrete":
        found["inventory"] = Row(Inventory, whole)
    return found


def scored(script: Any, row: Row, seed: int, episodes: int) -> str:
    given: dict[str, Any] = dict(total_timesteps=row.budget, eval_episodes=0, seed=seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if row.parent:
            script.train(script.Args(run_dir=f"{folder}/parent", **given), make_env=row.parent)
            given["init_from"] = f"{folder}/parent"
        script.train(script.Args(run_dir=folder, **given), make_env=row.make_env)
        results = evaluate(folder, make_env=row.scored_on or row.make_env, episodes=episodes)
    if results["success_rate"]:
        return f"{results['success_rate']['deterministic']:.0%}"
    return f"{np.mean(results['eval']['deterministic']):,.0f}"


def main(
    scripts: tuple[str, ...] = SCRIPTS, only: tuple[str, ...] = (), seeds: tuple[int, ...] = (1,)
) -> None:
    """Print the last policy's success rate or, where a task has none, its mean return.

    Args:
        scripts: the scripts to train
        only: the names of the tasks to run, if not all
        seeds: each has a run of its own
    """
    for script in map(importlib.import_module, scripts):
        for name in only or rows(script):
            if name not in rows(script):
                continue
            episodes = 10 if name == "glitches" else 100
            # Built anew for each seed, as some tasks keep a clock.
            scores = [scored(script, rows(script)[name], seed, episodes) for seed in seeds]
            print(f"| {script.ALGORITHM} | {name} | {' / '.join(scores)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
