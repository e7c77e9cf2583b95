"""The parts of gymnasium's nested spaces, and of their values."""

from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces


def leaves(space: Any, value: Any) -> list:
    """The innermost parts of a value, in its space's order."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [value]
    keys: Any = space if isinstance(space, spaces.Dict) else range(len(space))
    return [leaf for key in keys for leaf in leaves(space[key], value[key])]


def parts_of(space: Any) -> list:
    return leaves(space, space)


def choices_in(space: Any) -> list[int]:
    """How many values each discrete number of a space can take. A Box has none."""
    choices = []
    for part in parts_of(space):
        if isinstance(part, spaces.Discrete):
            choices.append(int(part.n))
        elif isinstance(part, spaces.MultiDiscrete):
            choices += part.nvec.ravel().tolist()
        elif isinstance(part, spaces.MultiBinary):
            choices += [2] * prod(part.shape)
    return choices


def is_bounded(box: spaces.Box) -> np.ndarray:
    """For each of its numbers. The largest float often stands for infinity."""
    return np.abs(np.array([box.low, box.high], float)).max(0) < 1e30
