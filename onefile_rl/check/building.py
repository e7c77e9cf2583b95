"""Builds the environment that an id names, as a script would."""

import sys
from importlib import import_module
from typing import Any

import gymnasium as gym

import ppo_recurrent  # for the ids that only a script knows

from ..scripts import ToolError


def build(env_id: str, env_kwargs: dict[str, Any]) -> Any:
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            sys.path.insert(0, "")  # the working folder
            import_module(module)
        # `family` also registers the games.
        if env_id in ppo_recurrent.HIDDEN_VELOCITIES or ppo_recurrent.family(env_id) == "atari":
            return ppo_recurrent.make_env(ppo_recurrent.Args(env_id=env_id, env_kwargs=env_kwargs))
        if name in gym.registry and "vectorization_mode" in gym.registry[name].kwargs:
            raise ToolError(f"This checks one gymnasium.Env, and {name} is a vector environment.")
        # Its checker would stop at the first step, with less to say.
        return gym.make(name, **{"disable_env_checker": True} | env_kwargs)
    except (gym.error.Error, ppo_recurrent.RunError, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # a fault in the environment's own code
        message = f"Cannot make {env_id}: {error}"
        if isinstance(error, gym.error.UnregisteredEnv):
            message += "\nIf a package or a file registers it, put its name first: module:Name-v0."
        raise ToolError(message) from error
