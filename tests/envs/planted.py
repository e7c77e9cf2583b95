"""A small environment with one planted fault, for onefile-rl-check to name."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Planted(gym.Env):
    """A point is pushed about for 20 steps. `fault` names the one thing that is wrong."""

    observation_space, action_space = spaces.Box(-1e7, 1e7, (3,)), spaces.Box(-1, 1, (2,))

    def __init__(self, fault=None):
        self.fault, self.array = fault, np.zeros(3, np.float32)
        self.last_seed = None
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
        if self.fault == "last seed":
            seed = self.last_seed = self.last_seed if seed is None else seed
        super().reset(seed=(seed or 0) if self.fault == "seed 0" else seed)
        self.point, self.steps = self.np_random.normal(size=2), 0
        return self.observe(), {}

    def step(self, action):
        if self.fault == "edits action":
            action *= 0.5
        self.point = self.point + action * {"idle": 0, "half idle": [1, 0]}.get(self.fault, 1)
        self.steps += 1
        observation, reward, over = self.observe(), -abs(self.point).sum(), self.steps == 20
        match self.fault:
            case "limit" | "clock":
                return observation, reward, over, False, {}
            case "limit and falls":
                return observation, reward, over or bool(reward < -4), over, {}
            case "swapped":
                over = over or bool(reward < -3)
            case "vector reward":
                reward = -abs(self.point)
            case "None at the end" if over:
                observation = None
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


class Wall(gym.Env):
    """At step 50 there is a wall, which only those who have climbed all the way get over."""

    observation_space, action_space = spaces.Box(-99, 99, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height = self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        self.height += 2 * int(action) - 1
        hits = self.steps == 50 and self.height < 45
        return np.float32([self.height]), 1.0 - hits, hits, self.steps == 90, {}


class Needle(gym.Env):
    """One action in 1,000 pays, and one reading is past its bound by rounding."""

    observation_space, action_space = spaces.Box(0, 1, (1,), float), spaces.Discrete(1000)

    def observe(self):
        return np.array([self.np_random.choice([0.5, 1.0000000000000002])])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action == 777), True, False, {}


gym.register("Planted-v0", Planted)
