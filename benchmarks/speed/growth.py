"""Times each interface on a small input and on one ten times as large, and prints the table.

python -m benchmarks.speed.growth
"""

import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter
from timeit import repeat
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.spaces import Box, Dict, Discrete
from tqdm import tqdm

import dqn
import ppo_discrete
import rainbow
import sac
from onefile_rl.check import check
from onefile_rl.compare import compare
from onefile_rl.compare.tables import markdown
from onefile_rl.evaluate import evaluate
from onefile_rl.export import export
from onefile_rl.sweep import sweep

from ..programs import ROOT

FOLDERS = (f"run-{number}" for number in count())


class Noise(gym.Env):
    """Shows observations that were drawn beforehand, so that a step costs next to nothing."""

    def __init__(
        self, numbers: int = 10, keys: int = 0, pixels: int = 0, actions: int = 2, box: bool = False
    ) -> None:
        self.observation_space = Box(-1, 1, [numbers])
        if keys:
            self.observation_space = Dict({f"key {i}": Box(-1, 1, [1]) for i in range(keys)})
        if pixels:
            side = round(pixels**0.5)
            self.observation_space = Box(0, 255, [side, side, 3], np.uint8)
        self.action_space = Box(-1, 1, [actions]) if box else Discrete(actions)
        self.observation_space.seed(0)
        self.drawn = [self.observation_space.sample() for _ in range(64)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action: Any) -> tuple:
        observation = self.drawn[self.np_random.integers(len(self.drawn))]
        return observation, self.np_random.random(), False, False, {}


NOISE = "benchmarks.speed.growth:Noise-v0"
if "Noise-v0" not in gym.registry:  # as a program, this file is imported a second time
    gym.register("Noise-v0", "benchmarks.speed.growth:Noise", max_episode_steps=100)


def args_for(script: Any, task: dict, **settings: Any) -> Any:
    given = dict(env_id=NOISE, env_kwargs=task | {"box": script is sac}, run_dir=next(FOLDERS))
    return script.Args(**given | dict(device="cpu", eval_episodes=0) | settings)


def trained(script: Any = dqn, **task: int) -> str:
    script.train(args := args_for(script, task, total_timesteps=100))
    return args.run_dir


def seconds(call: Callable, times: int = 1) -> float:
    """The least of three, so that a first call's imports do not count."""
    return min(repeat(call, number=times, repeat=3)) / times


def timestep(script: Any, timesteps: int, part: str, size: int) -> float:
    settings = dict(total_timesteps=timesteps)
    if script is not ppo_discrete:
        settings |= dict(learning_starts=20, buffer_size=1000)
    results = script.train(args_for(script, {part: size}, **settings))
    return results["train_seconds"] / results["global_step"]


@contextmanager
def full_replay(transitions: int) -> Any:
    args = args_for(sac, dict(numbers=17, actions=6), buffer_size=transitions)
    with sac.started(args, sac.Replay, None, None) as (_, agent, replay, run):
        for column in replay.columns.values():
            column[:] = np.random.random(column.shape)
        agent.timesteps = replay.added = transitions
        yield run


def updating(transitions: int) -> float:
    with full_replay(transitions) as run:  # the scales are measured once in 200
        return seconds(partial(run.agent.update, run.experience, 0), 200)


def saving(transitions: int) -> float:
    with full_replay(transitions) as run:
        return seconds(run.save)


def resuming(transitions: int) -> float:
    with full_replay(transitions) as run:
        args = partial(sac.Args, resume=run.folder, total_timesteps=2 * transitions)
    started = perf_counter()
    with sac.started(args(), sac.Replay, None, None):
        return perf_counter() - started


def opening(numbers: int) -> float:
    return seconds(partial(dqn.load_policy, trained(numbers=numbers)))


def calling(part: str, size: int) -> float:
    policy = dqn.load_policy(trained(dqn, **{part: size}))
    return seconds(partial(policy, policy.spaces[0].sample()), 200)


def scoring(episodes: int) -> float:
    return seconds(partial(dqn.evaluate, dqn.Args(evaluate=trained(), eval_episodes=episodes)))


