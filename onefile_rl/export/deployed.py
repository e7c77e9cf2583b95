"""A trained policy in torch alone, as the exporters need it."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ..scripts import ToolError


class Deployed(nn.Module):
    """A batch of observations to deterministic actions, both in the environment's units.

    With memory or --frame-stack, it takes and returns a [B, state_size] state, zero at a start.
    """

    def __init__(self, script: Any, policy: Any) -> None:
        super().__init__()
        self.leaves = script.leaves
        self.agent, self.layout = policy.agent, policy.layout
        self.action_space = policy.action_map.space
        held = vars(self.agent).values()
        self.networks = nn.ModuleList(part for part in held if isinstance(part, nn.Module))
        self.takes_mask = getattr(self.agent.args, "action_masks", False)
        self.memory_size = getattr(self.agent, "state_size", 0)
        self.past_size = (self.layout.stack - 1) * sum(self.layout.sizes)
        # The state is the memory and then, if frames are stacked, those before and a 1.
        self.state_size = self.memory_size + (self.past_size + 1 if self.past_size else 0)
        if any(part.shape is None for part in self.layout.parts):
            raise ToolError(f"{self.layout.space} has a part that is no tensor, such as Text.")
        self.eval().requires_grad_(False)

    def forward(self, observations: Any, action_mask: Any = None, state: Any = None) -> Any:
        if action_mask is None and self.takes_mask:
            raise ToolError("This policy learned with --action-masks, and needs an action_mask.")
        if state is None and self.state_size:
            raise ToolError(f"Give state=, with {self.state_size} numbers for each observation.")
        parts = self.leaves(self.layout.space, observations)
        flat = torch.cat(list(map(flattened, self.layout.parts, parts)), 1)
        remembered = flat[:, :0] if state is None else state
        memory, past = remembered.tensor_split([self.memory_size], 1)
        if self.past_size:
            padding = flat.repeat(1, self.layout.stack - 1)
            flat = torch.cat([torch.where(past[:, -1:] > 0, past[:, :-1], padding), flat], 1)
            past = nn.functional.pad(flat[:, -self.past_size :], (0, 1), value=1)
        options = {} if action_mask is None else {"masks": action_mask.flatten(1) != 0}
        if self.memory_size:
            actions, memory = self.agent.act(flat, memory, deterministic=True, **options)
        else:
            actions = self.agent.act(flat, deterministic=True, **options)
        actions = self.in_the_environments_units(actions.reshape(actions.shape[0], -1))
        if state is None:
            return actions
        return actions, torch.cat([memory, past], 1)

    def in_the_environments_units(self, actions: Tensor) -> Tensor:
        """The agent gives the numbers of all the Boxes, and then the index of each choice."""
        space = self.action_space
        parts = self.leaves(space, space)
        boxes = sum(math.prod(part.shape) for part in parts if isinstance(part, spaces.Box))
        numbers, indices = actions.float().tensor_split([boxes], 1)
        columns = []
        for part in parts:
            width = math.prod(part.shape)
            if isinstance(part, spaces.Box):
                columns.append(stretched(part, numbers[:, :width]))
                numbers = numbers[:, width:]
            else:
                starts = indices.new_tensor(np.ravel(getattr(part, "start", 0)))
                columns.append(indices[:, :width] + starts)
                indices = indices[:, width:]
        actions = torch.cat(columns, 1)
        if space.shape is None:  # the parts of a Dict or a Tuple stay end to end
            return actions
        return actions.to(getattr(torch, space.dtype.name)).reshape(-1, *space.shape)


def flattened(space: Any, batch: Tensor) -> Tensor:
    """gymnasium's flatten, in torch."""
    batch = batch.reshape(-1, math.prod(space.shape)).float()
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return batch
    indices = batch - batch.new_tensor(np.ravel(space.start))
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    one_hots = [indices[:, [i]] == batch.new_tensor(range(n)) for i, n in enumerate(counts)]
    return torch.cat(one_hots, 1).float()


def stretched(box: spaces.Box, actions: Tensor) -> Tensor:
    """From ±1 to the bounds. An open end is not stretched."""
    low, high = box.low.ravel().astype(float), box.high.ravel().astype(float)
    ends = np.where(np.maximum(-low, high) < 1e30, [low, high], [[-1], [1]])
    centre, radius = actions.new_tensor(ends.mean(0)), actions.new_tensor(np.ptp(ends, 0) / 2)
    actions = (centre + radius * actions).clamp(actions.new_tensor(low), actions.new_tensor(high))
    return actions if np.issubdtype(box.dtype, np.floating) else actions.round()
