"""Looks for faults in an environment, by under a minute of random play.

onefile-rl-check my_env:Inventory-v0
"""

import json
import shlex
import sys
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium import spaces

from ppo_recurrent import HIDDEN_VELOCITIES

from ..scripts import ToolError
from ..spaces import is_bounded, parts_of
from . import findings
from .building import build
from .contract import Refused
from .costs import costs
from .findings import Finding
from .random_play import Episode, Player

STEPS = 20_000  # are enough, if the time allows so many
LOGGED = "info['onefile_rl/action_taken']"  # which PPO refuses


@dataclass
class Report:
    findings: list[Finding]
    summary: str = ""
    command: str = ""  # to train with
    costs: str = ""  # of that command, in time and memory

    @property
    def passed(self) -> bool:
        return not any(finding.is_fault for finding in self.findings)

    def __str__(self) -> str:
        paragraphs = []
        for finding in sorted(self.findings, key=lambda finding: not finding.is_fault):
            text = f"{'FAULT' if finding.is_fault else 'note'}: {finding.text} {finding.remedy}"
            paragraphs.append(textwrap.fill(text, 100, subsequent_indent="  "))
        paragraphs = paragraphs or ["No fault was found."]
        paragraphs += [textwrap.fill(text, 100) for text in (self.summary, self.costs) if text]
        if self.passed:
            paragraphs.append(f"To train: {self.command}")
        return "\n\n".join(paragraphs)


def check(
    env_id: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    make_env: Callable[[], gym.Env] | None = None,
    seconds: float = 40,
) -> Report:
    """Print a report on an id, or on what `make_env()` builds, and give it.

    An exception from the environment is let through, with its traceback.
    """
    if not (env_id or make_env):
        raise ToolError("Give an id, or make_env=.")
    if not seconds > 0:
        raise ToolError(f"--seconds must be above 0, not {seconds}.")
    env: Any = make_env() if make_env else build(str(env_id), env_kwargs or {})
    if not isinstance(env, gym.Env):
        if isinstance(env, gym.vector.VectorEnv):
            env.close()
        raise ToolError(f"This checks one gymnasium.Env, and not {type(env).__name__}.")
    with env:
        try:
            player = Player(env)
            report, episodes = examine(player, seconds)
            script = script_for(player, episodes)
            if env_id in HIDDEN_VELOCITIES:  # which only that script has
                script = "ppo_recurrent"
            report.command = command_for(script, player, None if make_env else env_id, env_kwargs)
            if report.passed:
                report.costs = costs(script, player, None if make_env else env_id)
        except Refused as error:
            remedy = "The scripts would stop here, so put this right first."
            report = Report([Finding(str(error), remedy, is_fault=True)])
    print(report)
    return report


def examine(player: Player, seconds: float) -> tuple[Report, list[Episode]]:
    started = time.monotonic()
    deadline = started + 0.6 * seconds
    episodes: list[Episode] = []
    while not episodes or (player.steps < STEPS and time.monotonic() < deadline):
        episodes.append(player.play(len(episodes), deadline))
    while len(episodes) < 4 and episodes[-1].terminated and time.monotonic() < deadline:
        episodes.append(player.play(len(episodes), deadline))  # enough to show a long time limit
    returns = [sum(episode.rewards) for episode in episodes if episode.ended]
    summary = f"It runs {player.steps / max(player.step_seconds, 1e-9):,.0f} steps a second."
    if returns:
        summary += f" A random policy's return is {np.mean(returns):,.4g} ± {np.std(returns):,.2g}"
        summary += f", over {len(returns):,} episodes."
    found = [
        *findings.endings(player, episodes),
        *findings.observations(player, episodes),
        *findings.rewards(episodes),
        *findings.reseeding(player, started + 0.8 * seconds),
        *findings.repeats(player, episodes, started + seconds),
        *findings.gymnasiums_own(player),
    ]
    return Report(found, summary), episodes


def script_for(player: Player, episodes: list[Episode]) -> str:
    space = player.action_space
    boxes = [part for part in parts_of(space) if isinstance(part, spaces.Box)]
    slow = player.step_seconds / player.steps > 0.002  # then fewer steps matter more than speed
    has_rare_reward = findings.rare_reward(episodes) is not None
    off_policy = slow or has_rare_reward or LOGGED in player.infos.examples
    if boxes and player.choices:
        return "ppo_recurrent"
    if player.choices:
        return "rainbow" if off_policy and isinstance(space, spaces.Discrete) else "ppo_discrete"
    if off_policy and all(is_bounded(box).all() for box in boxes):
        return "sac"
    return "ppo_continuous"


def command_for(
    script: str, player: Player, env_id: str | None, env_kwargs: dict[str, Any] | None
) -> str:
    if env_id is None:
        settings = "action_masks=True" if player.has_masks else ""
        return f"{script}.train({script}.Args({settings}), make_env=make_env)"
    words = ["python", "-m", script, "--env-id", env_id]
    if env_kwargs:
        words += ["--env-kwargs", json.dumps(env_kwargs, default=repr)]
    if player.has_masks:
        words.append("--action-masks")
    return shlex.join(words)


def command(
    env_id: Annotated[str, tyro.conf.arg(metavar="ENV_ID")],
    /,
    env_kwargs: Annotated[str, tyro.conf.arg(metavar="JSON")] = "{}",
    seconds: float = 40,
) -> None:
    """Play an environment at random, and report what looks wrong, and the command to train with.

    It also says about how long that command would take here, and how large a replay would be.

    These are faults, and exit with 1: an exception, a time limit that is also `terminated`, a reset
    that repeats one episode, and whatever would stop a script, such as a non-finite value, an
    observation of the wrong shape or dtype, Gym's old reset or step, a bad action mask, or an
    `info` that cannot be batched.

    These are notes: episodes that all terminate at one step, as at a time limit or a wall, flags
    that look swapped, an episode that never ends, a seed that does not repeat, a reused array, an
    edited action, values outside the space, constant features, outliers, rewards that are constant
    or very rare, actions that change nothing, and what gymnasium's own checker finds.

    Args:
        env_id: a gymnasium id; module:Name-v0 finds module.py in this folder
        env_kwargs: a JSON object passed to gym.make
        seconds: the longest to play for
    """
    try:
        kwargs = json.loads(env_kwargs)
    except ValueError as error:
        raise ToolError(f"--env-kwargs is not JSON: {error}") from error
    if not isinstance(kwargs, dict):
        raise ToolError("""--env-kwargs must be a JSON object, such as '{"g": 9.81}'.""")
    if not check(env_id, kwargs, seconds=seconds).passed:
        sys.exit(1)


def main() -> None:
    try:
        tyro.cli(command)
    except ToolError as error:
        sys.exit(f"error: {error}")
