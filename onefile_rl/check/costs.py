"""About how long a script's default budget would take, and how much memory a replay would."""

import io
import time
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from .random_play import Player


class StandIn(gym.Env):
    """It has the task's spaces, takes no time, and notes when it is stepped."""

    def __init__(self, player: Player, times: list[float]) -> None:
        self.observation_space = player.observation_space
        self.action_space = player.action_space
        self.observation, mask = player.example
        self.info = {"action_mask": mask} if player.has_masks else {}
        self.times = times

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        return self.observation, self.info

    def step(self, action: Any) -> tuple:
        self.times.append(time.perf_counter())
        return self.observation, float(len(self.times) % 3), False, False, self.info


def defaults(script: Any, player: Player, env_id: str | None) -> Any:
    given: dict[str, Any] = {"env_id": env_id} if env_id else {}  # which chooses a game's preset
    if player.has_masks:
        given["action_masks"] = True
    return script.Args(**given)


def seconds_to_learn(script: Any, args: Any, player: Player) -> float:
    """For each timestep, by a short run at the same work for each."""
    # The scales are measured too seldom to count, but in so short a run they would.
    short: dict[str, Any] = dict(norm_reward=False, eval_episodes=0)
    if hasattr(script, "Rollout"):
        period = 2 * args.num_steps // args.num_minibatches
        short |= dict(num_steps=period, num_minibatches=2, target_kl=None)
    else:
        period = 32
        short |= dict(learning_starts=period // 2, buffer_size=1000)
    times: list[float] = []
    with TemporaryDirectory() as folder, ExitStack() as stack, redirect_stdout(io.StringIO()):
        # The caller keeps its own random numbers and threads.
        stack.enter_context(script.fixed_randomness("cpu"))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        args = replace(args, total_timesteps=3 * period, run_dir=folder, **short)
        script.train(args, make_env=lambda: StandIn(player, times))
    return (times[2 * period + period // 2] - times[period + period // 2]) / period


def replay_bytes(script: Any, args: Any, player: Player) -> float:
    """For each transition."""
    task = script.Task(args, player.observation_space, player.action_space)
    task.count = 1
    replay = script.Replay(replace(args, buffer_size=100), task)
    columns = replay.columns if script.ALGORITHM == "sac" else vars(replay)
    return sum(x.nbytes for x in columns.values() if isinstance(x, np.ndarray)) / 100


def duration(seconds: float) -> str:
    for name, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {name}"
    return f"{seconds:.0f} seconds"


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def costs(name: str, player: Player, env_id: str | None) -> str:
    script = import_module(name)
    args = defaults(script, player, env_id)
    stepping = player.step_seconds / player.steps
    each = stepping + seconds_to_learn(script, args, player)
    text = f"Here, {name}.py's {args.total_timesteps:,} timesteps would take about "
    text += (
        f"{duration(each * args.total_timesteps)}, {stepping / each:.0%} of it in the environment."
    )
    if stepping > 0.001 and args.num_envs > 1:
        text += " onefile-rl-workers spreads that over the cores."
    off_policy = "rainbow" if isinstance(player.action_space, spaces.Discrete) else "sac"
    script = import_module(off_policy)
    try:
        args = defaults(script, player, env_id)
        each = replay_bytes(script, args, player)
    except (script.RunError, TypeError):  # it does not take these actions, or their masks
        return text
    held = min(args.buffer_size, args.total_timesteps)
    text += f" {off_policy}.py's replay would take {size(each * held)}"
    if held < args.buffer_size:
        text += f" on its own budget, and {size(each * args.buffer_size)} with all its "
        text += f"{args.buffer_size:,} places filled"
    return text + "."
