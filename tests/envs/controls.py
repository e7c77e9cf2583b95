"""An environment whose actions are a Dict or a Tuple of parts."""

import numpy as np
from gymnasium import spaces

from probes import Probe

WHEEL, PEDALS = spaces.Box(10, 20, (1,), np.float64), spaces.Box(-0.1, 0.1, (1, 2))
GEAR, HORN = spaces.Discrete(3, start=-1), spaces.Discrete(2)
BOXES = {  # a space, and its best action
    "Dict": (
        spaces.Dict([("wheel", WHEEL), ("feet", spaces.Tuple([PEDALS]))]),
        {"wheel": [20], "feet": ([[-0.1, 0.1]],)},
    ),
    "Tuple": (spaces.Tuple([PEDALS, WHEEL]), ([[0.1, -0.1]], [10])),
}
DISCRETES = {
    "Dict": (spaces.Dict([("horn", HORN), ("gear", GEAR)]), {"horn": 1, "gear": -1}),
    "Tuple": (spaces.Tuple([spaces.Discrete(3), HORN]), (2, 0)),
}
MIXES = {
    "Dict": (spaces.Dict(wheel=WHEEL, gear=GEAR), {"wheel": [10], "gear": 1}),
    "Tuple": (spaces.Tuple([HORN, PEDALS, GEAR]), (1, [[0.1, -0.1]], -1)),
}


class Controls(Probe):
    """One-step episodes, in which each number of the action pays for being near its best."""

    def __init__(self, space, best):
        super().__init__(observations="constant", lengths=[1])
        self.action_space, self.best = space, best

    def misses(self, action):
        """For each number, from 0 at its best to 1 at the other end of its range."""
        flat = spaces.flatten_space(self.action_space)
        taken, best = (spaces.flatten(self.action_space, x) for x in (action, self.best))
        return np.abs(taken - best) / (flat.high - flat.low)

    def step(self, action):
        assert type(action) is type(self.best)
        observation, _, *rest = super().step(action)  # which checks that it is in the space
        return observation, -5 * self.misses(action).sum(), *rest
