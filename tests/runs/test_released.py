"""A run folder from any released format, once upgraded, opens whole and behaves as it did.

When a format is released, add folders for it to released_runs/, and keep the old ones as they are.
Each is a short run, less its event files and script. A name that ends in "stopped" was stopped in
mid-rollout. Its behaviour.json has what the release itself gave, in one of two forms:

- A list, for a probe with episodes of 5 steps: the action and the value at a few counts.
- An object, which envs/archived.py describes.

The old files are read here with torch.load alone.
"""

import json
import shutil
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import flatten

import archived
import dqn
import ppo_recurrent
import probes
import rainbow
import sac
from harness import PPOS, ROOT, SCRIPTS, checkpoint, output, ready_slots, results, stored, value
from onefile_rl.upgrade import upgrade

FOLDERS = sorted((ROOT / "tests/released_runs").glob("format-*/*"))
CALM = {"fault": None, "pays_for_action": False}
TIGHT = dict(rel=1e-4, abs=2e-6)  # PPO's outputs differ by little more than 1e-3
FOR_LEARNING = {"target": "target", "target_critics": "target_critics", "temperature": "log_alpha"}


def behaviour(folder):
    return json.loads((folder / "behaviour.json").read_text())


def released(wanted=lambda folder: True):
    cases = [
        pytest.param(script, folder, id=f"{folder.name}-{folder.parent.name}")
        for folder in filter(wanted, FOLDERS)
        for script in SCRIPTS
        if script.ALGORITHM == folder.name.split("-")[0]
    ]
    return pytest.mark.parametrize("script, folder", cases)


of_probes = released(lambda folder: isinstance(behaviour(folder), list))
of_archived = released(lambda folder: isinstance(behaviour(folder), dict))


@pytest.fixture
def old(folder):
    if "atari" in folder.name:
        pytest.importorskip("ale_py", reason="needs the atari extra")
    return Path(shutil.copytree(folder, "old"))


def maker(folder):
    return archived.Archived if folder.name == "dqn-make-env" else None


@pytest.fixture
def reopened(script, folder, old):
    """The upgraded run as a resume finds it, before its first step."""
    upgrade(old)
    args = script.Args(resume=old, total_timesteps=1000, eval_episodes=0, device="cpu")
    kind = script.Rollout if script in PPOS else script.Replay
    with script.started(args, kind, None, maker(folder)) as (*_, run):
        run.dice = torch.get_rng_state()
    return run


# ---- Every folder --------------------------------------------------------------------------------


def adam_states(saved):
    """What an old file holds for each optimiser's parameters, in order."""
    if saved["format"] > 1:
        others = saved["others"].items()
        return {name: list(other["state"].values()) for name, other in others if "optim" in name}
    states = {}
    for name, part in saved["parts"].items():
        if name.endswith("optimizer"):
            size = len(part) // 2
            states[name] = [
                {"step": part["count"], "exp_avg": part[str(i)], "exp_avg_sq": part[str(size + i)]}
                for i in range(size)
            ]
    return states


def in_any_order(tensors):
    return sorted(number for tensor in tensors for number in tensor.flatten().tolist())


@released()
def test_released_run_opens_whole(script, folder, reopened):
    saved = checkpoint(folder)
    agent = reopened.agent
    assert (agent.timesteps, agent.updates) == (saved["global_step"], saved["updates"])
    assert agent.results["train_seconds"] == saved["train_seconds"]
    assert torch.equal(reopened.dice, saved["random"]["cpu"])
    for name in saved["parts"].keys() & FOR_LEARNING:
        now = [x for key, x in agent.named_parameters() if key.startswith(FOR_LEARNING[name])]
        then = saved["parts"][name].values()
        assert set(in_any_order(then)) >= set(in_any_order(now)) != set(), name
    for name, states in adam_states(saved).items():
        for key in ("step", "exp_avg", "exp_avg_sq"):
            now = [state[key] for state in getattr(agent, name).state.values()]
            assert in_any_order(now) == in_any_order(state[key] for state in states)
    if saved["format"] == 4:
        torch.testing.assert_close(agent.value_scale.state_dict(), saved["parts"]["value_scale"])
    if saved["format"] == 4 and script in PPOS:
        assert torch.equal(agent.recent, saved["experience"]["recent"])


