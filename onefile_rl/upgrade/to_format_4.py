"""The step from formats 1, 2 and 3 to format 4.

This file is frozen. It imports no script, so a change to the scripts needs a new step after it.
"""

import copy
import random
from typing import Any, NamedTuple

import numpy as np
import torch

from .format_4_names import tensor_names

# How a run behaved that was saved before these settings existed.
EARLIER: dict[str, Any] = {
    "frame_stack": 1,
    "convolutions": "none",
    "pad_images": False,
    "norm_obs": False,
    "norm_reward": False,
    "anneal_lr": False,
    "native_envs": False,
    "track": False,
    "init_from": None,
    "eval_env_id": None,
    "eval_env_kwargs": {},
}
EARLIER_DQN = {
    "layer_norm": False,
    "weight_decay": 0.0,
    "apex_epsilons": False,
    "action_masks": False,
}
EARLIER_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    "dqn": EARLIER_DQN,
    "rainbow": EARLIER_DQN,
    "sac": {
        "preset": "standard",
        "crossq": False,
        "adam_beta1": 0.9,
        "entropy_per_dimension": -1.0,
    },
    "ppo_continuous": {"preset": "standard", "initial_horizon": 1.0},
    "ppo_discrete": {},
    "ppo_recurrent": {},
}
REMOVED_SETTINGS = {"mean_reward", "warm_up", "warm_up_hold", "compile"}
REMOVED_PARTS = {"coin", "normalizer", "reward_scale", "return_normalizer"}
# The spread of the returns in a network's units. PPO's is 1.
OUTPUT_STDS = {"dqn": 30.0, "rainbow": 30.0, "sac": 10.0}


def to_format_4(old: dict[str, Any]) -> dict[str, Any]:
    """What a policy.pt or a checkpoint.pt of format 1, 2 or 3 holds, in format 4.

    The dicts inside `old` are reused and changed. A policy.pt of format 1 held only what acts, and
    its other networks stay absent. Files that the stock scripts did not write may raise KeyError,
    RuntimeError or ValueError.
    """
    saved: dict[str, Any] = old | {"format": 4, "args": complete_settings(old)}
    images = images_in(saved["spaces"][0], saved["args"])
    if old["format"] < 3:
        split_optimizers(saved)
        rename_weights(saved, images)
        flatten_experience(saved.get("experience", {}), images)
    measurements = count_measurements(saved)
    convert_normalizers(saved["parts"], images, measurements)
    convert_value_scale(saved, old["args"], measurements)
    complete_parts(saved)
    if "experience" in saved:
        complete_checkpoint(saved)
    return saved


def complete_settings(old: dict[str, Any]) -> dict[str, Any]:
    algorithm = old["algorithm"]
    settings = copy.deepcopy(EARLIER) | EARLIER_BY_ALGORITHM[algorithm] | old["args"]
    if old["format"] < 3 and old["spaces"][0][0] in ("Dict", "Tuple"):
        settings["convolutions"] = "none"  # their images were flattened
    # SAC's held warm-up has pink noise for an heir. PPO's has none: the flag lasts the whole run.
    if algorithm == "sac":
        settings["pink_noise"] = settings.get("warm_up_hold", 0) > 0
    elif algorithm == "ppo_continuous":
        settings["pink_noise"] = False
    return {name: value for name, value in settings.items() if name not in REMOVED_SETTINGS}


class Image(NamedTuple):
    channels: int  # of all the stacked frames
    sides: tuple[int, int]
    channel_axis: int  # in the environment's own array
    of_bytes: bool


def images_in(space: tuple[str, Any], settings: dict[str, Any]) -> list[Image]:
    """The parts of a described space that go through convolutions, in order."""
    kind, values = space
    if kind == "Dict":
        return [image for _, part in values for image in images_in(part, settings)]
    if kind == "Tuple":
        return [image for part in values for image in images_in(part, settings)]
    if kind != "Box" or settings["convolutions"] == "none":
        return []
    shape, of_bytes = np.shape(values["low"]), values["dtype"] in ("uint8", "bool")
    if len(shape) == 2 and of_bytes:
        shape = (1, *shape)
    if len(shape) != 3 or sorted(shape)[1] < 3:
        return []
    first, middle, last = shape
    # Two equal neighbours are the height and width. Otherwise, the shorter end is the channels.
    if first != middle and (middle == last or first < last):
        return [Image(first * settings["frame_stack"], (middle, last), -3, of_bytes)]
    return [Image(last * settings["frame_stack"], (first, middle), -1, of_bytes)]


