"""Brings a run folder of an earlier format up to the present one.

onefile-rl-upgrade runs/a
"""

import random
import shutil
import sys
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
import tyro

from ..scripts import ToolError, read_saved, script_for

FILES = ("policy.pt", "checkpoint.pt", "best/policy.pt")

# How a run behaved that was saved before these settings existed.
EARLIER: dict[str, Any] = {
    "frame_stack": 1,
    "convolutions": "none",
    "pad_images": False,
    "norm_obs": False,
    "norm_reward": False,
    "layer_norm": False,
    "weight_decay": 0.0,
    "crossq": False,
    "adam_beta1": 0.9,
    "entropy_per_dimension": -1.0,
    "anneal_lr": False,
    "initial_horizon": 1.0,
}


def upgrade(run_dir: tyro.conf.Positional[str | Path], script: str | Path | None = None) -> None:
    """Rewrite a run's files in the present format. Each original stays, as NAME.format-N.pt.

    Args:
        run_dir: the folder of a run
        script: an edited copy of the present script, if the run needs its changes
    """
    folder = Path(run_dir).expanduser()
    paths = [folder / name for name in FILES if (folder / name).exists()]
    if not paths:
        raise ToolError(f"{folder} has no policy.pt or checkpoint.pt. Give the folder of a run.")
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            for path in paths:
                upgrade_file(path, script)
    except filelock.Timeout as error:
        raise ToolError(f"Another process is training in {folder}.") from error


def upgrade_file(path: Path, copy: str | Path | None) -> None:
    saved = read_saved(path)
    algorithm, version = saved["algorithm"], saved["format"]
    script = script_for(algorithm, copy)
    if version > script.FORMAT:
        raise ToolError(f"{path} is in format {version}, which is newer than this release.")
    if version == script.FORMAT:
        print(f"{path} is already in format {version}.")
        return
    try:
        convert(saved, script)
    except (KeyError, RuntimeError, ValueError) as error:
        remedy = "If an edited copy made it, make that edit to today's, and give --script PATH."
        raise ToolError(f"{path} does not fit {algorithm}.py. {remedy}") from error
    original = path.with_suffix(f".format-{version}.pt")
    shutil.copyfile(path, original)
    script.write_file(path, saved)
    print(f"{path} is now in format {script.FORMAT}. The original is {original.name}.")


def convert(saved: dict[str, Any], script: Any) -> None:
    old_settings = saved["args"]
    saved["args"] = present_settings(saved, script)
    args = script.Args()
    vars(args).update(saved["args"], device="cpu")
    observation_space, action_space = map(script.build_space, saved["spaces"])
    layout = script.Layout(observation_space, args)
    with torch.random.fork_rng(devices=[]):  # making networks draws random numbers
        agent = script.Agent(args, layout, script.ActionMap(action_space))
    if saved["format"] < 3:
        split_optimizers(saved)
        rename_weights(saved, agent)
        flatten_experience(saved.get("experience", {}), layout)
    convert_scales(saved, old_settings, agent)
    for name, state in saved["parts"].items():
        if isinstance(getattr(agent, name, None), torch.Tensor):  # a bare parameter
            saved["parts"][name] = state["0"]
    try:  # find a misfit now, before anything is written
        script.load_states(agent, saved["parts"])
    except script.RunError as error:
        raise ValueError(error) from error
    if "experience" in saved:
        complete_checkpoint(saved, agent)
    saved["format"] = script.FORMAT


def present_settings(saved: dict[str, Any], script: Any) -> dict[str, Any]:
    """A run keeps the settings that still exist."""
    settings = EARLIER | saved["args"]
    if saved["format"] < 3 and saved["spaces"][0][0] in ("Dict", "Tuple"):
        settings["convolutions"] = "none"  # their images were flattened
    # SAC's held warm-up has pink noise for an heir. PPO's has none: the flag lasts the whole run.
    settings["pink_noise"] = "q_lr" in settings and settings.get("warm_up_hold", 0) > 0
    present = vars(script.Args())
    removed = {"mean_reward", "warm_up", "warm_up_hold", "compile"}
    own = saved["args"].keys() - removed  # a subclass of Args may have more than the script
    return {name: value for name, value in settings.items() if name in present or name in own}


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


