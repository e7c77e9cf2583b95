"""A task that needs memory."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Recall(gym.Env):
    """Shows a cue on the first step only, and pays up to 1 for the matching action five later."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = int(self.np_random.integers(2)), 0
        return [2 * self.cue - 1, 0], {}

    def step(self, action):
        self.count += 1
        if isinstance(action, dict):
            right = action["gear"] == 2 * self.cue - 1 and (action["throttle"][0] < 2) == self.cue
        else:
            right = (np.sum(action) > 0) == self.cue
        return [0, self.count / 6], float(right and self.count == 6), self.count == 6, False, {}