@released()
def test_released_run_carries_on_with_its_own_settings(script, train, folder, old, monkeypatch):
    saved, updates = checkpoint(old), results(old)["updates"]
    upgrade(old)
    changes = dict(layer_norm=True, crossq=True, adam_beta1=0.5, hidden_sizes=(3,), gamma=0.1)
    changes |= dict(entropy_per_dimension=-0.25, weight_decay=0.3)
    changes = {name: x for name, x in changes.items() if hasattr(script.Args, name)}
    for preset in getattr(script, "PRESETS", ()):
        monkeypatch.setitem(script.PRESETS, preset, changes)
    # What a run did before there was a setting for it, whatever the default is now.
    expected = dict(layer_norm=False, crossq=False, adam_beta1=0.9, initial_horizon=1)
    expected |= dict(entropy_per_dimension=-1, norm_obs=False, norm_reward=False, pad_images=False)
    expected |= dict(frame_stack=1, weight_decay=0) | saved["args"]
    for name in ("total_timesteps", "env_id", "env_kwargs", "convolutions", "device"):
        expected.pop(name, None)
    if "atari" in folder.name:
        expected["frame_stack"] = 4
    task = dict(env_kwargs=CALM) if "probes" in saved["args"]["env_id"] else dict(same_task=False)

    for more in (24, 48):  # the second resume reads what the first one wrote
        budget = results(old)["global_step"] + more
        run = train(resume=old, total_timesteps=budget, make_env=maker(folder), **task)
        assert updates < (updates := run.results["updates"])
        for name, states in adam_states(saved).items():
            steps = {x["step"].item() for x in getattr(run.agent, name).state.values()}
            assert steps == ({updates} if states else set())
        for name in expected.keys() & vars(run.args):
            found = getattr(run.args, name)
            if name in ("v_min", "v_max"):  # a fixed support is now in the task's units
                found = pytest.approx(found)
            assert found == expected[name], name


def transitions_of(rollout):
    """Each environment's in turn, with the next observations that their advantages would use."""
    if not rollout.steps:
        return []
    steps = rollout.stacked()
    found = []
    for env, t in zip(*steps.valid.T.nonzero()):
        row = {name.removesuffix("s"): x[t, env] for name, x in steps._asdict().items()}
        row["next_observation"] = steps.observations[t + 1, env]
        if "states" in steps._fields:
            row["next_state"] = steps.states[t + 1, env]
        found.append(row | {"env": env})
    return found


# ---- The probe's folders -------------------------------------------------------------------------


def observation(folder, count):
    kind = checkpoint(folder)["args"]["env_kwargs"].get("observations", "count")
    return probes.OBSERVATIONS[kind][1](SimpleNamespace(count=count))


@of_probes
def test_released_policy_behaves_as_it_did(script, folder, old):
    with pytest.raises(script.RunError, match="onefile-rl-upgrade"):
        script.load_policy(old)
    upgrade(old)
    policy = script.load_policy(old)
    for row in behaviour(folder):
        policy.reset()
        assert policy(observation(folder, row["count"])) == pytest.approx(row["action"], **TIGHT)
        assert output(policy.agent, policy.observations[0]) == pytest.approx(row["value"], **TIGHT)

    parts = checkpoint(folder)["parts"]
    if "return_normalizer" in parts and policy.args.norm_reward:  # values keep their worth
        *_, divisor = parts["return_normalizer"].values()
        assert value(policy.agent, policy.observations[0]) == pytest.approx(
            divisor.item() * row["value"], **TIGHT
        )
    returns = script.evaluate(script.Args(evaluate=old, env_kwargs=CALM, eval_episodes=2))
    assert returns["deterministic"] == [5, 5]


@of_probes
def test_probes_experience_is_kept(script, folder, reopened):
    saved = checkpoint(folder)
    space = reopened.envs.spaces[0]
    frames = np.float32([flatten(space, observation(folder, count)) for count in range(6)])
    if script in PPOS:
        assert reopened.experience.transitions == saved["global_step"] % 24
        if reopened.experience.transitions:
            assert_rollout_kept(reopened.experience, saved["experience"], frames)
    else:
        assert_replay_kept(reopened, saved["experience"], frames)


def assert_rollout_kept(rollout, kept, frames):
    """From timestep 24 to 30: the last two steps of each of 3 environments' episodes."""
    expected = dict(terminated=[False, True] * 3, done=[False, True] * 3)
    expected["observation"] = frames[[3, 4] * 3]
    expected["next_observation"] = frames[[4, 5] * 3]
    for name in ("action", "reward"):
        expected[name] = kept["arrays"][f"{name}s"][: kept["size"]].transpose(0, 1).flatten(0, 1)
    for name, column in expected.items():
        np.testing.assert_array_equal([x[name] for x in transitions_of(rollout)], column, name)


def assert_replay_kept(run, kept, frames):
    now = run.experience.state_dict()
    for name in kept["columns"].keys() - {"frames", "observations", "next_observations"}:
        assert torch.equal(now.get("columns", now)[name], kept["columns"][name]), name
    for name in kept.keys() - {"columns", "in_episode", "leaves"}:
        np.testing.assert_array_equal(now[name], kept[name], name)
    if "leaves" in kept:  # a resume also admits the last windows of the episodes that it cuts
        whole = kept["leaves"] > 0
        assert torch.equal(now["leaves"][whole], kept["leaves"][whole])
    observations, *_, afters = stored(run)
    assert len(observations) == run.agent.timesteps
    times = np.arange(len(observations))
    ahead = np.minimum(getattr(run.agent.args, "n_step", 1), len(times) - times)
    np.testing.assert_array_equal(observations, frames[times % 5])
    np.testing.assert_array_equal(afters, frames[np.minimum(times % 5 + ahead, 5)])