def rename_weights(saved: dict[str, Any], agent: Any) -> None:
    """The networks held the same tensors in the same order, under other names."""
    parts = saved["parts"]
    statistics = parts.pop("observation_normalizer", {})  # PPO's, which were outside its encoder
    if statistics and agent.args.norm_obs:
        parts["encoder"] = statistics | parts.get("encoder", {})
    for name, state in parts.items():
        if isinstance(part := getattr(agent, name, None), torch.nn.Module):
            parts[name] = dict(zip(part.state_dict(), state.values(), strict=True))


def flatten_experience(experience: dict[str, Any], layout: Any) -> None:
    columns = experience.get("columns") or experience.get("arrays", {})
    if layout.images:  # they were stored as [C, H, W]
        _, channel_axis = layout.images[0]
        for name in columns.keys() & {"frames", "observations", "next_observations"}:
            columns[name] = columns[name].movedim(-3, channel_axis).flatten(-3)
    if "arrays" in experience:  # a rollout was [T, N], discarded steps and all
        t, env = (~columns["discarded"][: experience["size"]]).nonzero(as_tuple=True)
        rows = {name.removesuffix("s"): x[t, env] for name, x in columns.items() if x.ndim > 1}
        experience.clear()
        experience["rows"] = rows | {"env": env, "first": rows["done"]}


# ---- Format 3 ------------------------------------------------------------------------------------


def convert_scales(saved: dict[str, Any], old_settings: dict[str, Any], agent: Any) -> None:
    """The scales start where the old statistics stood, so the networks give what they did."""
    parts = saved["parts"]
    if "num_steps" in old_settings:
        measurements = saved["global_step"] // old_settings["num_steps"]
    else:
        measurements = -(-saved["updates"] // 200)
    for name, state in parts.items():
        for key in [key for key in state if "normalizers." in key]:
            if key.endswith("count"):  # it counted observations
                state[key] = torch.tensor(float(measurements))
            else:  # an image of floats had statistics for each channel
                state[key] = state[key].expand_as(getattr(agent, name).state_dict()[key]).clone()

    scale = agent.value_scale
    if hasattr(agent, "support") and agent.support.follows:  # to about CLIP spreads either way
        atoms = parts["support"]["atoms"]
        scale.mean.fill_(atoms.mean())
        scale.std.fill_((atoms[-1] - atoms[0]) / 20)
        scale.count += measurements
    elif agent.args.norm_reward and getattr(agent.args, "distributional", False):
        divisor = reward_divisor(parts, old_settings)  # a fixed support is now in the task's units
        for name in ("v_min", "v_max"):
            saved["args"][name] *= divisor
        parts["support"] = {
            "atoms": parts.get("support", agent.support.state_dict())["atoms"] * divisor
        }
    elif agent.args.norm_reward:
        scale.std *= reward_divisor(parts, old_settings)
        scale.count += measurements
    parts.pop("reward_scale", None)
    parts.pop("return_normalizer", None)
    parts["value_scale"] = scale.state_dict()


def complete_checkpoint(saved: dict[str, Any], agent: Any) -> None:
    """Add what only format 4 holds."""
    for name, part in vars(agent).items():
        if isinstance(part, torch.nn.Module):  # such as PPO's list of its other networks
            saved["parts"].setdefault(name, part.state_dict())
    saved["others"] |= {"timesteps": saved["global_step"], "updates": saved["updates"]}
    saved["optimizers"] = {}  # so their rates come from the settings
    saved["random"].setdefault("python", random.Random(agent.args.seed).getstate())
    kind, key, *position = np.random.RandomState(agent.args.seed % 2**32).get_state()
    saved["random"]["numpy"] = (kind, np.asarray(key).tolist(), *position)
    if "rows" in saved["experience"]:
        columns = rollout_columns(saved["experience"]["rows"], agent.args.num_envs)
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


def main() -> None:
    try:
        tyro.cli(upgrade)
    except ToolError as error:
        sys.exit(f"error: {error}")
