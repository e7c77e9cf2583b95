"""Plays an environment at random, and keeps what onefile-rl-check looks at."""

import copy
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ppo_recurrent import ActionMap, Args, Layout, leaves, read_mask

LONGEST = 10_000  # steps in an episode, as the scripts' --eval-max-steps


class Refused(Exception):
    """The environment gave something that would stop a run."""


@dataclass
class Episode:
    features: list[np.ndarray] = field(default_factory=list)  # of each observation, the first too
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated

    def matches(self, other: "Episode") -> bool:
        return self.rewards == other.rewards and np.array_equal(self.features, other.features)


class Player:
    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.layout = Layout(env.observation_space, Args(convolutions="none"))
        self.action_map = ActionMap(env.action_space)
        self.action_space: Any = copy.deepcopy(env.action_space)
        self.action_space.seed(0)
        self.random = np.random.default_rng(0)
        # At most this many features are kept, evenly spaced, so that images fit in memory.
        self.kept = np.unique(np.linspace(0, self.layout.size - 1, 512).astype(int))
        self.has_masks = False
        self.outside: Any = None  # the first observation that was not in its space
        self.reuses_array = False
        self.step_seconds = 0.0
        self.steps = 0

    def play(self, seed: int, deadline: float, actions: Iterable | None = None) -> Episode:
        """One episode, of these actions or else of random ones."""
        outcome: Any = self.env.reset(seed=seed)
        if not (isinstance(outcome, tuple | list) and isinstance(outcome[-1], dict | None)):
            raise Refused("The environment's reset must return `observation, info`.")
        observation, info = outcome
        episode = Episode([self.read(observation)])
        for action in [None] * LONGEST if actions is None else actions:
            if action is None:
                action = self.draw(info or {})
            before, started = observation, time.perf_counter()
            observation, reward, terminated, truncated, info = self.env.step(action)
            self.step_seconds += time.perf_counter() - started
            self.steps += 1
            episode.actions.append(action)
            episode.rewards.append(float(np.asarray(reward).item()))
            episode.features.append(self.read(observation))
            episode.terminated, episode.truncated = bool(terminated), bool(truncated)
            if not abs(episode.rewards[-1]) < 3e38:  # the most that float32 holds
                raise Refused(f"Non-finite reward, on step {len(episode.rewards)} of an episode.")
            if not np.array_equal(episode.features[-2], self.read(before)):
                self.reuses_array = True
            if episode.ended or time.monotonic() > deadline:
                break
        return episode

    def draw(self, info: dict[str, Any]) -> Any:
        choices = self.action_map.choices
        if info.get("action_mask") is None or not choices:
            return self.action_space.sample()
        self.has_masks = True
        parts = np.split(read_mask(info["action_mask"], choices), np.cumsum(choices)[:-1])
        indices = [self.random.choice(np.flatnonzero(part)) for part in parts]
        numbers = self.random.uniform(-1, 1, self.action_map.size)
        batch = self.action_map.to_env(np.concatenate([numbers, indices])[None])
        batch_space = gym.vector.utils.batch_space(self.action_space, 1)
        return next(iter(gym.vector.utils.iterate(batch_space, batch)))

    def read(self, observation: Any) -> np.ndarray:
        features = self.layout.flatten(observation)
        space = self.layout.space
        for part, value in zip(self.layout.parts, leaves(space, observation), strict=True):
            if self.outside is None and isinstance(part, spaces.Box):
                array = np.reshape(value, part.shape).astype(part.dtype)
                beyond = (array < part.low) | (array > part.high)
                if beyond.any():
                    self.outside = (array[beyond][0], part)
        return features[self.kept]
