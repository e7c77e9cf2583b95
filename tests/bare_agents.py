"""A script's agent, replay and transitions, made with no environment and no run."""

from types import SimpleNamespace

import numpy as np
from gymnasium import spaces


def layout_of(script, args, features=1):
    return script.Layout(spaces.Box(-np.inf, np.inf, (features,)), args)


def agent_of(script, args, actions, features=1):
    return script.Agent(args, layout_of(script, args, features), script.ActionMap(actions))


def replay_of(script, args, features=1):
    """The replay of dqn.py or rainbow.py."""
    envs = SimpleNamespace(
        vector=SimpleNamespace(num_envs=args.num_envs),
        history=args.frame_stack,
        layout=layout_of(script, args, features),
        action_map=script.ActionMap(spaces.Discrete(2)),
    )
    return script.Replay(args, envs)


def transition(script, observation=(0,), next_observation=(0,), env=0, envs=1, **given):
    """A Step with one valid row. Unless told otherwise, it is unpaid, and in mid-episode."""
    row = dict(valid=True, first=False, action=0, terminated=False, ended=False, info={}) | given
    row |= dict(observation=np.float32(observation), next_observation=np.float32(next_observation))
    row["reward"] = np.float32(given.get("reward", 0))
    columns = {}
    for name in script.Step._fields:
        value = np.asarray(row.get(name.removesuffix("s")))
        columns[name] = np.zeros((envs, *value.shape), value.dtype)
        columns[name][env] = value[()]
    return script.Step(**columns)
