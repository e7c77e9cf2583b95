"""How speed and memory scale. race.py runs each measure in a process of its own."""

import http.client
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

import dqn
import external_env
import ppo_continuous
import rainbow
from onefile_rl.workers import in_workers

from .contestants import our_args
from .fleet import fleet as fleet
from .workloads import WORKLOADS, peak_megabytes


class SlowCartPole(CartPoleEnv):
    def step(self, action: Any) -> Any:
        time.sleep(0.005)  # as if waiting on a simulator
        return super().step(action)


gym.register("Slow-v0", f"{__name__}:SlowCartPole")


def resident_bytes() -> int:
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])


def speed_up(script: Any, workload: str, base: dict[str, Any], change: dict[str, Any]) -> str:
    def seconds(workers: bool = False, **settings: Any) -> float:
        args = our_args(WORKLOADS[workload], eval_episodes=0, **settings)
        with in_workers(script) if workers else nullcontext():
            return script.train(args)["train_seconds"]

    return spread([seconds(**base) / seconds(**base | change) for _ in range(3)])


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"


def environments() -> dict[str, str]:
    eight, slow = {"num_envs": 8}, {"env_id": "Slow-v0", "num_envs": 8, "total_timesteps": 640}
    return {
        "PPO, `--num-envs 8` against 1": speed_up(
            ppo_continuous, "PPO", {"total_timesteps": 4096}, eight
        ),
        "DQN, `--num-envs 8` against 1": speed_up(dqn, "DQN", {"total_timesteps": 4000}, eight),
        "DQN, `onefile-rl-workers` on 8 environments that wait 5 ms a step": speed_up(
            dqn, "DQN", slow, {"workers": True}
        ),
    }


def filled(replay: rainbow.Replay) -> rainbow.Replay:
    """With one long episode, written a column at a time to save minutes."""
    replay.filled = replay.size
    for column in replay.columns().values():
        column[:] = 1
    replay.tree.set(np.arange(replay.size), np.random.default_rng(0).uniform(0.1, 1, replay.size))
    return replay


def replay_size() -> dict[str, str]:
    rows, replays, times = {}, [], []
    args = our_args(WORKLOADS["Rainbow"], env_id="MinAtar/Breakout-v1")
    with ExitStack() as stack:
        envs = rainbow.Environments(args, None, stack)
        agent = rainbow.Agent(args, envs)
        for size in (100_000, 1_000_000):
            before = resident_bytes()
            replays.append(filled(rainbow.Replay(replace(args, buffer_size=size), envs)))
            megabytes = (resident_bytes() - before) / 1e6
            rows[f"Rainbow, MinAtar replay of {size:,}"] = f"{megabytes:.0f} MB"
    for _ in range(100):
        times.append([seconds_of(agent.update, replay, 0) for replay in replays])
    small, large = np.median(times, axis=0)
    return rows | {"Time for an update, the larger against the smaller": f"{large / small:.2f}×"}


def seconds_of(call: Callable, *args: Any) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def flat_memory() -> dict[str, str]:
    sizes: list[float] = []
    small = dict(buffer_size=2000, total_timesteps=10_000, train_frequency=20)
    args = our_args(WORKLOADS["Rainbow"], eval_frequency=2000, eval_episodes=1, **small)
    rainbow.train(args, on_evaluation=lambda *_: sizes.append(resident_bytes() / 1e6))
    label = "Rainbow's memory with its replay just full, and after 5 times the timesteps"
    return {label: f"{sizes[0]:.0f} MB, {sizes[-1]:.0f} MB"}


def atari_memory() -> dict[str, str]:
    args = rainbow.Args(env_id="ALE/Pong-v5", buffer_size=200_000, eval_episodes=0, device="cpu")
    with rainbow.started(args, rainbow.Replay, None, None) as (_, _, replay, run):
        before = resident_bytes()
        filled(replay)
        each, unsaved = (resident_bytes() - before) / replay.size, peak_megabytes()
        run.save()
    (run.folder / "checkpoint.pt").unlink()
    return {
        "Rainbow, memory for each Atari transition": f"{each:,.0f} bytes",
        "Peak memory with 200,000 of them, before and after saving": (
            f"{unsaved:,.0f} MB, {peak_megabytes():,.0f} MB"
        ),
    }


def overhead(preset: Any, timesteps: int) -> float:
    """The share of steady training that goes neither to the network nor to the emulator."""
    inside, ticks = [0.0], []

    def timed(call: Callable) -> Callable:
        def wrapper(*args: Any, **keywords: Any) -> Any:
            start, result = time.perf_counter(), call(*args, **keywords)
            inside[0] += time.perf_counter() - start
            return result

        return wrapper

    def tick(run: rainbow.Run, step: rainbow.Step, original: Callable = rainbow.Run.tick) -> None:
        original(run, step)
        ticks.append((time.perf_counter(), inside[0]))

    agent, emulator = rainbow.Agent, ale_py.AtariEnv
    with (
        patch.multiple(agent, learn=timed(agent.learn), act=timed(agent.act)),
        patch.object(emulator, "step", timed(emulator.step)),
        patch.object(rainbow.Run, "tick", tick),
    ):
        short: Any = dict(total_timesteps=60 + timesteps, learning_starts=50, eval_episodes=0)
        rainbow.train(rainbow.Args(env_id="ALE/Pong-v5", preset=preset, device="cpu", **short))
    whole, within = np.subtract(ticks[-1], ticks[60])
    return 1 - within / whole


def atari_time() -> dict[str, str]:
    label = "Rainbow on Pong, `--preset {}`: time outside the network and the emulator"
    return {label.format(name): f"{overhead(name, 200):.1%}" for name in ("atari", "atari-100k")}


def bfloat16() -> dict[str, str]:
    def seconds(bfloat16: bool) -> float:
        short: Any = dict(total_timesteps=500, learning_starts=20, eval_episodes=0, device="cpu")
        args = rainbow.Args(env_id="ALE/Pong-v5", bfloat16=bfloat16, **short)
        return rainbow.train(args)["train_seconds"]

    label = "Rainbow on Pong, timesteps a second against `--no-bfloat16`"
    return {label: spread([seconds(False) / seconds(True) for _ in range(3)])}


def round_trip() -> dict[str, str]:
    box, two = {"type": "Box", "shape": [4]}, {"type": "Discrete", "n": 2}
    with closing(external_env.ExternalEnv(box, two, port=0)) as env:
        connection = http.client.HTTPConnection("127.0.0.1", env.server.server_address[1])

        def post(route: str, body: dict[str, Any]) -> dict[str, Any]:
            connection.request(
                "POST", route, json.dumps(body), {"Content-Type": "application/json"}
            )
            return json.load(connection.getresponse())

        def simulate() -> float:
            body = post("/start_episode", {}) | {"observation": [0.1, 0.2, 0.3, 0.4]}
            times = [seconds_of(post, "/get_action", body) for _ in range(2000)]
            post("/end_episode", body)
            return statistics.median(times)

        with ThreadPoolExecutor() as pool:
            median = pool.submit(simulate)
            env.reset()
            while not env.step(0)[2]:
                pass
    return {
        "`/get_action` round trip, the Python client included": f"{median.result() * 1e3:.2f} ms"
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
