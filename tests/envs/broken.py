"""An environment that breaks gymnasium's contract, or only bends it, in one way at a time."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LINE, TWO = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
FRAME = spaces.Box(0, 255, (4, 5, 3), np.uint8)


class Breach(NamedTuple):
    """What differs from a sound environment. The functions take that one's tuple."""

    words: str = ""  # with which onefile-rl-check names it
    space: gym.Space = LINE
    actions: gym.Space = TWO
    reset: Callable = lambda *outcome: outcome
    step: Callable = lambda *outcome: outcome
    masked: bool = False


def observes(space, value, words=""):
    """From the first step on. Its reset gives a sound observation."""
    return Breach(words, space, step=lambda _, *rest: (value, *rest))


def pays(reward, words=""):
    return Breach(words, step=lambda observation, _, *rest: (observation, reward, *rest))


def tells(info, words=""):
    """`info` is a function of the observation's number, which is random."""
    return Breach(words, step=lambda *outcome: (*outcome[:4], info(outcome[0].item())))


def masks(first, later, words="", actions=TWO):
    return Breach(
        words,
        actions=actions,
        reset=lambda observation, _: (observation, {"action_mask": first}),
        step=lambda *outcome: (*outcome[:4], {} if later is None else {"action_mask": later}),
        masked=True,
    )


BREACHES = {
    "no seed": Breach("seed=None, options=None"),
    "no options": Breach("seed=None, options=None"),
    "reset with no info": Breach("`observation, info`", reset=lambda observation, _: observation),
    "four values": Breach("terminated, truncated", step=lambda x, r, end, _, i: (x, r, end, i)),
    "two flags": Breach("`terminated` must", step=lambda x, r, _, *rest: (x, r, np.ones(2), *rest)),
    "two rewards": pays([1, 2], "one number, not [1, 2]"),
    "no reward": pays(None, "one number, not None"),
    "no info": tells(lambda _: None, "must be a dict"),
    "ragged info": tells(lambda x: {"a": {"b": np.ones(2 + (x > 0.5))}}, "info['a']['b'] is array"),
    "word or number": tells(lambda x: {"cost": "none" if x > 0.5 else x}, "cannot batch"),
    "final_obs": tells(lambda x: {"final_obs": x}, "resets itself"),
    "no observation": observes(LINE, None, "it is None"),
    "bare number": observes(LINE, 0.5, "the shape (), not (1,)"),
    "transposed": observes(FRAME, np.zeros((3, 4, 5), np.uint8), "the shape (3, 4, 5)"),
    "floats as bytes": observes(FRAME, np.full((4, 5, 3), 0.25), "0.25 cannot be held in uint8"),
    "integers as bytes": observes(FRAME, np.ones((4, 5, 3), int), "must be cast to uint8"),
    "whole floats": observes(spaces.MultiDiscrete([3]), [2.0], "must be cast to int64"),
    "-1 of 4": observes(spaces.Discrete(4), -1, "Discrete(4): -1 is out of range"),
    "beyond float32": observes(spaces.Box(0, np.inf, (1,), float), [1e300], "Non-finite"),
    "missing key": observes(spaces.Dict(speed=LINE), {"sped": [0]}, "the keys ['sped']"),
    "short tuple": observes(spaces.Tuple([TWO, TWO]), (0,), "no tuple of 2"),
    "long text": observes(spaces.Text(3), "onward", "onward is out of range"),
    "no fixed size": Breach("FilterObservation", spaces.Sequence(TWO)),
    "text actions": Breach("No script takes Text", actions=spaces.Text(3)),
    "long mask": masks([1, 1, 1], [1, 1, 1], "for [2] choices"),
    "empty mask": masks([1, 1], [0, 0], "allows nothing"),
    "mask at the reset only": masks([1, 1], None, "Only some observations"),
}
MIXED = spaces.Dict(dials=spaces.MultiDiscrete([2, 3], start=[-1, 1]), lever=LINE)
SOUND = {
    "reward in an array": pays(np.array([1])),
    "0 and None as flags": Breach(step=lambda x, r, end, _, info: (x, r, int(end), None, info)),
    "list that overshoots": observes(LINE, [1.5]),
    "list for a tuple": observes(spaces.Tuple([TWO, TWO]), [0, 1]),
    "text": observes(spaces.Text(3), "go"),
    "ragged tuple in info": tells(lambda x: {"path": (0,) * int(9 * x), "cost": int(x < 0.5) or x}),
    "mask for each part": masks([[0, 1], [1, 0, 1]], ([1, 0], [0, 1, 0]), actions=MIXED),
    "lost outcome": Breach(
        step=lambda x, r, end, *rest: (
            (x * np.nan, np.nan, False, True, {"discard_step": True}) if end else (x, r, end, *rest)
        )
    ),
}


class Breaching(gym.Env):
    """Episodes of 4 steps, with one of BREACHES or of SOUND."""

    def __init__(self, breach):
        self.breach = (BREACHES | SOUND)[breach]
        self.observation_space, self.action_space = self.breach.space, self.breach.actions

    @staticmethod
    def settings(breach):
        masked = (BREACHES | SOUND)[breach].masked
        task = dict(env_id="broken:Breaching-v0", env_kwargs={"breach": breach})
        return task | dict(num_envs=2, action_masks=masked)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.steps = 0
        return self.breach.reset(self.observation_space.sample(), {})

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        return self.breach.step(self.observation_space.sample(), 1.0, self.steps == 4, False, {})


class NoSeed(Breaching):
    def reset(self):
        return super().reset()


class NoOptions(Breaching):
    def reset(self, seed=None):
        return super().reset(seed=seed)


def build(breach):
    return {"no seed": NoSeed, "no options": NoOptions}.get(breach, Breaching)(breach)


gym.register("Breaching-v0", build, max_episode_steps=9)
