"""A run folder from any released format still opens, whole, and behaves as it did.

When FORMAT changes, add a folder for it to released_runs/, and keep the old ones as they are. Each
run is a short one on a probe with episodes of 5 steps, less its event files and script. A name that
ends in "stopped" was stopped in mid-rollout on 3 environments. behaviour.json has the action and
the value that the release itself gave, for the probe's observation at a few counts.

The folders of the task in archived.py have another form of behaviour.json, and are left out here.

The old files are read here with torch.load alone.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import probes
from harness import PPOS, ROOT, SCRIPTS, checkpoint, output, results, stored, value
from onefile_rl.upgrade import upgrade

FOLDERS = [
    folder
    for folder in sorted((ROOT / "tests/released_runs").glob("format-*/*"))
    if isinstance(json.loads((folder / "behaviour.json").read_text()), list)
]
released = pytest.mark.parametrize(
    "script, folder",
    [
        pytest.param(script, folder, id=f"{folder.name}-{folder.parent.name}")
        for folder in FOLDERS
        for script in SCRIPTS
        if script.ALGORITHM == folder.name.split("-")[0]
    ],
)
FOR_LEARNING = {"target", "target_critics", "temperature"}
CALM = {"fault": None, "pays_for_action": False}


@pytest.fixture
def old(folder):
    return Path(shutil.copytree(folder, "old"))


def observation(old, count):
    kind = checkpoint(old)["args"]["env_kwargs"].get("observations", "count")
    return probes.OBSERVATIONS[kind][1](SimpleNamespace(count=count))


def assert_behaves_as_it_did(policy, old, values=True):
    for row in json.loads((old / "behaviour.json").read_text()):
        seen = observation(old, row["count"])
        policy.reset()
        assert policy(seen) == pytest.approx(row["action"], abs=1e-4)
        worth = output(policy.agent, policy.layout.flatten(seen))
        assert not values or worth == pytest.approx(row["value"], abs=1e-4)


def adam_states(saved):
    """What a file holds for each optimiser's parameters, in order."""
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


def states_of(optimizer):
    return [optimizer.state[x] for group in optimizer.param_groups for x in group["params"]]


def test_current_format_has_a_folder(script):
    assert ROOT / f"tests/released_runs/format-{script.FORMAT}" / script.ALGORITHM in FOLDERS


@released
@pytest.mark.parametrize("upgraded", [False, True])
def test_released_policy_behaves_as_it_did(script, old, upgraded):
    version = checkpoint(old)["format"]
    if upgraded:
        upgrade(old)
    elif version < 3:
        with pytest.raises(script.RunError, match="onefile-rl-upgrade old"):
            script.load_policy(old)
        return
    has_critics = version > 1  # format 1's policy.pt held only what acts
    assert_behaves_as_it_did(script.load_policy(old), old, values=has_critics)
    returns = script.evaluate(script.Args(evaluate=old, env_kwargs=CALM, eval_episodes=2))
    assert returns["deterministic"] == [5, 5]


@released
def test_released_run_opens_whole(script, train, spy, old):
    saved = checkpoint(old)
    upgrade(old)
    opened = spy(script.Run, "__init__", lambda given, _: (given[0], torch.get_rng_state()))
    with pytest.raises(ZeroDivisionError):  # before its first step
        train(resume=old, total_timesteps=72, env_kwargs={"fault": "raise", "fault_at": 1})
    ((run, dice),), same = opened, dict(rtol=0, atol=0, check_dtype=False)
    agent, layout = run.agent, run.envs.layout
    assert_behaves_as_it_did(script.Policy(agent, layout, run.envs.action_map), old)
    assert (agent.timesteps, agent.updates) == (saved["global_step"], saved["updates"])
    assert run.seconds == saved["train_seconds"] and torch.equal(dice, saved["random"]["cpu"])
    for name in saved["parts"].keys() & FOR_LEARNING:
        now, then = getattr(agent, name).state_dict(), saved["parts"][name]
        for (key, found), expected in zip(now.items(), then.values(), strict=True):
            if not key.endswith("count"):  # which was of observations, and is of measurements
                torch.testing.assert_close(found, expected, **same)
    if "return_normalizer" in saved["parts"] and agent.args.norm_reward:  # values keep their worth
        *_, divisor = saved["parts"]["return_normalizer"].values()
        seen = layout.flatten(observation(old, 0))
        assert value(agent, seen) == pytest.approx(divisor.item() * output(agent, seen))
    for name, states in adam_states(saved).items():
        torch.testing.assert_close(states_of(getattr(agent, name)), states, **same)

    frames, kept = [layout.flatten(observation(old, n)) for n in range(6)], saved["experience"]
    if script in PPOS:
        assert_rollout_kept(run.experience, kept, frames, waiting=saved["global_step"] % 24)
    else:
        assert_replay_kept(run, kept, frames)


def assert_rollout_kept(rollout, kept, frames, waiting):
    assert rollout.transitions == waiting
    if waiting:  # from timestep 24 to 30: the last two steps of each environment's episode
        expected = dict(first=[[False] * 3] * 2, terminated=[[False] * 3, [True] * 3])
        expected["observations"] = [[frames[3]] * 3, [frames[4]] * 3]
        expected["next_observations"] = [[frames[4]] * 3, [frames[5]] * 3]
        for name in ("actions", "rewards"):
            expected[name] = kept["arrays"][name][: kept["size"]].numpy()
        for name, column in expected.items():
            np.testing.assert_array_equal(rollout.columns[name], column, name)


def assert_replay_kept(run, kept, frames):
    now = run.experience.state_dict()
    for name in kept["columns"].keys() - {"frames", "observations", "next_observations"}:
        assert torch.equal(now["columns"][name], kept["columns"][name]), name
    for name in kept.keys() - {"columns"}:
        np.testing.assert_array_equal(now[name], kept[name], name)
    observations, *_, afters = stored(run)
    counts, span = np.arange(len(observations)) % 5, getattr(run.args, "n_step", 1)
    assert run.agent.timesteps - span < len(counts) <= run.agent.timesteps
    np.testing.assert_array_equal(observations, np.array(frames)[counts])
    np.testing.assert_array_equal(afters, np.array(frames)[np.minimum(counts + span, 5)])


@released
def test_released_run_carries_on_with_its_own_settings(script, train, old, monkeypatch):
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
    for name in ("total_timesteps", "env_kwargs", "convolutions"):  # behaviour.json covers the last
        expected.pop(name, None)

    for budget in (72, 96):  # the second resume reads what the first one wrote
        run = train(resume=old, total_timesteps=budget, env_kwargs=CALM)
        assert updates < (updates := run.results["updates"])
        for name in adam_states(saved):
            assert {x["step"].item() for x in states_of(getattr(run.agent, name))} == {updates}
        for name in expected.keys() & vars(run.args):
            found = getattr(run.args, name)
            if name in ("v_min", "v_max"):  # a fixed support is now in the task's units
                found = pytest.approx(found)
            assert found == expected[name], name
