"""A trained policy in torch alone, as the exporters need it."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ..scripts import ToolError
from ..spaces import choices_in, leaves, parts_of


class Deployed(nn.Module):
    """A batch of observations to deterministic actions, both in the environment's units.

    With memory or --frame-stack, it takes and returns a [B, state_size] state, zero at a start.
    """

    def __init__(self, script: Any, policy: Any) -> None:
        super().__init__()
        self.script = script
        self.agent = policy.agent
        self.observation_space, self.action_space = policy.spaces
        self.actions = policy.actions
        self.takes_mask = getattr(policy.args, "action_masks", False)
        self.memory_size = getattr(self.agent, "state_size", 0)
        self.past_frames = policy.args.frame_stack - 1
        self.past_size = self.past_frames * sum(policy.widths)
        # The state is the memory and then, if frames are stacked, those before and a 1.
        self.state_size = self.memory_size + (self.past_size + 1 if self.past_size else 0)
        if any(part.shape is None for part in parts_of(self.observation_space)):
            raise ToolError(f"{self.observation_space} has a part that is no tensor, such as Text.")
        self.eval().requires_grad_(False)

    def forward(self, observations: Any, action_mask: Any = None, state: Any = None) -> Any:
        if action_mask is None and self.takes_mask:
            raise ToolError("This policy learned with --action-masks, and needs an action_mask.")
        if action_mask is not None and not self.takes_mask:
            raise ToolError("This policy learned without --action-masks, and takes no mask.")
        if state is None and self.state_size:
            raise ToolError(f"Give state=, with {self.state_size} numbers for each observation.")
        space = self.observation_space
        flat = torch.cat(list(map(flattened, parts_of(space), leaves(space, observations))), 1)
        remembered = flat[:, :0] if state is None else state
        memory, past = remembered.tensor_split([self.memory_size], 1)
        if self.past_size:
            padding = flat.repeat(1, self.past_frames)
            flat = torch.cat([torch.where(past[:, -1:] > 0, past[:, :-1], padding), flat], 1)
            past = nn.functional.pad(flat[:, -self.past_size :], (0, 1), value=1)
        masks = action_mask.flatten(1) != 0 if self.takes_mask else None
        if self.memory_size:
            actions, memory = self.act_and_remember(flat, masks, memory)
        else:
            actions = self.act(flat, masks)
        actions = self.in_the_environments_units(actions)
        if state is None:
            return actions
        return actions, torch.cat([memory, past], 1)

    def act(self, flat: Tensor, masks: Tensor | None) -> Tensor:
        agent = self.agent
        if hasattr(self.script, "greedy_actions"):  # its `act` would fix the size of the batch
            qs = agent.q_values(agent(flat)) if hasattr(agent, "q_values") else agent(flat)
            return self.script.greedy_actions(qs, masks)[:, None]
        if choices_in(self.action_space):
            return agent.act(flat, masks, deterministic=True)
        return agent.act(flat, deterministic=True)

    def act_and_remember(self, flat: Tensor, masks: Tensor | None, memory: Tensor) -> tuple:
        """ppo_recurrent.py's `act`, which cannot be traced, as it gives its states in NumPy."""
        outputs, memory = self.agent.remember(self.agent.features(flat)[:, None], memory)
        mean, parts = self.agent.policy(outputs[:, 0], masks)
        return torch.cat([mean, *(x.argmax(1, keepdim=True) for x in parts)], 1), memory

    def in_the_environments_units(self, actions: Tensor) -> Tensor:
        """The agent gives the numbers of all the Boxes, and then the index of each choice."""
        space = self.action_space
        parts = parts_of(space)
        boxes = sum(math.prod(part.shape) for part in parts if isinstance(part, spaces.Box))
        numbers, indices = actions.float().tensor_split([boxes], 1)
        if boxes:
            numbers = self.stretched(numbers)
        columns = []
        for part in parts:
            width = math.prod(part.shape)
            if isinstance(part, spaces.Box):
                column, numbers = numbers[:, :width], numbers[:, width:]
                columns.append(column if part.dtype.kind == "f" else column.round())
            else:
                column, indices = indices[:, :width], indices[:, width:]
                columns.append(column + column.new_tensor(np.ravel(getattr(part, "start", 0))))
        actions = torch.cat(columns, 1)
        if space.shape is None:  # the parts of a Dict or a Tuple stay end to end
            return actions
        return actions.to(getattr(torch, space.dtype.name)).reshape(-1, *space.shape)

    def stretched(self, numbers: Tensor) -> Tensor:
        """From ±1 to the bounds, by the script's own centre and radius."""
        centre = numbers.new_tensor(self.actions.centre)
        radius = numbers.new_tensor(self.actions.radius)
        low, high = map(numbers.new_tensor, self.actions.bounds)
        return (centre + radius * numbers).clamp(low, high)


def flattened(space: Any, batch: Tensor) -> Tensor:
    """gymnasium's flatten, in torch."""
    batch = batch.reshape(-1, math.prod(space.shape)).float()
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return batch
    indices = batch - batch.new_tensor(np.ravel(space.start))
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    one_hots = [indices[:, [i]] == batch.new_tensor(range(n)) for i, n in enumerate(counts)]
    return torch.cat(one_hots, 1).float()
