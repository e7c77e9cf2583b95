"""Plays an environment at random, and keeps what onefile-rl-check looks at."""

import copy
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from ..spaces import choices_in, parts_of
from . import contract
from .contract import Refused

LONGEST = 10_000  # steps in an episode, as the scripts' --eval-max-steps


@dataclass
class Episode:
    features: list[np.ndarray] = field(default_factory=list)  # of each observation, the first too
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    is_lost: bool = False  # its last step was discarded

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated

    def matches(self, other: "Episode") -> bool:
        return self.rewards == other.rewards and np.array_equal(self.features, other.features)


class Player:
    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.observation_space, action_space = contract.read_spaces(env)
        self.parts = parts_of(self.observation_space)
        self.widths = list(map(spaces.flatdim, self.parts))
        self.choices = choices_in(action_space)
        self.action_space = copy.deepcopy(action_space)
        self.action_space.seed(0)
        self.random = np.random.default_rng(0)
        # At most this many features are kept, evenly spaced, so that images fit in memory.
        self.kept = np.unique(np.linspace(0, sum(self.widths) - 1, 512).astype(int))
        self.infos = contract.InfoBatch()
        self.has_masks: bool | None = None  # until the first reset
        self.outside: Any = None  # the first observation that was not in its space
        self.reuses_array = False
        self.edits_action = False
        self.example: tuple = ()  # an observation and any mask, as `reset` gave them
        self.step_seconds = 0.0
        self.steps = 0

    def play_alike(self, seed: int | None, deadline: float, steps: int) -> Episode:
        """The start of an episode, with random actions that are drawn alike at each call."""
        self.action_space.seed(0)
        self.random = np.random.default_rng(0)
        return self.play(seed, deadline, [None] * steps)

    def play(self, seed: int | None, deadline: float, actions: Iterable | None = None) -> Episode:
        """One episode, of these actions. Each None, or no list at all, is a random one."""
        observation, info = contract.reset(self.env, seed)
        self.example = self.example or copy.deepcopy((observation, info.get("action_mask")))
        self.infos.add(info)
        episode = Episode([self.read(observation)])
        allowed = self.allowed_by(info)
        for action in [None] * LONGEST if actions is None else actions:
            if action is None:
                action = self.draw(allowed)
            given = copy.deepcopy(action)  # so that a replay has the action as it was
            before, started = observation, time.perf_counter()
            outcome = contract.step(self.env, given)
            self.step_seconds += time.perf_counter() - started
            self.edits_action |= not data_equivalence(given, action, exact=True)
            self.steps += 1
            observation, reward, episode.terminated, episode.truncated, info = outcome
            self.infos.add(info)
            episode.actions.append(action)
            if info.get("discard_step"):  # it is batched, but its numbers are never read
                contract.read_observation(self.observation_space, observation)
                episode.rewards.append(0.0)
                episode.features.append(episode.features[-1])
                episode.terminated, episode.truncated, episode.is_lost = False, True, True
                break
            episode.rewards.append(reward)
            episode.features.append(self.read(observation))
            if not abs(reward) < 3e38:  # the most that float32 holds
                raise Refused(f"Non-finite reward, on step {len(episode.rewards)} of an episode.")
            if not np.array_equal(episode.features[-2], self.read(before)):
                self.reuses_array = True
            if not episode.terminated:  # at a time limit too, where a value is bootstrapped
                allowed = self.allowed_by(info)
            if episode.ended or time.monotonic() > deadline:
                break
        return episode

    def allowed_by(self, info: Mapping) -> list[np.ndarray] | None:
        has_mask = bool(self.choices) and info.get("action_mask") is not None
        if self.has_masks not in (None, has_mask):
            raise Refused(
                'Only some observations come with an info["action_mask"]. For --action-masks, '
                "return it from reset, and from every step that is not terminal."
            )
        self.has_masks = has_mask
        return contract.read_mask(info["action_mask"], self.choices) if has_mask else None

    def draw(self, allowed: list[np.ndarray] | None) -> Any:
        if allowed is None:
            return self.action_space.sample()
        return action_with(self.action_space, map(self.random.choice, allowed))

    def read(self, observation: Any) -> np.ndarray:
        values = contract.read_observation(self.observation_space, observation)
        with np.errstate(over="ignore"):
            flat: Any = list(map(spaces.flatten, self.parts, values))
            features = np.concatenate(flat, dtype=np.float32)
        if not np.isfinite(features).all():
            index = np.isfinite(features).argmin()
            raise Refused(f"Non-finite observation: feature {index} is {features[index]}.")
        for part, value in zip(self.parts, values):
            if self.outside is None and isinstance(part, spaces.Box):
                beyond = (value < part.low) | (value > part.high)
                if beyond.any():
                    beyond &= ~np.isclose(value, value.clip(part.low, part.high))  # by rounding
                if beyond.any():
                    self.outside = (value[beyond][0], part)
        return features[self.kept]


def action_with(space: Any, indices: Iterator) -> Any:
    """An action that makes these choices. Any Box in it is drawn at random."""
    if isinstance(space, spaces.Dict):
        return {key: action_with(part, indices) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(action_with(part, indices) for part in space)
    if isinstance(space, spaces.Box):
        return space.sample()
    chosen = np.reshape([next(indices) for _ in choices_in(space)], space.shape)
    return (chosen + getattr(space, "start", 0)).astype(space.dtype)
