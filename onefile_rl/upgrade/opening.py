"""Opens a converted file with a script, which checks that it fits and adds what was lacking."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

# What a policy.pt of format 1 may lack.
FOR_LEARNING = ("critic.", "critics.", "target_critics.", "log_alpha")


def opened(saved: dict[str, Any], script: Any, may_lack_critics: bool) -> dict[str, Any]:
    """The file as the script itself would save it. A misfit raises an error."""
    args = script.Args()
    vars(args).update(saved["args"], device="cpu")
    task = script.Task(args, *map(script.built, saved["spaces"]))
    with torch.random.fork_rng(devices=[]):  # making networks draws random numbers
        agent = script.Agent(args, task)

    fresh = agent.state_dict()
    held = deepcopy(saved["attributes"])  # so that nothing keeps the file mapped
    weights = {name: held.pop(name) for name in fresh.keys() & held.keys()}  # bare parameters
    weights |= saved["weights"]
    if may_lack_critics:
        lacking = [name for name in fresh.keys() - weights.keys() if name.startswith(FOR_LEARNING)]
        # The statistics are the actor's too, and are loaded through it.
        weights |= {name: fresh[name] for name in lacking}
    agent.load_state_dict(weights)
    for name, state in held.items():
        script.restore(agent, name, state)
    require_moments_fit(agent)

    task.observations = made_up_observations(task)
    if "experience" not in saved:
        return script.snapshot(agent, task)
    if saved["algorithm"] == "ppo_recurrent" and saved["experience"]:
        remember_endings(agent, script.Step(*saved["experience"]))
    rest = {name: saved[name] for name in ("experience", "random")}
    return script.snapshot(agent, task) | rest


def require_moments_fit(agent: Any) -> None:
    """torch loads moments of any shape, and its fused Adam then reads past their ends."""
    for name, held in vars(agent).items():
        if isinstance(held, Optimizer):
            for weight, state in held.state.items():
                shapes = {x.shape for x in state.values() if torch.is_tensor(x) and x.ndim}
                if not torch.is_tensor(weight) or shapes - {weight.shape}:
                    raise ValueError(f"the {name} has other parameters")


def made_up_observations(task: Any) -> np.ndarray:
    """For the sample by which a script knows its own policy. No environment is built."""
    dice = np.random.default_rng(0)
    if task.dtype == np.uint8:
        return dice.integers(256, size=(4, task.size), dtype=np.uint8)
    return dice.standard_normal((4, task.size), np.float32)


def remember_endings(agent: Any, steps: Any) -> None:
    """Fill in the memory that goes with each episode's last observation, for its value."""
    endings = steps.valid & steps.dones
    for t in endings.any(1).nonzero().flatten().tolist():
        _, states = agent.act(steps.observations[t], steps.states[t], steps.masks[t], True)
        rows = endings[t]
        steps.states[t + 1, rows] = steps.next_states[t, rows] = torch.tensor(states)[rows]
