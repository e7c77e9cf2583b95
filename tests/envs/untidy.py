"""Environments as people write them: in their own units, and not quite to gymnasium's contract."""

import os
import random
import tempfile

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from harness import actions_for
from probes import LINE, Probe, opened


def pixels(*shape, high=255, dtype=np.uint8):
    return spaces.Box(0, high, shape, dtype)


def numbers(*pair):
    return spaces.Box(-np.inf, np.inf, (len(pair[0]),)), np.float32(pair)


def marked(space, where, *shades):
    """Two images, which differ only at `where`."""
    pair = np.zeros((2, *space.shape), space.dtype)
    pair[0][where], pair[1][where] = shades
    return space, pair


def camera_and_gauge():
    """The cue is whether the two disagree, so neither says anything alone."""
    camera, views = marked(pixels(5, 5, 3), np.s_[:3], 0, 255)
    gauge, readings = numbers([300], [301.5])
    both = [(0, 0), (0, 1), (1, 1), (1, 0)]
    cues = [{"camera": views[i], "gauge": readings[j]} for i, j in both]
    return spaces.Dict(camera=camera, gauge=gauge), cues


def market():
    """3 assets on 10 days, each with 4 prices and a volume. The cue is one price."""
    tables = np.full((2, 3, 10, 5), 100, np.float32)
    tables[..., 4] = np.linspace(1e6, 5e6, 10)
    tables[:, 1, 5, 2] = 95, 105
    return spaces.Box(0, np.inf, (3, 10, 5)), tables


CUES = {  # a space, and its observations, whose best actions alternate
    "plain": numbers([-1], [1]),
    "price": numbers([30_000], [30_500]),
    "tiny beside huge": numbers([1e-5, -4e6], [2e-5, -4e6]),
    "last row": marked(pixels(38, 38, 1), np.s_[-1], 0, 255),
    "codes": marked(pixels(7, 7, 3), np.s_[1:6, 1:6], 1, 8),
    "camera and gauge": camera_and_gauge(),
    "market": market(),
}


class Cue(Probe):
    """One-step episodes. The observation says which of two actions is best.

    `pays` has the rewards for the worst action and for the best.
    """

    def __init__(self, actions, cue="plain", pays=(-1, 1)):
        super().__init__(actions)
        if actions == "discrete":  # with only two, an untrained policy would often be right
            self.action_space = spaces.Discrete(5)
        (self.observation_space, self.cues), self.pays = CUES[cue], pays

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.integers(len(self.cues))
        return self.cues[self.shown], {}

    def merit(self, shown, action):
        """From 0 for the worst action to 1 for the best."""
        if isinstance(self.action_space, spaces.Discrete):
            return float(action == (3, 1)[shown % 2])
        return (1 + (1, -1)[shown % 2] * action.item()) / 2

    def step(self, action):
        reward = np.interp(self.merit(self.shown, action), (0, 1), self.pays)
        return self.cues[self.shown], reward, True, False, {}


FRAME, COUNTS = pixels(6, 8, 3), spaces.Box(0, 9, (2,), np.int64)
GREY = np.full(FRAME.shape, 128, np.uint8)
SIGHTS = {  # a space, and what is observed in it
    "floats as bytes": (FRAME, np.full(FRAME.shape, 0.25)),
    "grey floats as bytes": (pixels(6, 8), np.eye(6, 8, dtype=np.float32) * 0.5 + 0.5),
    "floats as bytes, in a Dict": (spaces.Dict(view=FRAME), {"view": GREY / 256}),
    "300 as a byte": (FRAME, np.full(FRAME.shape, 300)),
    "channels swapped": (FRAME, GREY.transpose(2, 0, 1)),
    "table transposed": (spaces.Box(0, 1, (2, 5)), np.zeros((5, 2))),
    "-1 of 4": (spaces.Discrete(4), -1),
    "4 of 4": (spaces.Discrete(4), 4),
    "1.5 of 4": (spaces.Discrete(4), 1.5),
    "-1 in a Tuple": (spaces.Tuple([LINE, spaces.Discrete(4)]), ([0], -1)),
    "dial past its end": (spaces.MultiDiscrete([3, 3]), [0, 7]),
    "0.7 as an integer": (COUNTS, np.array([0.7, 2])),
    "0.7 as a bit": (spaces.MultiBinary(2), [0.7, 1]),
    "missing key": (spaces.Dict(speed=LINE), {"sped": [0]}),
    "overshoot": (spaces.Box(-1, 1, (2,)), np.array([1.5, -7])),
    "camera": (pixels(96, 96, 3), np.full((96, 96, 3), 128, np.uint8)),
    "image in a Dict": (spaces.Dict(view=FRAME, speed=LINE), {"view": GREY, "speed": [0]}),
    "image deep inside": (
        spaces.Tuple([LINE, spaces.Dict(view=FRAME)]),
        ([0], {"view": GREY}),
    ),
    "mission text": (
        spaces.Dict(image=FRAME, direction=spaces.Discrete(4), mission=spaces.Text(9)),
        {"image": GREY, "direction": 0, "mission": "go"},
    ),
    "mission space": (  # MiniGrid's is a class of its own, which gymnasium cannot flatten
        spaces.Dict(image=FRAME, direction=spaces.Discrete(4), mission=gym.Space()),
        {"image": GREY, "direction": 0, "mission": "get to the goal"},
    ),
}


