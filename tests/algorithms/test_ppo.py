import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import tensor

import ppo_continuous
import ppo_discrete
import ppo_recurrent
import probes
from bare_agents import agent_of, rollout_of, transition
from harness import PPOS, ROOT, actions_for, finish, is_discrete, only, start, weights


@pytest.fixture(params=PPOS, ids=lambda script: script.ALGORITHM, scope="module")
def script(request):
    return request.param


@pytest.fixture
def batches(script, spy):
    """Each rollout, as it was handed to the update."""
    return spy(script.Rollout, "take", lambda _, batch: batch)


@pytest.mark.parametrize(("terminal", "expected"), [(1, [0.75, -1, -1]), (0, [1.25, 1, -1])])
def test_gae_worked_values(script, terminal, expected):
    # The third row is the reset, and its observation is the ended episode's last.
    rewards, valid, values = [1.0, 1, 0, 1], [True, True, False, True], [1.0, 2, 4, 3, 2]
    dones = np.arange(5) == 2
    columns = [
        np.array(x)[:, None] for x in (rewards, valid, values, dones & bool(terminal), dones)
    ]
    assert script.generalized_advantages(*columns, 0.5, 0.5)[valid, 0].tolist() == expected


@pytest.mark.parametrize(
    "probe, initial_horizon, shares",
    [
        ({"lengths": [8]}, 0.25, [0.256, 0.625] + [1] * 8),  # a lifetime of 8 gives the 0.006
        ({"lengths": [8]}, 1, [1] * 10),
        ({"max_episode_steps": 8}, 0.25, [1] * 10),
    ],
    ids=["terminating", "held fixed", "time limit only"],
)
@only(ppo_continuous)
def test_horizon_grows_only_where_episodes_terminate(train, spy, probe, initial_horizon, shares):
    gammas = spy(ppo_continuous, "generalized_advantages", lambda inputs, _: inputs[5])
    charted = spy(ppo_continuous.Agent, "update", lambda x, _: x[0].charts["charts/gamma"])
    train(probe, update_epochs=1, total_timesteps=240, gamma=0.9, initial_horizon=initial_horizon)
    assert gammas == pytest.approx([0.9 ** (1 / share) for share in shares])
    assert charted == pytest.approx(gammas)


def test_resuming_mid_episode_ends_the_trace(train, batches):
    with pytest.raises(ZeroDivisionError):
        train({"fault": "raise", "fault_at": 11}, total_timesteps=24, run_dir="a")
    train(resume="a", env_kwargs={"fault": None})
    (batch,) = batches
    assert batch.observations[batch.valid].flatten().tolist() == [*range(10), *range(14)]
    # The row that closed the first stretch holds its last observation, to bootstrap from.
    assert np.flatnonzero(batch.dones).tolist() == [10, 25]
    assert batch.observations[[10, 25]].flatten().tolist() == [10, 14]


def observation_normalizer(script, agent):
    return next(x for x in agent.modules() if isinstance(x, script.Normalizer))


def lossy(script, junk, terminates=False):
    kwargs = dict(actions=actions_for(script), junk=junk, terminates=terminates)
    return dict(env_id="eventful:Lossy-v0", env_kwargs=kwargs, num_envs=2)


@pytest.mark.parametrize("junk, terminates", [(1e6, False), (-7.0, True), (math.nan, False)])
def test_discarded_step_adds_nothing_to_any_loss_or_statistic(script, train, junk, terminates):
    plain, other = train(**lossy(script, 0.0)), train(**lossy(script, junk, terminates))
    assert plain.results["updates"] == 8 and torch.equal(
        weights(plain.folder), weights(other.folder)
    )
    assert plain.agent.charts == other.agent.charts
    assert observation_normalizer(script, other.agent).mean == 1
    assert other.agent.recent.tolist() == [[1, 0]] * 48