# ---- Formats 1 and 2 -----------------------------------------------------------------------------


def split_optimizers(saved: dict[str, Any]) -> None:
    """Format 1 had an Adam of its own: a count, every first moment, and then every second one."""
    parts = saved["parts"]
    for name in [name for name, part in parts.items() if {"count", "0"} <= part.keys()]:
        count, *moments = (tensor.contiguous() for tensor in parts.pop(name).values())
        half = len(moments) // 2
        state = {
            i: {"step": count.clone(), "exp_avg": moments[i], "exp_avg_sq": moments[half + i]}
            for i in range(half)
        }
        saved.setdefault("others", {})[name] = {"state": state}


def rename_weights(saved: dict[str, Any], images: list[Image]) -> None:
    """The networks held the same tensors in the same order, under other names."""
    parts = saved["parts"]
    statistics = parts.pop("observation_normalizer", {})  # PPO's, which were outside its encoder
    if statistics and saved["args"]["norm_obs"]:
        parts["encoder"] = statistics | parts.get("encoder", {})
    names = tensor_names(saved["algorithm"], saved["args"], images[0].sides if images else None)
    for part in parts.keys() & names.keys():
        parts[part] = dict(zip(names[part], parts[part].values(), strict=True))


def flatten_experience(experience: dict[str, Any], images: list[Image]) -> None:
    columns = experience.get("columns") or experience.get("arrays", {})
    if images:  # they were stored as [C, H, W]
        for name in columns.keys() & {"frames", "observations", "next_observations"}:
            columns[name] = columns[name].movedim(-3, images[0].channel_axis).flatten(-3)
    if "arrays" in experience:  # a rollout was [T, N], discarded steps and all
        t, env = (~columns["discarded"][: experience["size"]]).nonzero(as_tuple=True)
        rows = {name.removesuffix("s"): x[t, env] for name, x in columns.items() if x.ndim > 1}
        experience.clear()
        experience["rows"] = rows | {"env": env, "first": rows["done"]}


# ---- Scales --------------------------------------------------------------------------------------


