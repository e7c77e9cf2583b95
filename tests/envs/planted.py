"""A small environment with one planted fault, for onefile-rl-check to name."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Planted(gym.Env):
    """A point is pushed about for 20 steps. `fault` names the one thing that is wrong."""

    observation_space, action_space = spaces.Box(-1e7, 1e7, (3,)), spaces.Box(-1, 1, (2,))

    def __init__(self, fault=None):
        self.fault, self.array = fault, np.zeros(3, np.float32)
        if fault == "outside":
            self.observation_space = spaces.Box(-0.5, 0.5, (3,))

    def observe(self):
        observation = self.array if self.fault == "reused" else self.array.copy()
        random = np.random if self.fault == "unseeded" else self.np_random
        observation[:] = [*self.point, random.random()]
        if self.fault == "constant":
            observation[2] = 1
        if self.fault == "outlier" and self.np_random.random() < 0.02:
            observation[2] = 1e6
        if self.fault == "clock":
            observation[2] = self.steps
        return observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.steps = self.np_random.normal(size=2), 0
        return self.observe(), {}

    def step(self, action):
        self.point = self.point + action * {"idle": 0, "half idle": [1, 0]}.get(self.fault, 1)
        self.steps += 1
        observation, reward, over = self.observe(), -abs(self.point).sum(), self.steps == 20
        match self.fault:
            case "limit" | "clock":
                return observation, reward, over, False, {}
            case "limit and falls":
                return observation, reward, over or bool(reward < -4), over, {}
            case "endless":
                over = False
            case "same reward":
                reward = 0
            case "rare reward":
                reward = float(self.np_random.random() < 0.001)
            case "NaN reward" if over:
                reward = np.nan
            case "NaN observation" if over:
                observation[0] = np.nan
            case "misshapen" if over:
                observation = observation[:2]
            case "raises" if over:
                raise ZeroDivisionError
        return observation, reward, False, over, {}


gym.register("Planted-v0", Planted)