def test_clipped_policy_loss(script):
    ratios = tensor([1.5, 0.5, 1.5, 0.5], requires_grad=True)
    loss = script.clipped_policy_loss(ratios, tensor([1.0, 1, -1, -1]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(0.15)
    assert ratios.grad.tolist() == [0, -0.25, 0.25, 0]


def test_gaussian_matches_torch():
    actions, mean, log_std = tensor([[1.0, -3]]), tensor([[0.5, 2]]), tensor([-1, 0.3])
    normal = torch.distributions.Normal(mean, log_std.exp())
    log_prob = ppo_continuous.gaussian_log_prob(actions, mean, log_std)
    torch.testing.assert_close(log_prob, normal.log_prob(actions).sum(-1))
    torch.testing.assert_close(ppo_continuous.gaussian_entropy(log_std), normal.entropy().sum())


def test_explained_variance(script, train, spy):
    batches = spy(script.Agent, "learn")
    once = dict(total_timesteps=24, update_epochs=1, num_minibatches=1, norm_adv=False)
    agent = train(probes.RANDOM, **once).agent
    ((*_, errors, returns),) = batches
    expected = 1 - errors.var() / returns.var()
    assert agent.charts["losses/explained_variance"] == pytest.approx(expected.item(), abs=1e-4)


@only(ppo_continuous, ppo_discrete)
def test_first_ratios_are_one_against_the_policy_that_acted(script, train, spy):
    @torch.inference_mode()
    def log_prob(arguments, actions):
        agent, observations, *masks = arguments
        outputs = agent(tensor(observations))
        if is_discrete(script):
            return script.categorical_log_prob(actions, agent.policy(outputs, *masks)).item()
        return script.gaussian_log_prob(actions, outputs, agent.log_std).item()

    acted = spy(script.Agent, "act", log_prob)
    old_log_probs = spy(script.Agent, "learn", lambda inputs, _: inputs[-3].tolist())
    ratios = spy(script, "clipped_policy_loss", lambda inputs, _: inputs[0].tolist())
    train({"observations": "near 1000"}, num_minibatches=1, update_epochs=1, learning_rate=0.05)
    assert ratios == [pytest.approx([1] * 24, abs=1e-5)] * 2
    for found, expected in zip(old_log_probs, (acted[:24], acted[24:]), strict=True):
        assert sorted(found) == pytest.approx(sorted(expected), abs=1e-4)


@only(ppo_continuous, ppo_discrete)
def test_advantages_are_standardised_over_the_rollout(script, train, spy):
    advantages = spy(script.Agent, "learn", lambda inputs, _: inputs[-2])
    train({"observations": "random", "pays_for_action": True})
    epochs = torch.cat(advantages).view(4, 24)
    assert epochs.mean(1).tolist() == pytest.approx([0] * 4, abs=1e-5)
    assert epochs.std(1).tolist() == pytest.approx([1] * 4, abs=1e-4)
    assert abs(advantages[0].std() - 1) > 1e-3


@pytest.mark.parametrize(("norm_reward", "expected"), [(True, 2), (False, 0)])
def test_scaled_values_start_two_spreads_above_the_mean(script, norm_reward, expected):
    args = script.Args(norm_reward=norm_reward, device="cpu")
    actions = gym.spaces.Discrete(2) if is_discrete(script) else gym.spaces.Box(-1, 1, (1,))
    critic = agent_of(script, args, actions).critic
    assert critic(torch.zeros(critic[0].in_features)).item() == expected


def test_values_start_at_the_mean_where_the_actor_shares_an_image_network(script):
    args = script.Args(device="cpu")
    actions = gym.spaces.Discrete(2) if is_discrete(script) else gym.spaces.Box(-1, 1, (1,))
    task = script.Task(args, gym.spaces.Box(0, 255, (10, 10, 3), np.uint8), actions)
    assert script.Agent(args, task).critic[-1].bias.item() == 0


def test_goal_is_found_under_a_constant_cost(tmp_path):
    task = dict(env_id="Acrobot-v1", total_timesteps=10_000, anneal_lr=False, eval_episodes=1)
    results = ppo_discrete.train(ppo_discrete.Args(run_dir=str(tmp_path / "run"), **task))
    assert results["eval"]["deterministic"][0] > -200  # -500 if it never swings up


@only(ppo_discrete, ppo_recurrent)
def test_policy_keeps_exploring_while_every_reward_is_the_same(script, train):
    search = dict(num_steps=128, update_epochs=8, learning_rate=3e-3, anneal_lr=False)
    run = train({"observations": "random", "rewards": [-1]}, total_timesteps=6400, **search)
    assert run.agent.charts["losses/entropy"] > 0.95 * math.log(2)


@only(ppo_discrete, ppo_recurrent)
@pytest.mark.parametrize(("norm_reward", "expected"), [(True, 0.01), (False, 1)])
def test_small_advantages_are_magnified_tenfold_at_most(script, norm_reward, expected):
    args = script.Args(norm_reward=norm_reward, num_envs=1, device="cpu")
    agent, rollout = agent_of(script, args, gym.spaces.Discrete(2)), rollout_of(script, args)
    for reward in (0.001, 0.002, 0.003):  # all from one observation, and so one value
        rollout.add(transition(script, reward=reward, terminated=True, done=True))
    values = [torch.zeros(4)] if script is ppo_recurrent else []
    advantages, _ = agent.estimate_advantages(rollout.take(), *values)
    assert advantages.tolist() == pytest.approx([-expected, 0, expected], abs=1e-5)


def test_no_minibatch_of_one(train, refusal):
    assert weights(train(num_steps=9, num_minibatches=4).folder).isfinite().all()
    assert "minibatch" in refusal(num_steps=7, num_minibatches=4, num_envs=1)


def test_budget_is_rounded_up_to_whole_rollouts(train):
    assert train(total_timesteps=25).results["global_step"] == 48


def test_loaded_policy_keeps_observation_statistics(script, train):
    run = train({"observations": "near 1000"}, total_timesteps=96, learning_rate=0.01)
    agents = run.agent, script.load_policy(run.folder).agent
    trained, loaded = (observation_normalizer(script, agent) for agent in agents)
    assert [trained.mean.item(), trained.std.item()] == pytest.approx([1000, 100], abs=40)
    assert (loaded.mean, loaded.std) == (trained.mean, trained.std)
    if script is ppo_continuous:  # a new process is slow, and all the scripts load alike
        code = (
            f"import ppo_continuous as p; print(p.load_policy({str(run.folder)!r})([1050]).item())"
        )
        before = run.agent.act(tensor([[1050.0]]), deterministic=True).item()
        assert float(finish(start("-c", code, cwd=ROOT))) == before


@only(ppo_continuous)
def test_offset_bounds_are_explored_whole(train):
    train({"actions": "offset"}, total_timesteps=480)
    seen = np.array(probes.opened[0].seen)
    assert seen.min(0).tolist() == [0, 10] and seen.max(0).tolist() == [1, 20]
    assert seen.mean(0) == pytest.approx([0.5, 15], rel=0.1)


@pytest.mark.parametrize(("kind", "floor"), [("unbounded", -math.inf), ("half-bounded", 0)])
@only(ppo_continuous)
def test_unbounded_actions_are_unscaled(train, batches, kind, floor):
    train({"actions": kind}, total_timesteps=24, initial_std=3)
    sampled = batches[0].actions[batches[0].valid]
    np.testing.assert_equal(np.array(probes.opened[0].seen), sampled.clip(floor, None))
    assert sampled.max() > 1


@only(ppo_continuous, ppo_recurrent)
def test_half_open_actions_far_from_zero_are_explored(train):
    """From a mean of 0, every action would be clipped to the one bound, and nothing learned."""
    seen = []

    def make_env():
        space = gym.spaces.Box(np.float32([50, -np.inf]), np.float32([np.inf, -50]))
        return gym.wrappers.TransformAction(
            gym.make("Pendulum-v1"), lambda action: seen.append(action) or [0.0], space
        )

    train(make_env=make_env, total_timesteps=48)
    assert (np.abs(seen) > 50).mean(0) == pytest.approx([0.5, 0.5], abs=0.3)


def test_target_kl_skips_epochs(train):
    run = train(update_epochs=10, learning_rate=0.05, target_kl=1e-6)
    assert run.results["updates"] == 2 * 2


@only(ppo_continuous)
def test_epochs_end_by_default_once_the_policy_has_moved_far(train):
    def updates(**changes):
        return train(update_epochs=10, learning_rate=0.05, **changes).results["updates"]

    assert updates() < updates(target_kl=None) == updates(preset="paper") == 2 * 10 * 2


def test_learning_rate_falls_linearly(script, train, spy):
    rates = spy(script.Agent, "update", lambda call, _: call[0].optimizer.param_groups[0]["lr"])
    train(total_timesteps=96, learning_rate=0.004)
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.001])


