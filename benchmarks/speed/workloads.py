"""The settings that every library is timed on, and the clock that times them all alike."""

import json
import resource
import sys
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import torch

from ..programs import Finished


@dataclass(frozen=True)
class Workload:
    script: str
    env_id: str
    hidden: tuple[int, int]
    batch: int
    warm_up: int  # untimed timesteps, which cover the first updates and any compiling
    turn: int  # timesteps that a library runs before the next has its turn
    updates_per_timestep: float
    peers: tuple[str, ...]  # ratios are against the first
    envs: int = 1
    rollout: int = 2048  # PPO's
    floor: bool = True
    defaults: bool = False  # ours keeps its own settings, which the sizes above give to the peer
    native: bool = False  # ours steps the task's own vector environment
    normalized: bool = True  # PPO's observations and rewards, in every library
    device: str = "cpu"

    @property
    def epochs(self) -> int:
        return round(self.updates_per_timestep * self.batch)


LEARNING_STARTS, BUFFER, TARGET_PERIOD = 500, 100_000, 500
EPSILON = 0.05  # throughout, so that every DQN runs its network as often
SUPPORT = 200.0  # Tianshou's is fixed, at ± this
MEMORY = 64  # units in an LSTM, and in the layer before it
WORKLOADS = {
    "PPO": Workload(
        "ppo_continuous", "HalfCheetah-v5", (64, 64), 64, 2048, 2048, 10 / 64, ("sb3", "sbx")
    ),
    "PPO, discrete": Workload(
        "ppo_discrete", "CartPole-v1", (64, 64), 64, 2048, 2048, 10 / 64, ("sb3",)
    ),
    "PPO, recurrent": Workload(
        *("ppo_recurrent", "CartPole-v1", (64, 64), 256, 2048, 2048, 10 / 256, ("sb3-contrib",)),
        envs=16,
        floor=False,  # an LSTM's matrix products are inside one kernel, and cannot be replayed
    ),
    "DQN": Workload("dqn", "CartPole-v1", (120, 84), 128, 1500, 2000, 0.1, ("sb3", "sbx")),
    "SAC": Workload("sac", "HalfCheetah-v5", (256, 256), 256, 520, 40, 1, ("sb3", "sbx")),
    "Rainbow": Workload("rainbow", "CartPole-v1", (128, 128), 128, 700, 200, 0.25, ("tianshou",)),
}
as_run = partial(Workload, peers=("sb3",), floor=False, defaults=True)
WORKLOADS |= {
    "PPO, defaults": as_run(
        "ppo_continuous", "HalfCheetah-v5", (64, 64), 64, 2048, 2048, 10 / 64, envs=8
    ),
    "PPO, discrete, defaults": as_run(
        "ppo_discrete", "CartPole-v1", (64, 64), 128, 1024, 4096, 8 / 128, envs=8, rollout=1024
    ),
    "PPO, discrete, 16 native": as_run(
        *("ppo_discrete", "CartPole-v1", (64, 64), 128, 1024, 1024, 8 / 128),
        envs=16,
        rollout=1024,  # and so is a turn: steps that only reset make rollouts uneven
        native=True,
    ),
    "DQN, defaults": as_run("dqn", "CartPole-v1", (128, 128), 256, 1500, 1200, 1 / 6),
    "SAC, defaults": as_run("sac", "HalfCheetah-v5", (256, 256), 256, 520, 40, 1),
    "Rainbow, defaults": as_run(
        "rainbow", "CartPole-v1", (128, 128), 128, 700, 400, 0.125, peers=("tianshou",)
    ),
}


# The task's own vector environment against a DummyVecEnv, with 4 epochs and no normalising.
for envs, rollout, batch in ((16, 2048, 512), (1024, 32_768, 4096)):
    WORKLOADS[f"PPO, {envs:,} CartPoles"] = Workload(
        *("ppo_discrete", "CartPole-v1", (64, 64), batch, rollout, rollout, 4 / batch, ("sb3",)),
        envs=envs,
        rollout=rollout,
        floor=False,
        native=True,
        normalized=False,
    )


class Stopwatch:
    """Times any library from inside its environments, a turn at a time.

    After the warm-up and after each turn it prints a line of JSON, and waits for a line on stdin.
    """

    def __init__(self, work: Workload) -> None:
        self.work, self.steps, self.updates, self.due = work, 0, 0, work.warm_up
        self.count_updates = lambda: 0
        self.may_pause = lambda: True  # or a turn that is due to end goes on until it may

    def make_env(self) -> gym.Env:
        return gym.wrappers.TransformAction(gym.make(self.work.env_id), self.count_step, None)

    def make_native(self) -> gym.vector.VectorEnv:
        envs = gym.make_vec(self.work.env_id, self.work.envs, "vector_entry_point")
        return Counted(envs, self)

    def count_step(self, action: Any, timesteps: int = 1) -> Any:
        if self.steps == 0:
            self.first_step = self.started = time.time()
        if self.steps >= self.due and self.may_pause():
            self.end_turn()
            self.due = self.steps + self.work.turn
        self.steps += timesteps
        return action

    def end_turn(self) -> None:
        updates = int(self.count_updates())  # first, as this waits for work that JAX has queued
        if self.work.device == "cuda":
            torch.cuda.synchronize()
        turn = {
            "seconds": time.time() - self.started,
            "updates": updates - self.updates,
            "first_step": self.first_step,
            "memory": peak_megabytes(),
        }
        print("\n" + json.dumps(turn), flush=True)
        if not sys.stdin.readline():
            raise Finished
        self.started, self.updates = time.time(), updates


class Counted(gym.vector.VectorWrapper):
    """Tells the stopwatch of each timestep. A step that only resets an environment is not one."""

    def __init__(self, envs: gym.vector.VectorEnv, clock: Stopwatch) -> None:
        super().__init__(envs)
        self.clock, self.resetting = clock, 0

    def step(self, actions: Any) -> Any:
        outcome = self.env.step(self.clock.count_step(actions, self.num_envs - self.resetting))
        self.resetting = int((outcome[2] | outcome[3]).sum())
        return outcome


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
