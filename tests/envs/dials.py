"""Tasks whose actions have several discrete parts."""

import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import probes

SPACES = {
    "five": spaces.Discrete(5, start=-1),
    "dials": spaces.MultiDiscrete([12, 3], start=[0, -1]),
    "wide": spaces.MultiDiscrete([250, 11]),
    "table": spaces.MultiDiscrete([[3, 4], [5, 3]], np.int16, start=[[0, 7], [-2, 1]]),
    "switches": spaces.MultiBinary(3),
    "panel": spaces.MultiBinary([2, 3]),
    "pair": spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)]),
    "named": spaces.Dict(gear=spaces.Discrete(3, start=1), lamps=spaces.MultiBinary(2)),
}


class Dials(probes.Probe):
    """Episodes of one step, in which each part of the action pays 1 for its `best` setting."""

    def __init__(self, space, best, stop_at=None):
        super().__init__(observations="constant", lengths=[1])
        self.action_space, self.best, self.stop_at = SPACES[space], best, stop_at

    def step(self, action):
        observation, _, *rest = super().step(action)
        if len(self.seen) == self.stop_at and self is probes.opened[0]:
            signal.raise_signal(signal.SIGINT)
        pairs = [(action, self.best)]
        if isinstance(action, dict):
            pairs = [(action[key], self.best[key]) for key in action]
        return observation, float(sum(np.sum(np.equal(*pair)) for pair in pairs)), *rest


gym.register("Dials-v0", Dials)
