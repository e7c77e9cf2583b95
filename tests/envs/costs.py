"""Tasks that report a cost in `info`, beside their reward."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from probes import Probe


class Costly(Probe):
    """A positive action costs 0.5, and any other the integer 0."""

    def step(self, action):
        *outcome, info = super().step(action)
        positive = bool(np.sum(action) > 0)
        return *outcome, info | {"positive": positive, "cost": 0.5 if positive else 0}


class Throttle(gym.Env):
    """Five steps. More throttle pays more, but ever less so, and all of it is a cost."""

    observation_space, action_space = spaces.Box(0, 5, (1,)), spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return [0], {}

    def step(self, action):
        self.steps += 1
        reward = 2.5 * action[0] - action[0] ** 2
        return [self.steps], reward, self.steps == 5, False, {"cost": action[0]}


gym.register("Costly-v0", Costly)
