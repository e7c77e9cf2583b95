"""Writes a trained policy as one file, for ONNX Runtime or for torch.export.

onefile-rl-export runs/a policy.onnx
"""

import copy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from ..scripts import ToolError, open_policy
from ..spaces import choices_in, is_bounded, leaves, parts_of
from .deployed import Deployed
from .formats import as_onnx, as_program, mapped

EPISODES, STEPS = 8, 4  # on which an exported model is checked


def export(
    run_dir: tyro.conf.Positional[str | Path],
    output: tyro.conf.Positional[str | Path],
    script: str | Path | None = None,
) -> None:
    """Export a run's deterministic policy, once it is seen to act as the policy does.

    The model takes a batch of `observations` (an input for each part of a Dict or a Tuple), then
    `action_mask` if the run had --action-masks, and then `state` if it has memory or stacked
    frames. It gives `actions`, and any `next_state`. A state is zero where an episode starts.
    ONNX Runtime takes the inputs by name, and a .pt2's module takes them in that order.

    Args:
        run_dir: the folder of a run, or its best/
        output: NAME.onnx, which needs the export extra, or NAME.pt2 for torch.export.load
        script: the edited copy that made the run, if one did
    """
    path = Path(output).expanduser()
    if path.suffix not in (".onnx", ".pt2"):
        raise ToolError(f"{path} must end in .onnx or .pt2.")
    if not path.parent.is_dir():
        raise ToolError(f"There is no folder {path.parent}.")
    if path.suffix == ".onnx" and not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise ToolError("Writing ONNX needs the export extra.")
    source, policy = open_policy(run_dir, script)
    module = Deployed(source, policy)
    steps = trial_steps(module, policy)
    exporter = as_onnx if path.suffix == ".onnx" else as_program
    content, model = exporter(module, inputs_of(module, steps[0]))
    check(model, module, policy, steps)
    write(path, content)
    state = f", whose state has {module.state_size} numbers" if module.state_size else ""
    print(f"Wrote {path}{state}.")


def write(path: Path, content: bytes) -> None:
    """By a rename, so that a program that watches the file never reads half of it."""
    draft = path.with_name(f"{path.name}.partial")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise ToolError(f"Could not write {path}: {error.strerror}.") from error
    finally:
        draft.unlink(missing_ok=True)


def trial_steps(module: Deployed, policy: Any) -> list[list[tuple]]:
    """For each step, an observation and any mask for each episode."""
    space, random = copy.deepcopy(module.observation_space), np.random.default_rng(0)
    space.seed(0)

    def draw() -> tuple:
        observation = plausible(space, policy, random)
        if not module.takes_mask:
            return observation, None
        parts = [random.random(n) for n in choices_in(module.action_space)]
        return observation, np.concatenate([part >= np.median(part) for part in parts])

    return [[draw() for _ in range(EPISODES)] for _ in range(STEPS)]


def plausible(space: Any, policy: Any, random: np.random.Generator) -> Any:
    """A sample. A vector is drawn near those seen in training, or all of it might be clipped."""
    encoder = next((x for x in policy.agent.modules() if hasattr(x, "normalizers")), None)
    is_floats = isinstance(space, spaces.Box) and space.dtype.kind == "f"
    if not (is_floats and policy.args.norm_obs) or encoder is None or encoder.has_images:
        return space.sample()
    (statistics,) = encoder.normalizers
    size = spaces.flatdim(space)
    drawn = random.normal(statistics.mean[-size:], statistics.std[-size:])
    return drawn.reshape(space.shape).astype(space.dtype)


def inputs_of(module: Deployed, rows: list[tuple], state: Any = None) -> dict[str, Any]:
    observations, masks = zip(*rows, strict=True)
    space = module.observation_space
    empty: Any = create_empty_array(space, len(rows))
    batch = concatenate(space, observations, empty)
    inputs = {"observations": mapped(torch.from_numpy, batch)}
    if module.takes_mask:
        inputs["action_mask"] = torch.from_numpy(np.array(masks))
    if module.state_size:
        inputs["state"] = torch.zeros(len(rows), module.state_size) if state is None else state
    return inputs


def check(model: Callable, module: Deployed, policy: Any, steps: list[list[tuple]]) -> None:
    """Play the trial episodes together in the model, and one at a time in the policy."""
    found, state = [], None
    for rows in steps:
        actions = model(*inputs_of(module, rows, state).values())
        if module.state_size:
            actions, state = actions
        found.append(actions.numpy(force=True).reshape(len(rows), -1))
    for episode in range(EPISODES):
        policy.reset()
        for rows, actions in zip(steps, found, strict=True):
            observation, mask = rows[episode]
            action = policy(observation) if mask is None else policy(observation, action_mask=mask)
            expected = np.concatenate(leaves(module.action_space, action), axis=None)
            if not (np.abs(actions[episode].astype(float) - expected) <= tolerances(module)).all():
                raise ToolError(
                    f"The exported model gives {actions[episode]} where the policy gives "
                    f"{expected}, so nothing was written."
                )


def tolerances(module: Deployed) -> np.ndarray:
    """For each number of an action: a thousandth of its range, and nothing for a choice."""
    allowed = []
    for part in parts_of(module.action_space):
        if isinstance(part, spaces.Box):
            widths = part.high.astype(float) - part.low
            allowed.append(1e-3 * np.where(is_bounded(part), widths, 1))
        else:
            allowed.append(np.zeros(part.shape))
    return np.concatenate(allowed, axis=None)


def main() -> None:
    try:
        tyro.cli(export)
    except ToolError as error:
        sys.exit(f"error: {error}")
