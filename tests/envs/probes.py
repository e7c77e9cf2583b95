"""Small environments whose true values are known. `--env-id probes:Probe-v0` finds them."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

opened = []  # every probe made in this process, in order


class Probe(gym.Env):
    """Observes its step count and pays 1 a step, for ever. Each argument changes one thing.

    `lengths` and `rewards` go round the probes in the order in which they are made.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(
        self,
        actions="box",
        observations="count",
        lengths=(None,),
        rewards=(1.0,),
        both_flags=False,
        pays_for_action=False,
        fault=None,
        fault_at=0,
        marker=None,
        render_mode=None,
    ):
        self.action_space = ACTIONS[actions]()
        self.observation_space, self.observe = OBSERVATIONS[observations]
        self.length = lengths[len(opened) % len(lengths)]
        self.reward = rewards[len(opened) % len(rewards)]
        self.both_flags, self.pays_for_action = both_flags, pays_for_action
        self.fault, self.fault_at, self.marker = fault, fault_at, marker
        self.render_mode, self.array = render_mode, np.zeros(1, np.float32)
        self.seen, self.draws, self.closed = [], [], False
        self.open_beside = sum(not probe.closed for probe in opened)
        opened.append(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        self.draws.append(self.np_random.random())
        if self.fault == "stop at reset" and len(self.seen) == self.fault_at:
            os.kill(os.getpid(), signal.SIGINT)
        return self.observe(self), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.seen.append(action)
        self.count += 1
        observation, reward = self.observe(self), self.reward
        if self.pays_for_action:
            reward = float(np.sum(action))
        terminated = self.count == self.length
        match self.fault if len(self.seen) == self.fault_at else None:
            case "reward":
                reward = np.nan
            case "observation":
                observation = np.array([np.inf])
            case "raise":
                raise ZeroDivisionError("the user's own bug")
            case "discard":
                return observation + 50, 1e6, False, True, {"discard_step": True}
            case "hang":
                Path(self.marker).touch()
                # Python misses a signal that lands just before a sleep, until that sleep ends.
                for _ in range(6000):
                    time.sleep(0.1)
        return observation, reward, terminated, terminated and self.both_flags, {}

    def render(self):
        return np.full((10, 10, 3), (1 + self.count % 4) / 4)  # floats, as MinAtar gives

    def close(self):
        self.closed = True


RANDOM = {"observations": "random", "lengths": [5], "pays_for_action": True}  # all seeds matter


def reused(env):
    env.array[0] = env.count
    return env.array


def nested(env):
    parts = (np.array([1, env.count % 2], np.int8), np.array([env.count % 2, 3]))
    return {"z": np.array([[env.count, 0.5]]), "a": env.count % 3 - 1, "m": parts}


def picture(env):
    return (np.arange(12 * 14 * 3).reshape(12, 14, 3) + env.count).astype(np.uint8)


def thumbnail(env):
    return (np.arange(4 * 5 * 3).reshape(4, 5, 3) ** 2 + 37 * env.count).astype(np.uint8)


THUMBNAIL = spaces.Box(0, 255, (4, 5, 3), np.uint8)
LINE = spaces.Box(-np.inf, np.inf, (1,))
NESTED = spaces.Dict(
    [
        ("z", spaces.Box(-np.inf, np.inf, (1, 2), np.float64)),
        ("a", spaces.Discrete(3, start=-1)),
        ("m", spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 2], start=[0, 2])])),
    ]
)
OBSERVATIONS = {
    "count": (LINE, lambda env: np.array([env.count], np.float32)),
    "constant": (LINE, lambda env: np.ones(1, np.float32)),
    "reused": (LINE, reused),
    "list": (LINE, lambda env: [env.count]),
    "float64": (spaces.Box(-np.inf, np.inf, (1,), np.float64), lambda e: np.array([e.count * 1.0])),
    "random": (LINE, lambda env: env.np_random.normal(size=1)),
    "near 1000": (LINE, lambda env: env.np_random.normal(1000, 100, size=1)),
    "wrong size": (LINE, lambda env: np.zeros(2)),
    "nested": (NESTED, nested),
    "sequence": (spaces.Sequence(LINE), lambda env: ()),
    "picture": (spaces.Box(0, 255, (12, 14, 3), np.uint8), picture),
    "picture, channels first": (
        spaces.Box(0, 255, (3, 12, 14), np.uint8),
        lambda env: picture(env).transpose(2, 0, 1),
    ),
    "thumbnail": (THUMBNAIL, thumbnail),
    "thumbnail and count": (
        spaces.Dict(view=THUMBNAIL, count=LINE),
        lambda env: {"view": thumbnail(env), "count": np.float32([env.count])},
    ),
}


def box(low, high, dtype=np.float32):
    return lambda: spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


ACTIONS = {
    "box": box([-1], [1]),
    "narrow": box([-0.4], [0.4]),
    "offset": box([0, 10], [1, 20]),
    "uneven": box([0, -0.1], [5, 0.1]),
    "float64": box([[-1, -1]], [[1, 1]], np.float64),
    "unbounded": box([-np.inf], [np.inf]),
    "half-bounded": box([0], [np.inf]),
    "discrete": lambda: spaces.Discrete(2),
    "from -1": lambda: spaces.Discrete(3, start=-1),
}


class Lives(gym.Env):
    """Three lives of two steps each. Losing one pays 10."""

    observation_space, action_space = LINE, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1), {"lives": 3}

    def step(self, action):
        self.count += 1
        reward, lives = 10 * (self.count % 2 == 0), 3 - self.count // 2
        return np.array([self.count]), reward, lives == 0, False, {"lives": lives}


class ShortOrLong(Probe):
    """Episodes of 1 and of 100 steps, in turn."""

    def reset(self, *, seed=None, options=None):
        self.length = 100 if len(self.draws) % 2 else 1
        return super().reset(seed=seed)


class TwoStates(Probe):
    """Observes 0 and 1 in turn, for ever. Leaving 1 pays 3, and leaving 0 pays nothing."""

    def step(self, action):
        count, _, *rest = super().step(action)
        return count % 2, 3.0 * (self.count % 2 == 0), *rest


for kind in (Probe, Lives, ShortOrLong, TwoStates):
    gym.register(f"{kind.__name__}-v0", kind)
