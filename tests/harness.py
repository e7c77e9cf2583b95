"""Ways to run any of the scripts briefly, and to look inside the result."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dqn
import ppo_continuous
import ppo_discrete
import ppo_recurrent
import rainbow
import sac

ROOT = Path(__file__).parents[1]
DIVIDER = "\n# ===="
SCRIPTS = [ppo_continuous, ppo_discrete, ppo_recurrent, sac, dqn, rainbow]
PPOS = [ppo_continuous, ppo_discrete, ppo_recurrent]
ROLLOUT = dict(num_steps=24, num_minibatches=2, update_epochs=2)
REPLAY = dict(learning_starts=16, batch_size=8, buffer_size=2000)
PAPER = dict(train_frequency=4, priority_exponent=0.5, start_beta=0.4)  # of the worked values
SMALL = {
    ppo_continuous: ROLLOUT | dict(num_envs=1),
    ppo_discrete: ROLLOUT | dict(num_envs=1),
    ppo_recurrent: ROLLOUT | dict(num_envs=1, memory_size=8, sequence_length=4),
    sac: REPLAY,
    dqn: REPLAY | dict(target_network_frequency=10, train_frequency=4),
    rainbow: REPLAY | PAPER | dict(target_network_frequency=10, n_step=3),
}
FIT_PPO = dict(
    total_timesteps=2400, num_steps=40, update_epochs=4, learning_rate=2e-2, norm_reward=False
)
FIT_VALUES = {  # enough, by each script's name, for a probe's values to settle
    "ppo_continuous": FIT_PPO,
    "ppo_discrete": FIT_PPO,
    "ppo_recurrent": FIT_PPO,
    "sac": dict(total_timesteps=700, tau=0.3, q_lr=1e-2, autotune=False, alpha=0.0, batch_size=64),
    "dqn": dict(total_timesteps=900, train_frequency=1, learning_rate=2e-2, batch_size=64),
    "rainbow": dict(
        total_timesteps=600, train_frequency=1, learning_rate=2e-2, batch_size=32, v_min=0, v_max=20
    ),
}


def is_discrete(script):
    """Whether it takes discrete actions. ppo_recurrent takes continuous ones too."""
    return script in (ppo_discrete, ppo_recurrent, dqn, rainbow)


def only(*scripts):
    """Runs a test on these scripts, in place of all."""
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.ALGORITHM)


# The plumbing is the same in all the scripts, so a slow test of it takes one of each kind.
one_of_each = only(ppo_continuous, dqn)


def actions_for(script):
    """The probe's simplest actions that a script takes."""
    return "discrete" if is_discrete(script) else "box"


def settings(script, probe=None, **changes):
    """A run of a fraction of a second on a probe, unless `changes` names another environment."""
    base = dict(total_timesteps=48, hidden_sizes=(8, 8), eval_episodes=0, device="cpu")
    if "env_id" not in changes or probe is not None:
        env_kwargs = {"actions": actions_for(script)} | (probe or {})
        base |= dict(env_id="probes:Probe-v0", env_kwargs=env_kwargs)
    return base | SMALL[script] | changes


def flags(values):
    """Settings as a command line."""
    words = []
    for name, value in values.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, tuple):
            words += [f"--{name}", *map(str, value)]
        else:
            words += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


def start(*words, cwd):
    """A new Python process, which finds the probes only if they are in `cwd`."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        cwd=cwd,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def finish(process, code=0):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    assert "Traceback" not in output, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(process.communicate()[0])
        time.sleep(0.02)


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def weights(folder):
    """Every saved network, optimiser and statistic, as one vector."""
    saved = checkpoint(folder)
    parts = [saved["weights"]]
    for held in saved["attributes"].values():
        if isinstance(held, dict):
            parts += held.get("state", {}).values()
    return torch.cat([x.double().cpu().flatten() for part in parts for x in part.values()])


def files(folder):
    """All but TensorBoard's, which starts a file at each launch."""
    paths = [x for x in Path(folder).rglob("*") if x.is_file() and "tfevents" not in x.name]
    return {path: path.read_bytes() for path in paths}


def results(folder):
    return json.loads(Path(folder, "results.json").read_bytes())


def charts(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: [point.value for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def ready_slots(replay):
    return np.flatnonzero(replay.ready if isinstance(replay, dqn.Replay) else replay.tree.leaves)


def transitions_in(step):
    """The valid rows of a Step, each with its fields in the singular."""
    for env in np.flatnonzero(step.valid):
        row = {name.removesuffix("s"): column[env] for name, column in step._asdict().items()}
        yield SimpleNamespace(env=env, **row)


def stored(run):
    """What a run kept to learn from: flat observations, actions, rewards, discounts, next ones.

    A replay is read as it stands, with any next masks last. PPO empties its rollout at each update,
    so this gives all that was added to it, in that order.
    """
    kept = run.experience
    if isinstance(kept, sac.Replay):
        return list(kept.at(...).values())
    if isinstance(kept, dqn.Replay | rainbow.Replay):
        return list(kept.transitions(ready_slots(kept)).values())
    discounts = np.float32([run.args.gamma * (not step.terminated) for step in run.added])
    names = ("observation", "action", "reward", "next_observation")
    *columns, after = (np.array([getattr(step, name) for step in run.added]) for name in names)
    return [*columns, discounts, after]


def first_network(agent):
    """The network that picks actions."""
    return getattr(agent, "actor", None) or agent.online


def one_step(script, timesteps):
    """Settings under which `stored` gives every step of a run, singly."""
    special = dict.fromkeys(PPOS, dict(num_steps=timesteps)) | {rainbow: dict(n_step=1)}
    return special.get(script, {}) | dict(total_timesteps=timesteps)


def value(agent, observation):
    """What the agent thinks a state is worth, in the task's units."""
    scale = agent.value_scale
    if getattr(agent.args, "distributional", False):
        return output(agent, observation)
    return scale.mean.item() + scale.unit * output(agent, observation)


@torch.no_grad()
def output(agent, observation):
    """A state's value, as the network gives it."""
    tensor = torch.from_numpy(np.float32([observation]))
    match agent:
        case ppo_continuous.Agent() | ppo_discrete.Agent():
            return agent.critic(agent.features(tensor)).item()
        case ppo_recurrent.Agent():  # at an episode's start
            return agent.critic(agent.lstm(agent.features(tensor))[0]).item()
        case sac.Agent():
            return agent.critics(tensor, agent(tensor)).mean().item()
        case dqn.Agent():
            return agent.online(tensor).max().item()
    return agent.q_values(agent.online(tensor)).max().item()


def saved_timesteps(folder):
    return checkpoint(folder)["attributes"]["timesteps"]


def rate_flag(script):
    return "q_lr" if script is sac else "learning_rate"
