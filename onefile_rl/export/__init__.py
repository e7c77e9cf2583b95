"""Writes a trained policy as one file, for ONNX Runtime or for torch.export.

onefile-rl-export runs/a policy.onnx
"""

import copy
import io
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
from .deployed import Deployed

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
    source.write_file(path, content)
    state = f", whose state has {module.state_size} numbers" if module.state_size else ""
    print(f"Wrote {path}{state}.")


def trial_steps(module: Deployed, policy: Any) -> list[list[tuple]]:
    """For each step, an observation and any mask for each episode."""
    space, random = copy.deepcopy(policy.layout.space), np.random.default_rng(0)
    space.seed(0)

    def draw() -> tuple:
        observation = plausible(space, policy, random)
        if not module.takes_mask:
            return observation, None
        parts = [random.random(n) for n in policy.action_map.choices]
        return observation, np.concatenate([part >= np.median(part) for part in parts])

    return [[draw() for _ in range(EPISODES)] for _ in range(STEPS)]


def plausible(space: Any, policy: Any, random: np.random.Generator) -> Any:
    """A sample. A vector is drawn near those seen in training, or all of it might be clipped."""
    networks = [part for part in vars(policy.agent).values() if isinstance(part, torch.nn.Module)]
    normalizers = [x for x in torch.nn.ModuleList(networks).modules() if hasattr(x, "normalizers")]
    is_vector = isinstance(space, spaces.Box) and not policy.layout.images
    if not (is_vector and space.dtype.kind == "f" and normalizers and policy.agent.args.norm_obs):
        return space.sample()
    (statistics,) = normalizers[0].normalizers  # type: ignore[misc]
    size = spaces.flatdim(space)
    drawn = random.normal(statistics.mean[-size:], statistics.std[-size:])
    return drawn.reshape(space.shape).astype(space.dtype)


def inputs_of(module: Deployed, rows: list[tuple], state: Any = None) -> dict[str, Any]:
    observations, masks = zip(*rows, strict=True)
    space = module.layout.space
    empty: Any = create_empty_array(space, len(rows))
    batch = concatenate(space, observations, empty)
    inputs = {"observations": mapped(torch.from_numpy, batch)}
    if module.takes_mask:
        inputs["action_mask"] = torch.from_numpy(np.array(masks))
    if module.state_size:
        inputs["state"] = torch.zeros(len(rows), module.state_size) if state is None else state
    return inputs


def mapped(function: Callable, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(function, part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(mapped(function, part) for part in value)
    return function(value)


def traced(module: Deployed, inputs: dict[str, Any]) -> torch.export.ExportedProgram:
    any_batch = mapped(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)
    return torch.export.export(module, (), inputs, dynamic_shapes=any_batch)


def as_program(module: Deployed, inputs: dict[str, Any]) -> tuple[bytes, Callable]:
    """The file's content, and the model as it loads from that."""
    file = io.BytesIO()
    torch.export.save(traced(module, inputs), file)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def as_onnx(module: Deployed, inputs: dict[str, Any]) -> tuple[bytes, Callable]:
    import onnxruntime

    names = ["actions", "next_state"] if module.state_size else ["actions"]
    any_batch = mapped(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)
    program: Any = torch.onnx.export(
        module, (), kwargs=inputs, dynamic_shapes=any_batch, output_names=names, verbose=False
    )
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content)

    def model(**given: Any) -> Any:
        arrays: list[np.ndarray] = []
        mapped(lambda tensor: arrays.append(tensor.numpy()), given)
        feed = dict(zip([x.name for x in session.get_inputs()], arrays, strict=True))
        outputs = tuple(map(torch.from_numpy, session.run(None, feed)))
        return outputs if module.state_size else outputs[0]

    return content, model


def check(model: Callable, module: Deployed, policy: Any, steps: list[list[tuple]]) -> None:
    """Play the trial episodes together in the model, and one at a time in the policy."""
    found, state = [], None
    for rows in steps:
        actions = model(**inputs_of(module, rows, state))
        if module.state_size:
            actions, state = actions
        found.append(actions.numpy(force=True).reshape(len(rows), -1))
    for episode in range(EPISODES):
        policy.reset()
        for rows, actions in zip(steps, found, strict=True):
            observation, mask = rows[episode]
            action = policy(observation) if mask is None else policy(observation, action_mask=mask)
            expected = np.concatenate(module.leaves(module.action_space, action), axis=None)
            if (np.abs(actions[episode] - expected) > tolerances(module)).any():
                raise ToolError(
                    f"The exported model gives {actions[episode]} where the policy gives "
                    f"{expected}, so nothing was written."
                )


def tolerances(module: Deployed) -> np.ndarray:
    """For each number of an action: a thousandth of its range, and nothing for a choice."""
    allowed = []
    for part in module.leaves(module.action_space, module.action_space):
        if isinstance(part, spaces.Box):
            widths = part.high.astype(float) - part.low
            allowed.append(1e-3 * np.where(widths < 1e30, widths, 1))
        else:
            allowed.append(np.zeros(part.shape))
    return np.concatenate(allowed, axis=None)


def main() -> None:
    try:
        tyro.cli(export)
    except ToolError as error:
        sys.exit(f"error: {error}")