# ---- The folders of archived.py ------------------------------------------------------------------


def digest(array):
    return sha256(np.float32(array).tobytes()).hexdigest()


def numbers(nested):
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        return [number for part in nested for number in numbers(part)]
    return np.ravel(nested).tolist()


@torch.no_grad()
def outputs_and_values(script, policy):
    """For the observation on which the policy has just acted."""
    agent = policy.agent
    seen = torch.tensor(policy.observations)
    if script is dqn:
        return agent(seen), []
    if script is rainbow:
        return agent.q_values(agent(seen)), []
    if script is sac:
        return agent.actor(seen).chunk(2, 1)[0], agent.critics(seen, agent(seen))
    features = agent.features(seen)
    if script is ppo_recurrent:
        features = torch.tensor(policy.states).chunk(2, 1)[0]
    return agent.actor(features), agent.critic(features)


def assert_plays_as_it_did(script, policy, env, episodes):
    for seed, episode in zip([0, None], episodes, strict=True):
        seen, info = env.reset(seed=seed)
        policy.reset()
        for step in episode:
            if "frame" in step:
                assert digest(seen) == step["frame"]
            masks = {"action_mask": info["action_mask"]} if "action_mask" in info else {}
            action = policy(seen, **masks)
            assert numbers(action) == pytest.approx(numbers(step["action"]), **TIGHT)
            outputs, values = outputs_and_values(script, policy)
            assert numbers(outputs) == pytest.approx(step["outputs"], **TIGHT)
            assert numbers(values) == pytest.approx(step.get("values", []), **TIGHT)
            seen, *_, info = env.step(action)


@of_archived
def test_archived_policy_behaves_as_it_did(script, folder, old):
    upgrade(old)
    recorded = behaviour(folder)
    args = script.Args(evaluate=old, eval_episodes=1)
    for name, place in (("episodes", old), ("best", old / "best")):
        if name in recorded:
            with closing(maker(folder)() if maker(folder) else script.make_env(args)) as env:
                assert_plays_as_it_did(script, script.load_policy(place), env, recorded[name])
    if not getattr(args, "distributional", False):
        scale = script.load_policy(old).agent.value_scale
        assert dict(mean=scale.mean, unit=scale.unit) == pytest.approx(recorded["value_scale"])
    assert len(script.evaluate(args, maker(folder))["deterministic"]) == 1


def replayed(script, replay, old_leaves):
    if script is sac:
        columns = replay.at(...)
    elif script is dqn:
        columns = replay.transitions(ready_slots(replay))
    else:  # a resume also admits the last windows of the episodes that it cuts
        slots = np.flatnonzero(old_leaves)
        columns = replay.transitions(slots) | {"priority": replay.tree.leaves[slots]}
    names = [name.removesuffix("s") for name in columns]
    return [dict(zip(names, row)) for row in zip(*columns.values())]


@of_archived
def test_archived_experience_is_kept(script, folder, reopened):
    expected = behaviour(folder)["transitions"]
    if script in PPOS:
        found = transitions_of(reopened.experience)
        expected.sort(key=lambda row: row["env"])
        for row, after in zip(expected, [*expected[1:], {"env": None}]):
            row["done"] = after["env"] != row["env"] or after["first"]
            del row["first"]
    else:
        old_leaves = checkpoint(folder)["experience"].get("leaves")
        found = replayed(script, reopened.experience, old_leaves)

    for now, then in zip(found, expected, strict=True):
        for name, kept in then.items():
            if isinstance(kept, str):
                assert digest(now[name]) == kept, name
            else:
                assert numbers(now[name]) == pytest.approx(numbers(kept), rel=1e-6), name
        if script is ppo_recurrent:  # at an ending too, where the old rollout had no such state
            row = [now[name][None] for name in ("observation", "state", "mask")]
            assert now["next_state"] == pytest.approx(reopened.agent.act(*row)[1][0], **TIGHT)


@of_archived
def test_adams_moments_stay_with_their_weights(script, old):
    saved = checkpoint(old)
    trained = {"optimizer": "networks" if script in PPOS else "online"}
    if script is sac:
        trained = {"actor_optimizer": "actor", "critic_optimizer": "critics"}
    for name, part in trained.items():  # give each number a moment that equals it
        buffers = ("normalizers", "running", "tracked")
        weights = [
            x for key, x in saved["parts"][part].items() if not any(b in key for b in buffers)
        ]
        for index, state in saved["others"][name]["state"].items():
            state["exp_avg"] = weights[index].clone()
    torch.save(saved, old / "checkpoint.pt")

    upgrade(old)
    agent = script.saved_agent(script.load_policy(old), checkpoint(old))
    for name in trained:
        optimizer = getattr(agent, name)
        for weight in optimizer.param_groups[0]["params"]:
            assert torch.equal(optimizer.state[weight]["exp_avg"], weight)
