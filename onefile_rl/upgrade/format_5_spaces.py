"""Reads the spaces that a file describes. Frozen, as to_format_5.py is."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from .to_format_4 import Image, images_in

Space = tuple[str, Any]


def leaves(space: Space) -> list[Space]:
    kind, values = space
    if kind == "Dict":
        return [leaf for _, part in values for leaf in leaves(part)]
    if kind == "Tuple":
        return [leaf for part in values for leaf in leaves(part)]
    return [space]


def flat_size(space: Space) -> int:
    """As gymnasium's flatdim."""
    kind, values = space
    if kind in ("Dict", "Tuple"):
        return sum(map(flat_size, leaves(space)))
    if kind == "OneOf":
        return 1 + max(map(flat_size, values))
    if kind == "Text":
        return values["max_length"]
    if kind == "Box":
        return np.size(values["low"])
    if kind == "MultiDiscrete":
        return int(np.sum(values["nvec"]))
    return prod(np.ravel(values["n"]).tolist())  # Discrete or MultiBinary


class Part(NamedTuple):
    """An innermost part of an observation."""

    width: int  # in one flat frame
    of_bytes: bool
    image: Image | None  # if it goes through convolutions
    brightest: float  # what it is divided by, with --no-norm-obs


def observation_parts(space: Space, settings: dict[str, Any]) -> list[Part]:
    parts = []
    for leaf in leaves(space):
        kind, values = leaf
        of_bytes = kind != "OneOf" and values.get("dtype") in ("uint8", "bool")
        image = next(iter(images_in(leaf, settings)), None)
        high = float(np.max(values["high"])) if image else 1.0
        parts.append(Part(flat_size(leaf), of_bytes, image, high if 1 < high < 1e30 else 1.0))
    return parts


def choice_count(space: Space) -> int:
    """The width of an action mask."""
    widths = {"Discrete": 1, "MultiDiscrete": 1, "MultiBinary": 2}
    return sum(widths.get(leaf[0], 0) * flat_size(leaf) for leaf in leaves(space))


def open_centres(space: Space) -> list[float]:
    """For each continuous action with an open end, its nearest value to 0. For the others, 0."""
    centres = []
    for kind, values in leaves(space):
        if kind == "Box":
            low, high = np.array([values["low"], values["high"]], float)
            closed = (low > -1e30) & (high < 1e30)
            centres += np.where(closed, 0, np.clip(0, low, high)).ravel().tolist()
    return centres
