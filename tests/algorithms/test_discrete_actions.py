"""Actions with several parts, and action masks."""

import math
import re

import numpy as np
import pytest
import torch
from gymnasium import spaces

import dqn
import ppo_discrete
import probes
import rainbow
from bare_agents import agent_of
from dials import SPACES
from harness import PPOS, SCRIPTS, checkpoint, is_discrete, one_step, only, ready_slots, weights
from masked import allowed
from onefile_rl.export.deployed import Deployed
from onefile_rl.scripts import ToolError

masking_scripts = only(*filter(is_discrete, SCRIPTS))


def dials(space, best, **rest):
    quick = dict(num_steps=64, learning_rate=0.02, anneal_lr=False, num_envs=8)
    return quick | dict(env_id="dials:Dials-v0", env_kwargs=dict(space=space, best=best, **rest))


def masked(**arguments):
    env_kwargs = {"lengths": [7]} | arguments
    return dict(env_id="masked:Masked-v0", env_kwargs=env_kwargs, action_masks=True)


def agent_for(choices, **settings):
    args = ppo_discrete.Args(device="cpu", **settings)
    return agent_of(ppo_discrete, args, spaces.MultiDiscrete(choices))


@only(ppo_discrete)
@pytest.mark.parametrize(
    "space, best",
    [
        ("five", -1),
        ("dials", [7, -1]),
        ("table", [[2, 8], [-2, 3]]),
        ("switches", [1, 0, 1]),
        ("panel", [[1, 1, 0], [0, 1, 0]]),
    ],
)
def test_each_part_is_learned_in_its_own_shape_and_dtype(script, train, space, best):
    policy = script.load_policy(train(**dials(space, best), total_timesteps=768).folder)
    expected = np.array(best, SPACES[space].dtype)
    np.testing.assert_array_equal(policy([1]), expected, strict=True)
    module = Deployed(script, policy)
    np.testing.assert_array_equal(module(torch.ones(2, 1)), [expected] * 2, strict=True)
    assert {np.asarray(action).dtype for action in probes.opened[0].seen} == {expected.dtype}


@only(ppo_discrete)
@pytest.mark.parametrize("space, best", [("pair", (2, 0)), ("named", dict(gear=1, lamps=[0, 1]))])
def test_nested_actions_are_learned_and_keep_their_nesting(script, train, space, best):
    policy = script.load_policy(train(**dials(space, best), total_timesteps=768).folder)
    np.testing.assert_equal(policy([1]), best)
    assert {type(action) for action in [policy([1]), *probes.opened[0].seen]} == {type(best)}


def test_log_probability_is_the_sum_over_parts():
    logits = torch.tensor([[1.0] * 11 + [9] + [1, 2, 5]]).log()
    parts = agent_for([12, 3]).policy(logits, None)
    log_prob = ppo_discrete.categorical_log_prob(torch.tensor([[11, 1]]), parts)
    assert log_prob.item() == pytest.approx(math.log(9 / 20) + math.log(2 / 8))


def test_parts_are_sampled_apart_and_by_their_probabilities():
    torch.manual_seed(0)
    agent = agent_for([3, 2])
    logits = torch.tensor([0.7, 0.2, 0.1, 0.25, 0.75]).log()
    agent.actor.register_forward_hook(lambda _, __, output: logits.expand_as(output))
    actions = agent.act(torch.zeros(20_000, 1), None).numpy()
    shares = np.bincount(actions @ [2, 1]) / len(actions)
    assert shares == pytest.approx(np.outer([0.7, 0.2, 0.1], [0.25, 0.75]).ravel(), abs=0.01)


@only(ppo_discrete)
def test_250_by_11_is_learned_stopped_resumed_and_evaluated(script, train):
    task = dials("wide", [137, 4], stop_at=200) | dict(num_steps=512, hidden_sizes=(32,))
    with pytest.raises(KeyboardInterrupt):
        train(**task, total_timesteps=6144, run_dir="a")
    assert checkpoint("a")["attributes"]["timesteps"] == 1600
    agent = train(resume="a", env_kwargs={"stop_at": None}).agent
    assert agent.actor[-1].out_features == 261
    assert script.evaluate(script.Args(evaluate="a"))["deterministic"] == [2] * 10


def test_masked_choice_has_no_probability_entropy_or_gradient():
    logits = torch.zeros(1, 3, requires_grad=True)
    parts = agent_for([3], action_masks=True).policy(logits, torch.tensor([[True, False, True]]))
    entropy = ppo_discrete.categorical_entropy(parts)
    assert parts[0].exp().tolist() == [[0.5, 0, 0.5]]
    assert entropy.item() == pytest.approx(math.log(2))
    (entropy + ppo_discrete.categorical_log_prob(torch.tensor([[0]]), parts)).backward()
    assert logits.grad[0].tolist() == pytest.approx([0.5, 0, -0.5], abs=1e-6)


@masking_scripts
def test_no_masked_action_reaches_the_environment(script, train):
    exploring = dict(start_e=0.5, end_e=0.5) if script in (dqn, rainbow) else {}
    run = train(**masked(), **exploring, eval_episodes=2)
    assert set(probes.opened[0].seen) == {-1, 0, 1, 2, 3} and run.results["updates"] > 0
    assert run.results["eval"] == {"deterministic": [7, 7], "stochastic": [7, 7]}


