"""Tasks in which not every step is a transition."""

import signal
from types import SimpleNamespace

import gymnasium as gym
import numpy as np

import probes

EVENTS = ["on"] * 8 + ["pending"] * 3 + ["terminated", "truncated", "life lost", "discarded"]


class Eventful(gym.Env):
    """Ends, loses lives and outcomes, and keeps the agent waiting, all at random.

    It appends each episode to `episodes`, as a list of the transitions that really happened, and
    sends Ctrl-C when they hold `stop_at` in all.
    """

    observation_space = probes.LINE

    def __init__(self, episodes, action_space, stop_at=None):
        self.episodes, self.action_space, self.stop_at = episodes, action_space, stop_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes.append([])
        self.episode, self.lives = self.episodes[-1], 100
        self.observation = self.held = None
        return self.nothing() if self.np_random.random() < 0.3 else self.something()

    def nothing(self):
        info = {"discard_step": True, "action_mask": np.zeros(3, bool), "lives": self.lives}
        return np.float32([np.nan]), info

    def something(self):
        self.observation = np.float32(self.np_random.normal(size=1))
        self.mask = self.np_random.permutation([True, False, self.np_random.random() < 0.5])
        return self.observation, {"action_mask": self.mask, "lives": self.lives}

    def step(self, action):
        if self.observation is None:  # the episode's first observation was late
            observation, info = self.something()
            return observation, 0.0, False, False, info
        if self.held is None:
            self.held = np.copy(action)
        event = self.np_random.choice(EVENTS)
        if event in ("pending", "discarded"):
            observation, info = self.nothing()
            return observation, np.nan, False, event == "discarded", info
        step = SimpleNamespace(observation=self.observation, mask=self.mask, action=self.held)
        self.held = None
        self.lives -= event == "life lost"
        step.next_observation, info = self.something()
        step.next_mask, step.event = self.mask, event
        step.reward = float(self.np_random.integers(-5, 6))
        self.episode.append(step)
        if sum(map(len, self.episodes)) == self.stop_at:
            signal.raise_signal(signal.SIGINT)
        return step.next_observation, step.reward, event == "terminated", event == "truncated", info


class Lossy(probes.Probe):
    """Loses the outcome of each episode's fourth step, and gives `junk` in its place."""

    def __init__(self, actions, junk, terminates):
        super().__init__(actions)
        self.junk, self.terminates = junk, terminates

    def step(self, action):
        outcome = super().step(action)
        lost = np.float32([self.junk]), self.junk, self.terminates, True, {"discard_step": True}
        return lost if self.count == 4 else outcome


gym.register("Lossy-v0", Lossy)
