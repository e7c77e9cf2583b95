"""Folds an Atari run's stack of stacks into one stack. Frozen, as to_format_5.py is.

With --frame-stack K, a network saw K overlapping stacks of 4 frames. Those 4K channels show only
K + 3 frames, so the weights that read the same frame can be added up.
"""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from .format_5_spaces import flat_size
from .format_5_weights import Weights, flattened

STATISTICS = ("normalizers.0.mean", "normalizers.0.std")


def with_one_stack(old: dict[str, Any]) -> dict[str, Any]:
    """The file, still in format 4, as if the game itself had given all of the frames."""
    (kind, values), action_space = old["spaces"]
    stacks = Stacks(old)
    bounds = {end: values[end][:1] * stacks.frames for end in ("low", "high")}
    new = old | {"args": old["args"] | {"frame_stack": 1}}
    new["spaces"] = [(kind, values | bounds), action_space]
    new["parts"] = {
        name: stacks.network(part) if isinstance(part, dict) else part
        for name, part in old["parts"].items()
    }
    new["others"] = {
        name: stacks.optimizer(held) if isinstance(held, dict) and "state" in held else held
        for name, held in old.get("others", {}).items()
    }
    if "experience" in old:
        convert = stacks.rollout if old["algorithm"].startswith("ppo") else stacks.replay
        new["experience"] = convert(old["experience"])
    return new


class Stacks:
    """Turns what a run holds for each channel into the same for each frame."""

    def __init__(self, old: dict[str, Any]) -> None:
        self.settings = old["args"]
        space = old["spaces"][0]
        count = self.settings["frame_stack"]
        depth = len(space[1]["low"])  # 4, unless ale-py was given a stack_num
        self.frames = count + depth - 1
        self.pixels = flat_size(space) // depth
        self.shown = [stack + i for stack in range(count) for i in range(depth)]  # by each channel

        tensors = flattened("parts", old["parts"])
        self.statistics = {
            end: x for end in STATISTICS for name, x in tensors.items() if name.endswith(end)
        }
        self.first_layers = {  # their shapes. With --convolutions none, they read every pixel.
            x.shape
            for name, x in tensors.items()
            if name.endswith("towers.0.0.weight") or x.shape[1:] == (len(self.shown) * self.pixels,)
        }

    def by_channel(self, x: Tensor) -> Tensor:  # [N, channels × ...] -> [N, channels, the rest]
        return x.reshape(len(x), len(self.shown), -1)

    def summed(self, x: Tensor) -> Tensor:  # [N, channels × ...] -> [N, frames × ...]
        channels = self.by_channel(x)
        sums = x.new_zeros(len(x), self.frames, channels.shape[2])
        sums.index_add_(1, torch.tensor(self.shown), channels)
        return sums.view(len(x), -1, *x.shape[2:])

    def averaged(self, x: Tensor) -> Tensor:
        return self.summed(x) / self.summed(torch.ones_like(x))

    def network(self, old: Weights) -> Weights:
        new = dict(old)
        gain, offset = self.restandardised()
        for name, x in old.items():
            if name.endswith(STATISTICS):
                new[name] = self.averaged(x[None])[0]
            elif isinstance(x, Tensor) and x.shape in self.first_layers:
                scaled = (self.by_channel(x) * gain).view_as(x)
                if name.endswith("weight_std"):  # of independent noise, whose variances add up
                    new[name] = self.summed(scaled**2).sqrt()
                else:
                    new[name] = self.summed(scaled)
                    bias = name.removesuffix("weight") + "bias"
                    new[bias] = old[bias] + (self.by_channel(x) * offset).sum((1, 2))
        return new

    def restandardised(self) -> tuple[Tensor | float, Tensor | float]:
        """A channel's standardised pixel is gain × its frame's + offset.

        That is exact but for pixels that are clipped, and the zeros that pad an image.
        """
        if not self.settings["norm_obs"]:
            return 1.0, 0.0
        mean, std = (self.by_channel(self.statistics[end][None]) for end in STATISTICS)
        new_mean, new_std = (self.averaged(x)[:, self.shown] for x in (mean, std))
        return new_std / std, (new_mean - mean) / std

    def optimizer(self, old: dict[str, Any]) -> dict[str, Any]:
        """A sum of weights has about the gradient that each of them had."""
        state = {
            index: {
                key: self.averaged(x) if x.shape in self.first_layers else x
                for key, x in moments.items()
            }
            for index, moments in old["state"].items()
        }
        return old | {"state": state}

    def rollout(self, old: dict[str, Any]) -> dict[str, Any]:
        columns = dict(old["columns"])
        channels = [self.shown.index(frame) for frame in range(self.frames)]
        for name in ("observations", "next_observations"):
            if name in columns and columns[name].numel():
                by_channel = columns[name].unflatten(2, (-1, self.pixels))
                columns[name] = by_channel[:, :, channels].flatten(2)
        return old | {"columns": columns}

    def replay(self, old: dict[str, Any]) -> dict[str, Any]:
        """A slot keeps only its newest frame, so the oldest slots lose their earlier ones."""
        envs = len(old["heads"])
        size = ceil(self.settings["buffer_size"] / envs) * envs
        ahead = (torch.tensor(old["heads"])[:, None] + envs * torch.arange(self.frames)) % size
        stale = ahead[ahead < old["filled"]]
        frames = old["columns"]["frames"][:, -self.pixels :].contiguous()
        columns = old["columns"] | {"frames": frames}
        if "leaves" in old:  # Rainbow's priorities
            return old | {"columns": columns, "leaves": old["leaves"].index_fill(0, stale, 0)}
        return old | {"columns": columns | {"ready": columns["ready"].index_fill(0, stale, False)}}