@masking_scripts
@pytest.mark.parametrize("stops", [False, True])
def test_reused_mask_is_kept_for_each_environment_and_across_a_resume(script, train, spy, stops):
    batches = spy(script.Rollout, "take", lambda _, batch: batch) if script in PPOS else None
    stop = {"fault": "stop at reset", "fault_at": 12} if stops else {}
    task = masked(form="reused", lengths=[3, 7], **stop) | one_step(script, 48) | dict(num_envs=2)
    if stops:
        with pytest.raises(KeyboardInterrupt):
            train(**task, run_dir="a")
        assert 0 < checkpoint("a")["attributes"]["timesteps"] < 48
    kept = train(**dict(resume="a", env_kwargs={"fault": None}) if stops else task).experience
    if batches:
        counts, masks = (x[batches[0].valid] for x in (batches[0].observations, batches[0].masks))
    else:  # a terminal state's mask is never used
        *_, discounts, counts, masks = kept.transitions(ready_slots(kept)).values()
        counts, masks = counts[discounts > 0], masks[discounts > 0]
    assert len(masks) > 30
    np.testing.assert_equal(masks, [allowed(count, [5])[0] for count in counts[:, 0]])


@only(ppo_discrete)
@pytest.mark.parametrize("space", ["dials", "table"])
def test_masks_for_each_part_equal_their_concatenation(train, space):
    joined, *others = (
        train(**masked(space=space, form=form, pays_for_action=True), eval_episodes=1)
        for form in ("joined", "parts", "lists")
    )
    for run in others:
        assert torch.equal(weights(run.folder), weights(joined.folder))


@pytest.mark.parametrize("time_limit", [False, True])
@pytest.mark.parametrize(
    "script, n", [(dqn, 1), (rainbow, 1), (rainbow, 3)], ids=["dqn", "rainbow", "rainbow, 3 steps"]
)
def test_target_takes_the_best_allowed_action(script, train, spy, n, time_limit):
    scalar = dict(n_step=n, distributional=False) if script is rainbow else {}
    task = dict(
        env_id="masked:Gate-v0", env_kwargs=dict(at=n, max_episode_steps=n if time_limit else 4)
    )
    plain = dict(gamma=0.5 ** (1 / n), norm_reward=False, total_timesteps=12, batch_size=32)
    run = train(**task, **plain, **scalar, action_masks=True)
    qs = torch.tensor([9.0, 2, 4])
    for network in (run.agent.online, run.agent.target):
        network.register_forward_hook(lambda _, __, output: 0 * output + qs.view(output.shape[1:]))
    at_start = spy(run.experience, "transitions", lambda _, x: x["observations"][:, 0] == 0)
    targets = spy(script, "huber_loss", lambda arguments, _: arguments[1])
    run.agent.update(run.experience, 0)
    assert targets[0][at_start[0]].unique().tolist() == pytest.approx([3])


@masking_scripts
def test_empty_mask_is_harmless_at_a_terminal_state(train):
    runs = [train(**masked(**empty), eval_episodes=1) for empty in ({}, {"empty_at": 7})]
    assert torch.equal(*(weights(run.folder) for run in runs))


@masking_scripts
@pytest.mark.parametrize(
    "task, cause",
    [
        (masked(empty_at=0), "allows nothing"),
        (masked(empty_at=3), "allows nothing"),
        (masked(form="short"), r"for \[5\] choices"),
        ({"action_masks": True}, 'needs an "action_mask"'),
    ],
    ids=["empty at reset", "empty later", "short", "missing"],
)
def test_unusable_mask_is_refused(script, train, task, cause):
    with pytest.raises(script.RunError, match=cause):
        train(**task)


@only(ppo_discrete)
def test_one_part_with_nothing_allowed_is_refused(script, train):
    with pytest.raises(script.RunError, match="allows nothing"):
        train(**masked(space="dials", empty_at=3))


@masking_scripts
def test_loaded_policy_and_its_module_obey_a_mask(script, train):
    policy = script.load_policy(train(**masked()).folder)
    masks, actions = np.eye(5, dtype=np.int8), [-1, 0, 1, 2, 3]
    for deterministic in (True, False):
        assert [policy([0], deterministic, action_mask=mask) for mask in masks] == actions
    module = Deployed(script, policy)
    state = torch.zeros(5, module.state_size)
    assert module(torch.zeros(5, 1), torch.from_numpy(masks), state)[0].tolist() == actions
    for act in (policy, module):
        with pytest.raises((script.RunError, ToolError), match="needs an .?action_mask"):
            act(torch.zeros(1))


@only(ppo_discrete)
def test_atari_preset_is_the_papers_and_its_clip_falls(script, train, spy):
    table_5 = dict(num_envs=8, num_steps=128 * 8, update_epochs=3, num_minibatches=128 // 32)
    table_5 |= dict(learning_rate=2.5e-4, anneal_lr=True, gamma=0.99, gae_lambda=0.95)
    table_5 |= dict(clip_coef=0.1, vf_coef=1, ent_coef=0.01, norm_obs=False, norm_reward=False)
    table_5 |= dict(recompute_advantages=False, total_timesteps=40_000_000 // 4)
    args = script.Args(env_id="ALE/Pong-v5")
    assert {name: getattr(args, name) for name in table_5} == table_5
    clips = spy(script, "clipped_policy_loss", lambda inputs, _: float(inputs[2]))
    train(preset="atari", total_timesteps=96)
    assert clips[::4] == pytest.approx([0.1, 0.075, 0.05, 0.025])


@pytest.mark.parametrize(
    "space",
    [spaces.Box(-1, 1, (2,)), *(SPACES[name] for name in ("five", "wide", "panel", "pair"))],
    ids=str,
)
def test_refusal_names_scripts_that_take_the_space(space):
    takers, advice = set(), []
    for script in SCRIPTS:
        try:
            agent_of(script, script.Args(hidden_sizes=(2,), device="cpu"), space)
            takers.add(script.ALGORITHM)
        except script.RunError as error:
            advice.append(set(re.findall(r"(\w+)\.py", str(error))))
    assert advice and all(named & takers for named in advice)
