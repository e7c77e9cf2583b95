"""Trains each script, at its default settings, on the tasks of odd_tasks.py.

python benchmarks/odd_numbers.py --scripts dqn sac
"""

import contextlib
import importlib
import io
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tyro

from odd_tasks import Corridor, Cues, Gamble, Glitches, Inventory
from onefile_rl.evaluate import evaluate

SCRIPTS = ("dqn", "rainbow", "sac", "ppo_continuous", "ppo_discrete", "ppo_recurrent")
CONTINUOUS = ("sac", "ppo_continuous")
# Timesteps for a cue task: some hundreds of updates, or some rollouts.
SHORT = dict(dqn=5_000, rainbow=5_000, sac=3_500, ppo_discrete=10_000)
SHORT |= dict(ppo_continuous=20_000, ppo_recurrent=20_000)


def tasks(script: Any) -> dict[str, tuple[Callable, int]]:
    """By name, a function that builds the environment, and the budget."""
    discrete, short = script.ALGORITHM not in CONTINUOUS, SHORT[script.ALGORITHM]
    whole, base = script.Args().total_timesteps, "CartPole-v1" if discrete else "Pendulum-v1"
    glitches = partial(Glitches, base, itertools.count(1), (500, whole * 19 // 20), (500,))
    found: dict[str, tuple[Callable, int]] = {
        "price": (partial(Cues, discrete, "price"), short),
        "tiny": (partial(Cues, discrete, scale=0.001), short),
        "huge": (partial(Cues, discrete, scale=10_000), short),
        "cost": (partial(Cues, discrete, length=10, cost=1_000), short),
        "sensor": (partial(Cues, discrete, "sensor"), short),
        "market": (partial(Cues, discrete, "market"), short),
        "corridor": (partial(Corridor, discrete, itertools.count(1)), 8_000 + short),
        "prize": (partial(Gamble, discrete, 100), 2 * short),
        "crash": (partial(Gamble, discrete, -100), 2 * short),
        "glitches": (glitches, whole),
    }
    if script.ALGORITHM == "ppo_discrete":
        found["inventory"] = (Inventory, whole)
    return found


def main(scripts: tuple[str, ...] = SCRIPTS, only: tuple[str, ...] = (), seed: int = 1) -> None:
    """Print the last policy's success rate or, where a task has none, its mean return.

    Args:
        scripts: the scripts to train
        only: the names of the tasks to run, if not all
        seed: of every run
    """
    for script in map(importlib.import_module, scripts):
        for name, (make_env, budget) in tasks(script).items():
            if only and name not in only:
                continue
            episodes = 10 if name == "glitches" else 100
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                given = dict(total_timesteps=budget, eval_episodes=0, seed=seed)
                script.train(script.Args(run_dir=folder, **given), make_env=make_env)
                results = evaluate(folder, make_env=make_env, episodes=episodes)
            score = f"{np.mean(results['eval']['deterministic']):,.0f}"
            if results["success_rate"]:
                score = f"{results['success_rate']['deterministic']:.0%}"
            print(f"| {script.ALGORITHM} | {name} | {budget:,} | {score} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