def test_entropy_bonus_widens_the_policy(train):
    runs = [train({"pays_for_action": True}, learning_rate=0.02, ent_coef=x) for x in (0, 10)]
    without, with_bonus = (run.agent.charts["losses/entropy"] for run in runs)
    assert with_bonus > without + 0.01


@only(ppo_continuous)
def test_initial_std_is_the_policys_spread(train, batches):
    train(initial_std=0.1, num_steps=400, total_timesteps=400)
    assert batches[0].actions.std() == pytest.approx(0.1, rel=0.1)


@only(ppo_continuous)
def test_paper_preset_has_the_papers_values(train, spy):
    """Table 3 and section 6.1 of Schulman et al."""
    args = ppo_continuous.Args(preset="paper")
    table = dict(num_steps=2048, learning_rate=3e-4, update_epochs=10, gamma=0.99, gae_lambda=0.95)
    table |= dict(num_minibatches=2048 // 64, total_timesteps=1_000_000, num_envs=1)
    table |= dict(clip_coef=0.2, hidden_sizes=(64, 64), ent_coef=0, initial_std=1)
    assert {name: getattr(args, name) for name in table} == table
    gammas = spy(ppo_continuous, "generalized_advantages", lambda inputs, _: inputs[5])
    train({"lengths": [3]}, preset="paper")
    assert gammas == [0.99, 0.99]  # once for each rollout, and whole from the start
