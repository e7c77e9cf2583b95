"""Environments whose scores, infos and observations a test decides. They extend the probe."""

import threading

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from probes import Probe


class Paid(Probe):
    """Pays `wage`, whatever the action, so that a test can set each evaluation's score."""

    wage = 0.0

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.wage, *rest


class Reporting(Probe):
    """Has numbers of every kind in its info, and things that are none."""

    def step(self, action):
        *rest, _ = super().step(action)
        numbers = dict(steps=len(self.seen), cost=0.5, single=np.float32(1.5), byte=np.uint8(7))
        numbers |= dict(flag=True, numpy_flag=np.False_)
        others = dict(word="3", row=np.ones(2), nested={"x": 1}, none=None, lock=threading.Lock())
        return *rest, numbers | others | ({"early": 1} if self.count == 1 else {})


class Goal(Probe):
    """Claims success in mid-episode, and ends in it only in its episodes 1, 2, 3 and 5."""

    def step(self, action):
        *rest, _ = super().step(action)
        success = self.count < self.length or len(self.draws) in (1, 2, 3, 5)
        return *rest, {"is_success": np.float32(success)}


def far(random):
    return random.normal([30_000, -500, 0, 7], [100, 5, 0.001, 1]).astype(np.float32)


def picture(random):
    """Blocks of colour, 12 by 15, which look different when they are read in the wrong order."""
    return random.integers(256, size=(2, 3, 3), dtype=np.uint8).repeat(6, 0).repeat(5, 1)


SIGHTS = {
    "far from 0": (spaces.Box(-np.inf, np.inf, (4,)), far),
    "float64 table": (
        spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
        lambda random: far(random).reshape(2, 2).astype(np.float64),
    ),
    "channels last": (spaces.Box(0, 255, (12, 15, 3), np.uint8), picture),
    "channels first": (
        spaces.Box(0, 255, (3, 12, 15), np.uint8),
        lambda random: picture(random).transpose(2, 0, 1),
    ),
    "discrete": (spaces.Discrete(9, start=-3), lambda random: random.integers(-3, 6)),
    "multi-discrete": (
        spaces.MultiDiscrete([3, 4], start=[-1, 2]),
        lambda random: random.integers([-1, 2], [2, 6]),
    ),
}
SIGHTS["camera and gauges"] = (
    spaces.Dict(camera=SIGHTS["channels last"][0], gauges=SIGHTS["far from 0"][0]),
    lambda random: {"camera": picture(random), "gauges": far(random)},
)


class Seeing(Probe):
    """Observes one of SIGHTS at random."""

    def __init__(self, sight, **rest):
        super().__init__(**rest)
        self.observation_space, draw = SIGHTS[sight]
        self.observe = lambda env: draw(env.np_random)


for kind in (Paid, Reporting, Goal, Seeing):
    gym.register(f"{kind.__name__}-v0", kind)
