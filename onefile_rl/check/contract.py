"""Reads what an environment gives, and explains whatever a script would only fail on.

The scripts take what gymnasium's batching takes, so that is the rule here too.
"""

from collections.abc import Mapping
from itertools import permutations
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..spaces import parts_of

ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
FIVE_VALUES = (
    "The environment's step must return the tuple `observation, reward, terminated, truncated, "
    "info`. In place of Gym's `done`, a time limit is truncated, and any other end is terminated."
)


class Refused(Exception):
    """The environment gave something that would stop a run."""


def read_spaces(env: gym.Env) -> tuple[Any, Any]:
    for name in ("observation_space", "action_space"):
        space = getattr(env, name, None)
        if not (isinstance(space, gym.Space) and parts_of(space)):
            raise Refused(f"Its {name} must be a space from gymnasium.spaces, not {space!r}.")
    for part in parts_of(env.observation_space):
        try:
            spaces.flatdim(part)
        except (ValueError, NotImplementedError) as error:
            remedy = "Pad it, or leave it out with gymnasium.wrappers.FilterObservation."
            raise Refused(f"{part}, in its observations, has no fixed size. {remedy}") from error
    for part in parts_of(env.action_space):
        if not isinstance(part, ARRAYS):
            kinds = ", ".join(kind.__name__ for kind in ARRAYS)
            raise Refused(f"No script takes {part} actions. Build them from {kinds}.")
    if "NormalizeObservation" in str(env):
        raise Refused(
            "A run cannot save the statistics of NormalizeObservation. Remove it: the scripts "
            "standardise observations themselves."
        )
    return env.observation_space, env.action_space


def reset(env: gym.Env, seed: int | None) -> tuple[Any, Mapping]:
    try:
        outcome: Any = env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        raise Refused(f"{error}. Declare `reset(self, *, seed=None, options=None)`.") from error
    if not (isinstance(outcome, tuple | list) and len(outcome) == 2):
        outcome = outcome, None
    if not isinstance(outcome[1], Mapping):
        raise Refused("The environment's reset must return `observation, info`, with a dict last.")
    return outcome


def step(env: gym.Env, action: Any) -> tuple[Any, float, bool, bool, Mapping]:
    try:
        outcome: Any = env.step(action)
    except ValueError as error:  # a wrapper, such as the time limit's, may be the first to unpack
        if "(expected 5, got 4)" not in str(error):
            raise
        raise Refused(FIVE_VALUES) from error
    if not (isinstance(outcome, tuple) and len(outcome) == 5):
        raise Refused(FIVE_VALUES)
    observation, reward, terminated, truncated, info = outcome
    if not isinstance(info, Mapping):
        raise Refused(f"The `info` of a step must be a dict, if only an empty one, not {info!r}.")
    if "final_obs" in info:
        raise Refused(
            'info["final_obs"] marks an environment that resets itself. Return the true last '
            "observation from step, and leave the reset to the script."
        )
    flags = read_flag("terminated", terminated), read_flag("truncated", truncated)
    return observation, read_reward(reward), *flags, info


def read_reward(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError) as error:
        message = f"A reward must be one number, not {reward!r}."
        if isinstance(reward, list | tuple | np.ndarray):
            message += " Weigh a vector's parts into one, as mo-gymnasium's LinearReward does."
        raise Refused(message) from error


def read_flag(name: str, flag: Any) -> bool:
    if np.size(flag) != 1:  # batching would take the list [False, False] for True
        raise Refused(f"`{name}` must be True or False, not {flag!r}.")
    return bool(flag)


def read_observation(space: Any, value: Any) -> list:
    """Its innermost parts, each in its own space's dtype. A Box's bounds may be overshot."""
    if value is None:
        raise not_in(space, "it is None. At an ending too, return the true last observation")
    if isinstance(space, spaces.Dict):
        if not (isinstance(value, dict) and value.keys() == space.keys()):
            found = f"has the keys {list(value)}" if isinstance(value, dict) else "is no dict"
            raise not_in(space, f"it {found}")
        return [x for key in space for x in read_observation(space[key], value[key])]
    if isinstance(space, spaces.Tuple):
        if not (isinstance(value, tuple | list | np.ndarray) and len(value) == len(space)):
            raise not_in(space, f"it is no tuple of {len(space)} parts")
        return [x for pair in zip(space, value) for x in read_observation(*pair)]
    if isinstance(space, ARRAYS):
        value = read_array(space, value)
    if not (isinstance(space, spaces.Box) or space.contains(value)):
        raise not_in(space, f"{value} is out of range")
    return [value]


def read_array(space: Any, value: Any) -> np.ndarray:
    try:
        given = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # ragged, or a tensor on a GPU
        raise not_in(space, f"it is no array ({error})") from error
    if given.dtype.kind not in "biuf":
        raise not_in(space, f"it is {value!r:.80}, where numbers are needed")
    if given.shape != space.shape:
        raise not_in(space, f"it has the shape {given.shape}, not {space.shape}")
    with np.errstate(all="ignore"):
        array = given.astype(space.dtype)
    if space.dtype.kind != "f" and len(changed := given[given != array]):
        raise not_in(space, f"{changed[0]} cannot be held in {space.dtype}")
    if not np.can_cast(given.dtype, space.dtype, "same_kind"):
        raise not_in(space, f"it is {given.dtype}, and must be cast to {space.dtype}")
    return array


def not_in(space: Any, reason: str) -> Refused:
    return Refused(f"An observation is not in {space}: {reason}.")


def read_mask(mask: Any, choices: list[int]) -> list[np.ndarray]:
    """What each part of an action may be, from a mask for each part or from one for all."""
    misfit = Refused(f'info["action_mask"] must be for {choices} choices, not {mask!r}.')
    pieces = mask if isinstance(mask, list | tuple) else [mask]
    try:
        flat = np.concatenate(pieces, axis=None, dtype=float)
    except (TypeError, ValueError) as error:
        raise misfit from error
    one_for_each = len(pieces) == len(choices)
    if len(flat) != sum(choices) or (one_for_each and list(map(np.size, pieces)) != choices):
        raise misfit
    parts = np.split(flat, np.cumsum(choices)[:-1])
    if not all(part.any() for part in parts):
        raise Refused(f"The action_mask {mask} allows nothing, in a state that is not terminal.")
    return [np.flatnonzero(part) for part in parts]


class InfoBatch(gym.vector.VectorEnv):
    """Finds two values of a key that could not be batched, were two environments to give them."""

    num_envs = 2

    def __init__(self) -> None:
        self.examples: dict[str, dict] = {}  # for each key, one value of each type and shape

    def add(self, info: Mapping, name: str = "info") -> None:
        for key, value in info.items():
            path = f"{name}[{key!r}]"
            if isinstance(value, dict):
                self.add(value, path)
            examples = self.examples.setdefault(path, {})
            kind = type(value), getattr(value, "shape", None)
            if kind not in examples:
                for earlier in examples.values():
                    self.try_together(path, earlier, value)
                examples[kind] = value

    def try_together(self, path: str, *values: Any) -> None:
        for first, second in permutations(values):
            try:
                self._add_info(self._add_info({}, {"key": first}, 0), {"key": second}, 1)
            except Exception as error:
                raise Refused(
                    f"{path} is {first!r:.60} at one time and {second!r:.60} at another, which "
                    "gymnasium cannot batch. Keep to one type and shape, or make it a tuple."
                ) from error
