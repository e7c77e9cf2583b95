"""Format 4's settings as format 5 has them. Frozen, as to_format_5.py is."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym

from .format_5_spaces import Space

REMOVED = """checkpoint_frequency capture_video track device eval_env_id eval_env_kwargs
    async_envs""".split()
DEFAULT_IDS = {
    "dqn": "CartPole-v1",
    "rainbow": "CartPole-v1",
    "sac": "Pendulum-v1",
    "ppo_continuous": "Pendulum-v1",
    "ppo_discrete": "CartPole-v1",
    "ppo_recurrent": "CartPoleNoVel-v1",
}
HELD_OUT = "onefile_rl.wrappers:HeldOut-v0"


def new_settings(algorithm: str, old: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in old.items() if name not in REMOVED}
    settings["clip_obs"] = 10.0  # as the policy has always seen them
    if algorithm in ("dqn", "rainbow"):
        settings["max_hold"] = 1
    if algorithm == "rainbow":
        settings["noisy_e"] = 0.0
        del settings["apex_epsilons"]
    if algorithm in ("dqn", "rainbow", "sac"):
        settings["bfloat16"] = False
    if algorithm == "ppo_continuous":
        del settings["pink_noise"]
    if old["env_id"] == "make_env":
        settings["env_id"] = f"make_env:{DEFAULT_IDS[algorithm]}"
    if has_held_out(old) and fits_held_out(algorithm, old):
        settings["env_id"] = HELD_OUT
        names = ("env_id", "env_kwargs", "eval_env_id", "eval_env_kwargs")
        settings["env_kwargs"] = {name: old[name] for name in names}
    return settings


def dropped(algorithm: str, old: dict[str, Any]) -> dict[str, str]:
    """A warning for each setting that was in use, and could not be carried over."""
    notes = {}
    if has_held_out(old) and not fits_held_out(algorithm, old):
        task = f"--eval-env-id {old['eval_env_id']} and --eval-env-kwargs {old['eval_env_kwargs']}"
        outcome = "so the run now evaluates on its training task"
        notes["eval_env_id"] = f"{task} are dropped, {outcome}. Use onefile-rl-evaluate."
    if algorithm == "ppo_continuous" and old["pink_noise"]:
        notes["pink_noise"] = "--pink-noise is dropped, so the run now explores with white noise."
    if algorithm == "rainbow" and old["apex_epsilons"]:
        notes["apex_epsilons"] = "--apex-epsilons is dropped, so every environment has the same ε."
    if old["capture_video"]:
        notes["capture_video"] = "--capture-video is dropped. Use onefile-rl-evaluate."
    if old["track"]:
        notes["track"] = "--track is dropped. Use onefile-rl-track."
    if old["async_envs"]:
        notes["async_envs"] = "--async-envs is dropped. Use onefile-rl-workers."
    return notes


def has_held_out(old: dict[str, Any]) -> bool:
    return bool(old["eval_env_id"] or old["eval_env_kwargs"])


def fits_held_out(algorithm: str, old: dict[str, Any]) -> bool:
    """The wrapper builds single environments by gym.make, and none that a script itself builds."""
    special = ("make_env", "external_env:", "MinAtar/", "CartPoleNoVel-v1", "PendulumNoVel-v1")
    ids = [old["env_id"], old["eval_env_id"] or old["env_id"]]
    by_script = any(x.startswith(special) or is_atari(algorithm, x) for x in ids)
    return not (by_script or old["native_envs"])


def is_atari(algorithm: str, env_id: str) -> bool:
    """Whether the script preprocessed this game."""
    if algorithm in ("sac", "ppo_continuous") or env_id.startswith("make_env"):
        return False
    name = env_id.rpartition(":")[2]
    if not find_spec("ale_py"):
        return name.startswith("ALE/") or "NoFrameskip" in name
    import_module("ale_py")  # which registers its ids
    return name in gym.registry and str(gym.registry[name].entry_point).startswith("ale_py")


def with_single_frames(settings: dict[str, Any], space: Space) -> tuple[dict[str, Any], Space]:
    """An Atari environment gave a stack of frames. Now it gives one, and the script stacks them."""
    kind, values = space
    newest = slice(1) if settings["native_envs"] else 0  # ale-py's own stack keeps its axis
    frame = values | {end: values[end][newest] for end in ("low", "high")}
    kwargs = {name: x for name, x in settings["env_kwargs"].items() if name != "stack_num"}
    return settings | {"frame_stack": len(values["low"]), "env_kwargs": kwargs}, (kind, frame)
