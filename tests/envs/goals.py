"""A goal environment, in the form that Gymnasium-Robotics has."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Reach(gym.Env):
    """A point has five steps to land on a goal that random actions seldom find."""

    point = spaces.Box(-5, 5, (2,))
    observation_space = spaces.Dict(achieved_goal=point, desired_goal=point)
    action_space = spaces.Box(-1, 1, (2,))
    info = {}  # of a reset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal, self.count = np.zeros(2), self.np_random.uniform(-2, 2, 2), 0
        return {"achieved_goal": self.position, "desired_goal": self.goal}, self.info

    def step(self, action):
        self.position, self.count = self.position + action, self.count + 1
        observation = {"achieved_goal": self.position, "desired_goal": self.goal}
        outcome = (self.position, self.goal, {})
        ends = self.compute_terminated(*outcome), self.count == 5
        return observation, self.compute_reward(*outcome), *ends, {}

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < 0.1)
