"""The step from format 4 to format 5.

It imports no script. Once format 5 is released, this and the format_5_*.py files are frozen, and a
change to the scripts needs a new step after it.
"""

from typing import Any

import torch
from torch import Tensor

from .format_5_experience import replay_state, rollout_state
from .format_5_settings import is_atari, new_settings, with_single_frames
from .format_5_spaces import choice_count, observation_parts, open_centres
from .format_5_stacks import with_one_stack
from .format_5_weights import Networks, Weights, flattened, under
from .to_format_4 import OUTPUT_STDS

# An agent builds these itself. The others that it held are carried over.
NOT_CARRIED = {"args", "device", "observe", "weights", "action_count", "state_size"}


def to_format_5(
    old: dict[str, Any], results: dict[str, Any], best_results: dict[str, Any]
) -> dict[str, Any]:
    """What a policy.pt or a checkpoint.pt of format 4 holds, in format 5.

    `results` is the results.json beside it, and `best_results` is the one in best/. Either may be
    empty. The tensors of `old` are shared where they can be, and never changed.

    It leaves out what only the networks can give: "sample", and ppo_recurrent's memory at the
    endings in its rollout. Files that the stock scripts did not write may raise LookupError,
    RuntimeError or ValueError.
    """
    algorithm = old["algorithm"]
    atari = is_atari(algorithm, old["args"]["env_id"])
    if atari and old["args"]["frame_stack"] > 1:
        old = with_one_stack(old)
    settings = new_settings(algorithm, old["args"])
    observation_space, action_space = old["spaces"]
    if atari:
        settings, observation_space = with_single_frames(settings, observation_space)
    parts = observation_parts(observation_space, settings)
    centres = open_centres(action_space)

    attributes: dict[str, Any] = {
        name: x for name, x in old["parts"].items() if isinstance(x, Tensor)
    }
    networks = Networks(algorithm, settings, parts, old_weights(old["parts"]))
    weights = networks.weights()
    if any(centres):  # an open end's start was in the actor's bias, and is now added afterwards
        bias = under("actor.", weights)[-1]
        weights[bias] = weights[bias].clone()
        weights[bias][: len(centres)] -= torch.tensor(centres)
    if not (settings["norm_reward"] or settings.get("distributional")):
        weights |= unused_value_scale(algorithm)
    for name, held in old.get("others", {}).items():
        if isinstance(held, dict) and "state" in held:
            attributes[name] = networks.optimizer(name, held)
        elif name not in NOT_CARRIED and held is not None:
            attributes[name] = held
    attributes["timesteps"] = old["global_step"]
    attributes["updates"] = old["updates"]
    attributes["results"] = new_results(old, results, best_results)

    saved = {"format": 5, "algorithm": algorithm, "args": settings, "weights": weights}
    saved |= {"spaces": [observation_space, action_space], "attributes": attributes}
    if "experience" not in old:
        return saved
    experience = old["experience"]
    saved["random"] = old["random"]["cpu"]
    if algorithm.startswith("ppo"):
        attributes["recent"] = experience["recent"]
        choices = choice_count(action_space)
        saved["experience"] = rollout_state(
            algorithm, experience["columns"], parts, centres, choices
        )
    else:
        saved["experience"] = replay_state(algorithm, experience, parts)
    return saved


def old_weights(parts: dict[str, Any]) -> Weights:
    weights: Weights = {}
    for name, state in parts.items():
        if name != "networks" and not isinstance(state, Tensor):  # PPO's list repeats the others
            weights |= flattened(name, state)
    return weights


def unused_value_scale(algorithm: str) -> Weights:
    """One that changes nothing. With --no-norm-reward, a parent's scale was kept but ignored."""
    scale = dict(count=0.0, mean=0.0, std=OUTPUT_STDS.get(algorithm, 1.0), limits=[-3e38, 3e38])
    return {f"value_scale.{name}": torch.tensor(x) for name, x in scale.items()}


def new_results(
    old: dict[str, Any], results: dict[str, Any], best_results: dict[str, Any]
) -> dict[str, Any]:
    """An evaluation keeps any measures. Which of its episodes were cut was not recorded."""
    now = old["global_step"]
    past = [x for x in (*results.get("evaluations", []), results) if x and x["global_step"] <= now]
    evaluations: dict[int, dict[str, Any]] = {}
    for scores in (*past, best_results):  # the best may be later, and must still be beaten
        if scores.get("eval", {}).get("deterministic"):
            kept = ("global_step", "eval", "measures", "success_rate")
            evaluation = {name: scores[name] for name in kept if name in scores}
            evaluations[scores["global_step"]] = evaluation | {"cut": {}}
    return {
        "global_step": now,
        "train_seconds": old["train_seconds"],
        "longest_episode": 0,
        "history": [],
        "evaluations": [evaluations[step] for step in sorted(evaluations)],
        "updates": old["updates"],
        "eval": evaluations[now]["eval"] if now in evaluations else {},
        "cut": {},
    }
