"""Tasks that forbid some actions, by info["action_mask"]."""

import math

import gymnasium as gym
import numpy as np

import probes
from dials import SPACES


def allowed(count, choices):
    """For each part, two choices that move on with each step."""
    return [np.isin(np.arange(n), [count % n, (count + 2) % n]) for n in choices]


class Masked(probes.Probe):
    """Fails on an action that `allowed` forbids. From step `empty_at` on, part 0 has none."""

    def __init__(self, space="five", form="joined", empty_at=math.inf, **rest):
        super().__init__(**rest)
        self.action_space, self.form, self.empty_at = SPACES[space], form, empty_at
        self.choices = [5] if space == "five" else self.action_space.nvec.ravel()
        self.reused = np.zeros(sum(self.choices), bool)

    def info(self):
        parts = allowed(self.count, self.choices)
        parts[0] &= self.count < self.empty_at
        self.reused[:] = np.concatenate(parts)
        forms = {
            "joined": self.reused.astype(np.int8),
            "reused": self.reused,
            "parts": tuple(parts),
            "lists": [part.tolist() for part in parts],
            "short": self.reused[1:],
        }
        return {"action_mask": forms[self.form]}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def step(self, action):
        chosen = np.ravel(action - self.action_space.start)
        for choice, mask in zip(chosen, allowed(self.count, self.choices), strict=True):
            assert mask[choice], f"{action} is masked at step {self.count}"
        return *super().step(action)[:4], self.info()


class Gate(probes.Probe):
    """Pays 1 for its first step alone, and forbids action 0 only after step `at`."""

    def __init__(self, at, **rest):
        super().__init__("from -1", **rest)
        self.at = at

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": [1, 1, 1]}

    def step(self, action):
        observation, _, *flags, _ = super().step(action)
        mask = [int(self.count != self.at), 1, 1]
        return observation, float(self.count == 1), *flags, {"action_mask": mask}


for kind in (Masked, Gate):
    gym.register(f"{kind.__name__}-v0", kind)
