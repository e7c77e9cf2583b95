"""A run has one task: --resume carries it on, and --init-from starts a run on another."""

import copy
import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import dqn
import ppo_discrete
import ppo_recurrent
import probes
import rainbow
import sac
from harness import (
    PPOS,
    actions_for,
    checkpoint,
    files,
    first_network,
    one_of_each,
    only,
    stored,
    value,
)


@pytest.mark.parametrize("change", [{"env_kwargs": {"rewards": [2]}}, {"env_id": "Probe-v0"}])
@one_of_each
def test_resume_on_another_task_is_refused(train, refusal, change):
    folder = train().folder
    before, message = files(folder), refusal(resume=folder, total_timesteps=72, **change)
    assert "--init-from" in message and "--same-task" in message and files(folder) == before


@one_of_each
def test_same_task_takes_the_new_arguments_and_is_not_remembered(train, main, refusal):
    folder = train().folder
    main(resume=folder, total_timesteps=72, env_kwargs={"marker": "moved"}, same_task=True)
    assert checkpoint(folder)["args"]["env_kwargs"]["marker"] == "moved"
    assert "--same-task" in refusal(resume=folder, total_timesteps=96, env_kwargs={"marker": "b"})


@one_of_each
def test_same_task_under_another_id_keeps_its_arguments(train):
    first = train({"lengths": [5]})
    second = train(resume=first.folder, env_id="Probe-v0", total_timesteps=72)
    assert second.args.env_kwargs == first.args.env_kwargs


@only(dqn, sac)
def test_resume_with_another_preset_is_refused(script, train, refusal):
    other = dict(preset=list(script.PRESETS)[-1], total_timesteps=72)
    assert "preset" in refusal(resume=train().folder, **other)


@only(dqn, rainbow, ppo_discrete, ppo_recurrent)
def test_resume_with_a_vector_environment_of_another_size_is_refused(script, train):
    def make(count, **probe):
        return gym.vector.SyncVectorEnv([partial(probes.Probe, "discrete", **probe)] * count)

    with pytest.raises(ZeroDivisionError):  # in mid-rollout
        train(make_env=partial(make, 3, fault="raise", fault_at=11), run_dir="a")
    with pytest.raises(script.RunError, match="--num-envs"):
        train(resume="a", make_env=partial(make, 2))


@pytest.mark.parametrize("keys", ["ba", "ac"], ids=["reordered", "renamed"])
@one_of_each
def test_dict_with_other_keys_is_refused_with_both_spaces(script, train, keys):
    def make(names):
        env = probes.Probe(actions_for(script), lengths=[3])
        space = spaces.Dict([(name, probes.LINE) for name in names])
        return gym.wrappers.TransformObservation(env, lambda x: dict.fromkeys(names, x), space)

    folder = train(make_env=partial(make, "ab")).folder
    both = f"(?s)'a'.*'b'.*'{keys[0]}'.*'{keys[1]}'"
    for opening in ("resume", "init_from"):
        with pytest.raises(script.RunError, match=both):
            train(**{opening: folder}, make_env=partial(make, keys))
    with pytest.raises(script.RunError, match=both):
        script.evaluate(script.Args(evaluate=folder), partial(make, keys))


@one_of_each
def test_nested_argument_keeps_the_keys_that_are_not_given(script, train):
    folder = train({"marker": {"lanes": 3, "duration": 40}}).folder
    given = {"marker": {"duration": 12}}
    script.evaluate(script.Args(evaluate=folder, env_kwargs=given, eval_max_steps=1))
    assert probes.opened[-1].marker == {"lanes": 3, "duration": 12}


def test_init_from_starts_with_the_policy_and_nothing_else(script, train, main, spy):
    parent = (
        train(probes.RANDOM, eval_frequency=24, eval_episodes=1, anneal_lr=True).folder / "best"
    )

    before, policy = files(parent), script.load_policy(parent)
    started = spy(script.Run, "__init__", lambda x, _: (x[0], copy.deepcopy(x[0].agent)))
    changes = dict(env_kwargs={"pays_for_action": False}, eval_frequency=0)
    changes |= {} if script in PPOS else dict(learning_starts=16)
    main(init_from=parent, run_dir="child", **changes)
    ((run, agent),) = started
    assert (agent.timesteps, agent.updates) == (0, 0)
    assert not any(x.state for x in vars(agent).values() if isinstance(x, torch.optim.Optimizer))
    inherited = script.load_policy(parent)
    inherited.agent = agent
    for count in np.linspace(-2, 2, 9):
        assert inherited([count]) == pytest.approx(policy([count]))
        assert value(agent, [count]) == value(policy.agent, [count])
    assert not torch.equal(*([*first_network(x).parameters()][-1] for x in (run.agent, agent)))
    if script not in PPOS:  # none of the old task's rewards
        assert stored(run)[2].min() >= 1
    settings = json.loads((run.folder / "args.json").read_text())
    assert settings["init_from"] == str(parent) and settings["env_kwargs"]["lengths"] == [5]
    assert run.results["global_step"] == 48 and files(parent) == before

    (parent / "policy.pt").unlink()  # which a resume no longer needs
    assert train(resume="child", total_timesteps=72).args.init_from == str(parent)


@one_of_each
@pytest.mark.parametrize("change", [{"hidden_sizes": (3, 3)}, {"frame_stack": 2}])
@pytest.mark.parametrize("opening", ["init_from", "evaluate"])
def test_policy_in_networks_of_other_sizes_is_refused(train, main, opening, change):
    with pytest.raises(RuntimeError, match="size mismatch"):
        main(**{opening: train().folder}, **change)


@only(*PPOS, sac, rainbow)
def test_init_from_explores_anew(script, train):
    """A policy that is sure of itself would never try what the new task needs."""
    sure = dict(learning_rate=0.05, anneal_lr=False, total_timesteps=240)
    parent = train(probes.RANDOM, **dict(q_lr=0.05) if script is sac else sure)
    slow = dict(q_lr=1e-9) if script is sac else dict(learning_rate=1e-9)
    fresh, child = (train(probes.RANDOM, **slow, init_from=x) for x in (None, parent.folder))
    chart = "losses/" + {sac: "alpha", rainbow: "noise_scale"}.get(script, "entropy")
    if script is rainbow:  # which charts its noise only every 200 updates
        script.measure_scales(parent.agent, parent.experience)
    before, after, usual = (float(run.agent.charts[chart]) for run in (parent, child, fresh))
    assert abs(after - usual) < abs(before - usual) / 2