def count_measurements(saved: dict[str, Any]) -> int:
    """How often format 4 would have measured its scales: once a rollout, or in 200 updates."""
    if "num_steps" in saved["args"]:
        return saved["global_step"] // saved["args"]["num_steps"]
    return -(-saved["updates"] // 200)


def convert_normalizers(parts: dict[str, Any], images: list[Image], measurements: int) -> None:
    for state in parts.values():
        for key in [key for key in state if "normalizers." in key]:
            *_, index, statistic = key.split(".")
            if statistic == "count":  # it counted observations
                state[key] = torch.tensor(float(measurements))
            elif int(index) < len(images) and not (image := images[int(index)]).of_bytes:
                # An image of floats had statistics for each channel, and now has for each number.
                state[key] = state[key].expand(image.channels, *image.sides).clone()


def convert_value_scale(
    saved: dict[str, Any], old_settings: dict[str, Any], measurements: int
) -> None:
    """The scale starts where the old statistics stood, so the networks give what they did."""
    parts, settings = saved["parts"], saved["args"]
    scale = {
        "count": torch.tensor(0.0),
        "mean": torch.tensor(0.0),
        "std": torch.tensor(OUTPUT_STDS.get(saved["algorithm"], 1.0)),
        "limits": torch.tensor([-3e38, 3e38]),
    }
    distributional = settings.get("distributional", False)
    if distributional and None in (settings["v_min"], settings["v_max"]):
        atoms = parts["support"]["atoms"]  # which reach about 10 spreads either way
        scale["mean"] = atoms.mean()
        scale["std"] = (atoms[-1] - atoms[0]) / 20
        scale["count"] += measurements
    elif distributional and settings["norm_reward"]:
        divisor = reward_divisor(parts, old_settings)  # a fixed support is now in the task's units
        atoms = parts.get("support", first_support(settings))["atoms"]
        parts["support"] = {"atoms": atoms * divisor}
        settings["v_min"] *= divisor
        settings["v_max"] *= divisor
    elif settings["norm_reward"]:
        scale["std"] *= reward_divisor(parts, old_settings)
        scale["count"] += measurements
    parts["value_scale"] = scale


def first_support(settings: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Rainbow's support at a run's start. A free end is at ±1, or clear of the fixed one."""
    low, high = settings["v_min"], settings["v_max"]
    if low is None and high is None:
        low, high = -1.0, 1.0
    elif high is None:
        high = 1.0 if low < 1 else low + max(2.0, abs(low))
    elif low is None:
        low = -1.0 if high > -1 else high - max(2.0, abs(high))
    return {"atoms": torch.linspace(low, high, settings["n_atoms"])}


def reward_divisor(parts: dict[str, Any], settings: dict[str, Any]) -> float:
    """What the run was dividing its rewards by."""
    if "return_normalizer" in parts:
        *_, std = parts["return_normalizer"].values()
        return std.item()
    if "reward_scale" not in parts:
        return 1.0
    # Tiny rewards were raised until the largest was `least`, and huge ones lowered to `most`.
    least, most = 1.0, settings.get("mean_reward", 10.0)
    if "n_step" in settings:
        least = sum(settings["gamma"] ** k for k in range(settings["n_step"]))
        most = 2 * least
    (seen,) = parts["reward_scale"].values()
    largest, total, count = seen.tolist()
    if count == 0:
        return 1.0
    return min(largest / least, max(1.0, total / count / most))


# ---- What only format 4 holds --------------------------------------------------------------------


def complete_parts(saved: dict[str, Any]) -> None:
    algorithm, settings, parts = saved["algorithm"], saved["args"], saved["parts"]
    for name in list(parts):
        if name in REMOVED_PARTS or name.startswith("weights."):  # those repeated the networks'
            del parts[name]
        elif parts[name].keys() == {"0"} and "." not in name:  # an edited copy's bare parameter
            parts[name] = parts[name]["0"]

    if algorithm == "rainbow":
        parts.setdefault("support", first_support(settings))
    if algorithm == "sac" and "critics" in parts:  # --crossq may have none, and never uses them
        parts.setdefault("target_critics", copy.deepcopy(parts["critics"]))
    if algorithm == "ppo_discrete":
        parts["clip_coef"] = torch.tensor(settings["clip_coef"])
    if algorithm.startswith("ppo"):
        shared = "memory" if algorithm == "ppo_recurrent" else "encoder"
        parts.setdefault(shared, {})
        if "critic" in parts and "networks" not in parts:  # PPO's list of its other networks
            parts["networks"] = {
                f"{i}.{key}": tensor
                for i, name in enumerate(("actor", "critic", shared))
                for key, tensor in parts[name].items()
            }


def complete_checkpoint(saved: dict[str, Any]) -> None:
    settings = saved["args"]
    saved["others"] |= {"timesteps": saved["global_step"], "updates": saved["updates"]}
    saved["optimizers"] = {}  # so their rates come from the settings
    saved["random"].setdefault("python", random.Random(settings["seed"]).getstate())
    kind, key, *position = np.random.RandomState(settings["seed"] % 2**32).get_state()
    saved["random"]["numpy"] = (kind, np.asarray(key).tolist(), *position)
    if "rows" in saved["experience"]:
        columns = rollout_columns(saved["experience"]["rows"], settings["num_envs"])
        saved["experience"] = {"columns": columns, "recent": torch.zeros(0, 2)}


def rollout_columns(rows: dict[str, torch.Tensor], envs: int) -> dict[str, torch.Tensor]:
    """A list of transitions as [T, N] columns, in which each environment's come first."""
    owners = rows["env"].long()
    times = torch.tensor([(owners[:i] == env).sum() for i, env in enumerate(owners)]).long()
    shape = (0, envs)
    if len(owners):
        shape = (int(times.max()) + 1, max(envs, int(owners.max()) + 1))
    rows = rows | {
        "valid": torch.ones(len(owners), dtype=torch.bool),
        "reward": rows["reward"].float(),
    }
    columns = {}
    for name, column in rows.items():
        if name not in ("valid", "first", "terminated"):
            name += "s"
        columns[name] = column.new_zeros(*shape, *column.shape[1:])
        columns[name][times, owners] = column
    return columns
