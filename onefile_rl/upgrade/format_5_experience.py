"""Format 4's replays and rollouts as format 5 holds them. Frozen, as to_format_5.py is."""

from typing import Any

import torch
from torch import Tensor

from .format_5_spaces import Part

OBSERVED = {"frames", "observations", "next_observations"}
ROLLOUT = "valid observations actions rewards next_observations terminated dones masks".split()


def unpacked(column: Tensor, parts: list[Part]) -> Tensor:  # [..., frames × a frame's width]
    """Flat observations as bytes if every part is, and otherwise as floats.

    Beside an image of bytes, each other number was packed as the four bytes of a float32.
    """
    dtype = torch.uint8 if all(part.of_bytes for part in parts) else torch.float32
    is_packed = [column.dtype == torch.uint8 and not (x.image and x.of_bytes) for x in parts]
    if not any(is_packed):
        return column.to(dtype)  # which is no copy, for a replay of images alone
    widths = [part.width for part in parts]
    old_widths = [4 * width if packed else width for width, packed in zip(widths, is_packed)]
    old = column.reshape(-1, sum(old_widths))
    new = torch.empty(len(old), sum(widths), dtype=dtype)
    for source, target, packed in zip(old.split(old_widths, 1), new.split(widths, 1), is_packed):
        if packed:  # a copy, as floats must be aligned
            source = source.flatten().clone().view(torch.float32).view_as(target)
        target.copy_(source)
    frames = column.shape[-1] // sum(old_widths)
    return new.view(*column.shape[:-1], frames * sum(widths))


def unpacked_columns(columns: dict[str, Tensor], parts: list[Part]) -> dict[str, Tensor]:
    return columns | {name: unpacked(columns[name], parts) for name in OBSERVED & columns.keys()}


def replay_state(algorithm: str, old: dict[str, Any], parts: list[Part]) -> dict[str, Any]:
    columns = unpacked_columns(old["columns"], parts)
    if algorithm == "sac":
        return {"added": old["added"], **columns}
    return old | {"columns": columns}


def rollout_state(
    algorithm: str,
    columns: dict[str, Tensor],
    parts: list[Part],
    centres: list[float],
    choices: int,
) -> list[Tensor]:
    """The columns of `Step`, in which a reset follows each ending and holds its last observation.

    ppo_recurrent's memory after an episode's last step was not kept. It is zero here, and whoever
    has the networks must fill it in.
    """
    if "valid" not in columns or not columns["valid"].any():
        return []
    old = unpacked_columns(columns, parts)
    if any(centres):
        old["actions"] = old["actions"].clone()
        old["actions"][..., : len(centres)] -= torch.tensor(centres)
    places = [places_of(valid, first) for valid, first in zip(old["valid"].T, old["first"].T)]
    shape = (max(row + 2 for rows in places for _, row, _ in rows), len(places))

    copied = ["observations", "actions", "rewards", "next_observations", "terminated", "valid"]
    if algorithm == "ppo_recurrent":
        copied.append("states")
    new = {name: old[name].new_zeros(*shape, *old[name].shape[2:]) for name in copied}
    new["dones"] = torch.ones(shape, dtype=torch.bool)
    new["masks"] = torch.ones(*shape, choices, dtype=torch.bool)
    if "masks" in old and old["masks"].numel():
        copied.append("masks")
    for env, rows in enumerate(places):
        for time, row, is_last in rows:
            for name in copied:
                new[name][row, env] = old[name][time, env]
            new["dones"][row, env] = is_last
            if is_last:
                new["observations"][row + 1, env] = old["next_observations"][time, env]

    if algorithm == "ppo_continuous":
        del new["masks"]
    state = [new[name] for name in ROLLOUT if name in new]
    if algorithm == "ppo_recurrent":
        state += [new["states"], new["states"].roll(-1, 0)]
    return state


def places_of(valid: Tensor, first: Tensor) -> list[tuple[int, int, bool]]:  # [T], [T]
    """For each of one environment's transitions: its old row, its new one, and if it is a last."""
    times = valid.nonzero().flatten().tolist()
    lasts = [*first[times[1:]].tolist(), True]  # a resume starts new episodes
    places = []
    row = 0
    for time, is_last in zip(times, lasts):
        places.append((time, row, is_last))
        row += 2 if is_last else 1
    return places