class Sight(Probe):
    """Shows one of SIGHTS from step `after` on, and until then something that is in the space."""

    def __init__(self, actions, sight, after=0):
        super().__init__(actions)
        space, shown = SIGHTS[sight]
        self.observation_space = space
        self.observe = lambda env: shown if len(env.seen) >= after else space.sample()


SPELLINGS = {  # of a step's reward, terminated, truncated and info
    "tidy": lambda reward, end: (reward, end, False, {}),
    "0, then True": lambda reward, end: (reward, end or 0, False, {}),
    "integers": lambda reward, end: (int(reward), int(end), 0, {}),
    "floats": lambda reward, end: (np.float32(reward), float(end), 0.0, {}),
    "arrays": lambda reward, end: (np.array([reward]), np.array([end]), np.False_, {}),
    "four values": lambda reward, end: (reward, end, {}),
    "two rewards": lambda reward, end: ([reward, reward], end, False, {}),
    "no reward": lambda reward, end: (None, end, False, {}),
}


class Spelled(Probe):
    def __init__(self, actions, spelling):
        super().__init__(actions, lengths=[3])
        self.spell = SPELLINGS[spelling]

    def step(self, action):
        observation, reward, terminated, *_ = super().step(action)
        return observation, *self.spell(reward, terminated)


class NoSeed(Probe):
    def reset(self):
        return super().reset()


class NoOptions(Probe):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoInfo(Probe):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class PairAndNoInfo(Probe):
    """Its bare observation unpacks as if it were `observation, info`."""

    def reset(self, *, seed=None, options=None):
        return 0.0, 1.0


class GlobalDice(Probe):
    """Observes draws from the global generators, and which process made them."""

    def __init__(self, actions):
        super().__init__(actions)
        self.observation_space = spaces.Box(0, np.inf, (3,))
        self.observe = lambda env: [np.random.rand(), random.random(), os.getpid()]


class Configured(Probe):
    def __init__(self, actions, layout):
        super().__init__(actions)
        self.layout = layout


class Once(Probe):
    """As a simulator with one licence, it cannot be built again after it is closed."""

    def __init__(self, actions):
        if any(probe.closed for probe in opened):
            raise ConnectionError("The simulator has quit.")
        super().__init__(actions, lengths=[3])


class Licensed(Probe):
    """It cannot be built beside another."""

    def __init__(self, actions):
        if opened:
            raise ConnectionError("The licence is in use.")
        super().__init__(actions)


class Wandering(Probe):
    """Works in a scratch folder, which it deletes on closing."""

    def __init__(self, actions):
        super().__init__(actions, lengths=[3])
        self.scratch = tempfile.TemporaryDirectory()
        os.chdir(self.scratch.name)

    def close(self):
        self.scratch.cleanup()


class MixedInfos(Probe):
    """Of two, the first reports a cost of 0, as an int, and the second one of 0.5."""

    def __init__(self, actions):
        super().__init__(actions, rewards=[0, 0.5])

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"cost": self.reward, 7: np.ones(2), "x": None}


for kind in (
    Cue,
    Sight,
    Spelled,
    NoSeed,
    NoOptions,
    NoInfo,
    PairAndNoInfo,
    GlobalDice,
    Configured,
    Once,
    Licensed,
    Wandering,
    MixedInfos,
):
    gym.register(f"{kind.__name__}-v0", kind)


def habit(script, kind, **arguments):
    """The settings that pick a registered probe, with actions that suit the script."""
    env_kwargs = {"actions": actions_for(script)} | arguments
    return dict(env_id=f"{kind.__module__}:{kind.__name__}-v0", env_kwargs=env_kwargs)
