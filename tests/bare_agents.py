"""A script's agent, experience and transitions, made with no environment and no run."""

from types import SimpleNamespace

import numpy as np
from gymnasium import spaces

from harness import is_discrete


def task_of(script, args, actions, features=1):
    """It stands in for Environments too, where a rollout or a replay is made."""
    task = script.Task(args, spaces.Box(-np.inf, np.inf, (features,)), actions)
    task.count = args.num_envs
    return task


def agent_of(script, args, actions, features=1):
    """`args` must name a device, as "auto" is resolved only when a run starts."""
    return script.Agent(args, task_of(script, args, actions, features))


def replay_of(script, args, features=1):
    actions = spaces.Discrete(2) if is_discrete(script) else spaces.Box(-1, 1, (1,))
    return script.Replay(args, task_of(script, args, actions, features))


def rollout_of(script, args):
    return script.Rollout(args, SimpleNamespace(count=args.num_envs))


def transition(script, observation=(0,), next_observation=(0,), env=0, envs=1, **given):
    """A Step with one valid row. Unless told otherwise, it is unpaid, and in mid-episode."""
    row = dict(valid=True, action=0, reward=0.0, terminated=False, done=False, mask=[True])
    row |= dict(state=[0.0], next_state=[0.0]) | given
    row |= dict(observation=np.float32(observation), next_observation=np.float32(next_observation))
    columns = {}
    for name in script.Step._fields:
        value = np.asarray(row[name.removesuffix("s")])
        columns[name] = np.zeros((envs, *value.shape), value.dtype)
        columns[name][env] = value
    return script.Step(**columns)