def starting(envs: int) -> float:
    flags = f"--num-envs {envs} --total-timesteps 1 --eval-episodes 0".split()
    command = [sys.executable, str(ROOT / "dqn.py"), *flags]
    return seconds(partial(subprocess.run, command, check=True, capture_output=True))


def checking(numbers: int) -> float:
    started = perf_counter()
    check(NOISE, dict(numbers=numbers))
    return perf_counter() - started


def evaluating(episodes: int) -> float:
    folder = trained()
    return seconds(lambda: evaluate(folder, episodes=episodes, output=next(FOLDERS)))


def exporting(keys: int) -> float:
    return seconds(partial(export, trained(keys=keys), "policy.onnx"))


def comparing(runs: int) -> float:
    folder = Path(next(FOLDERS))
    for seed in range(runs):
        settings = dict(total_timesteps=200, eval_episodes=1, run_dir=folder / str(seed))
        dqn.train(args_for(dqn, {}, seed=seed, **settings))
    return seconds(partial(compare, [folder], plot="figure.png"))


def sweeping(runs: int) -> float:
    flags = "--total-timesteps 10 --eval-episodes 1".split()
    started = perf_counter()
    sweep([ROOT / "dqn.py", *flags], seeds=range(runs), run_dir=next(FOLDERS), jobs=1)
    return perf_counter() - started


JOBS: dict[str, tuple[Callable[[int], float], int, str]] = {  # with the small size, and its unit
    "Start-up of `dqn.py`, to its exit": (starting, 10, "environments"),
    "`load_policy`": (opening, 100, "observed numbers"),
    "A policy's call": (partial(calling, "numbers"), 100, "observed numbers"),
    "A policy's call, on a `Dict`": (partial(calling, "keys"), 10, "keys"),
    "A policy's call, on an image": (partial(calling, "pixels"), 4096, "pixels"),
    "An evaluation": (scoring, 4, "episodes of 100 steps"),
    "SAC's update": (updating, 100_000, "transitions held"),
    "SAC's save": (saving, 100_000, "transitions held"),
    "SAC's resume": (resuming, 100_000, "transitions held"),
    "SAC's timestep": (partial(timestep, sac, 200, "actions"), 10, "action dimensions"),
    "DQN's timestep, on numbers": (partial(timestep, dqn, 1200, "numbers"), 100, "numbers"),
    "DQN's timestep, on a `Dict`": (partial(timestep, dqn, 1200, "keys"), 10, "keys"),
    "DQN's timestep, on images": (partial(timestep, dqn, 44, "pixels"), 4096, "pixels"),
    "DQN's timestep": (partial(timestep, dqn, 1200, "actions"), 100, "actions"),
    "Rainbow's timestep": (partial(timestep, rainbow, 200, "actions"), 100, "actions"),
    "PPO's timestep": (partial(timestep, ppo_discrete, 4096, "actions"), 100, "actions"),
    "PPO's, on numbers": (partial(timestep, ppo_discrete, 4096, "numbers"), 100, "numbers"),
    "`onefile-rl-check`": (checking, 100, "observed numbers"),
    "`onefile-rl-evaluate`": (evaluating, 4, "episodes of 100 steps"),
    "`onefile-rl-export`, to ONNX": (exporting, 10, "keys"),
    "`onefile-rl-compare`, with a figure": (comparing, 5, "runs"),
    "`onefile-rl-sweep`": (sweeping, 1, "runs"),
}


def row(job: str) -> list[str]:
    measure, size, unit = JOBS[job]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        small, large = measure(size), measure(10 * size)
    times = [f"{1000 * x:,.2f}" if x < 0.01 else f"{1000 * x:,.0f}" for x in (small, large)]
    return [job, f"{size:,} {unit}", *times, f"{large / small:.1f}×"]


def main(matching: str = "") -> None:
    """Time each job on one core of an otherwise idle machine.

    Args:
        matching: only the jobs that have this in their names
    """
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rows = [row(job) for job in tqdm(JOBS) if matching in job]
    print(markdown(["Job", "Small input", "Its ms", "Ten times as large, ms", "Ratio"], rows))


if __name__ == "__main__":
    tyro.cli(main)
