import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import ppo_continuous
import ppo_discrete
import ppo_recurrent
import probes
from bare_agents import transition
from harness import PPOS, ROOT, finish, is_discrete, only, start, transitions_in, weights


@pytest.fixture(params=PPOS, ids=lambda script: script.ALGORITHM, scope="module")
def script(request):
    return request.param


@pytest.fixture
def batches(script, spy):
    """Each rollout, as it was handed to the update."""
    return spy(script.Rollout, "take", lambda _, batch: copy.deepcopy(batch))


@pytest.mark.parametrize(("terminal", "expected"), [(1, [0.75, -1, -1]), (0, [1.25, 1, -1])])
def test_gae_worked_values(script, terminal, expected):
    numbers = tensor([[1.0, 1, 1], [1, 2, 3], [2, 4, 2]])  # rewards, values and next values
    flags = tensor([0, terminal, 0]), tensor([1, 0, 1, 0]), torch.ones(3)
    columns = [*numbers[:, :, None], *(flag.bool()[:, None] for flag in flags)]
    assert script.generalized_advantages(*columns, 0.5, 0.5)[:, 0].tolist() == expected


def naive_advantages(rewards, values, next_values, terminated, ended, gamma, decay):
    advantages = []
    for first in range(len(rewards)):
        total = 0
        for t in range(first, len(rewards)):
            delta = rewards[t] + (0 if terminated[t] else gamma * next_values[t]) - values[t]
            total += (gamma * decay) ** (t - first) * delta
            if ended[t]:
                break
        advantages.append(total)
    return advantages


def naive_episode(steps):
    """The advantages, where an observation is its own value."""
    rows = [(x.reward, x.observation[0], x.next_observation[0], x.terminated, False) for x in steps]
    return naive_advantages(*zip(*rows, strict=True), 0.9, 0.8)


NUMBER = st.integers(-5, 5)
ENDINGS = st.sampled_from(["on"] * 4 + ["terminated", "truncated", "life lost", "discarded"])
STEPS = st.lists(st.tuples(st.integers(0, 2), NUMBER, NUMBER, NUMBER, ENDINGS), min_size=1)


@given(st.lists(STEPS, min_size=1, max_size=3))
def test_rollout_equals_a_naive_sum_over_each_episode(script, rollouts):
    """Three environments, which step in any order, and whose episodes may span rollouts."""
    rollout, going = script.Rollout(script.Args(gamma=0.9), 3), [False] * 3
    lanes = [[[]] for _ in range(3)]  # each environment's episodes, or lives
    for number, steps in enumerate(rollouts):
        for env, value, reward, next_value, ending in steps:
            first, going[env] = not going[env], ending in ("on", "life lost")
            terminated = ending in ("terminated", "life lost")
            if ending != "discarded":
                outcome = dict(reward=float(reward), terminated=terminated, ended=not going[env])
                whose = dict(env=env, envs=3, first=first, info={"rollout": number})
                step = transition(script, [value], [next_value], **outcome, **whose)
                rollout.add(step, *([np.zeros((3, 2))] if script is ppo_recurrent else []))
                lanes[env][-1] += transitions_in(step)
            if ending != "on":
                lanes[env].append([])
        advantages = []
        for episode in (x for lane in lanes for x in lane):
            if new := sum(step.info["rollout"] == number for step in episode):
                advantages += naive_episode(episode)[-new:]
        assert rollout.transitions == len(advantages)
        if advantages:
            batch = rollout.take()
            values = batch["observations"][..., 0], batch["next_observations"][..., 0]
            flags = batch["terminated"], batch["dones"], batch["valid"]
            found = script.generalized_advantages(batch["rewards"], *values, *flags, 0.9, 0.8)
            assert found.T[batch["valid"].T].tolist() == pytest.approx(advantages, abs=1e-4)


@pytest.mark.parametrize("length, envs", [(1, 1), (5, 1), (24, 1), (25, 1), (5, 3), (9, 3)])
@pytest.mark.parametrize("terminal", [False, True])
def test_gae_is_fed_the_right_flags(script, train, spy, length, envs, terminal):
    """With rollouts of 24, these episodes end on a stretch's first step, its last, and between."""
    calls = spy(script, "generalized_advantages", lambda inputs, result: (inputs, result))
    probe = {"lengths": [length]} if terminal else {"max_episode_steps": length}
    train(probe, update_epochs=1, gamma=0.9, gae_lambda=0.8, num_envs=envs)
    stretch = 24 // envs
    for rollout, (inputs, result) in enumerate(calls):
        ended = [(stretch * rollout + t + 1) % length == 0 for t in range(stretch)]
        terminated = [terminal and end for end in ended]
        for *numbers, found in zip(*(x.T for x in (*inputs[:3], result)), strict=True):
            numbers = [column.tolist() for column in numbers]
            expected = naive_advantages(*numbers, terminated, ended, inputs[6], 0.8)
            assert found.tolist() == pytest.approx(expected, abs=1e-4)
    assert len(calls) == 2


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
    gammas = spy(ppo_continuous, "generalized_advantages", lambda inputs, _: inputs[6])
    charted = spy(ppo_continuous.Agent, "update", lambda x, _: x[0].charts["charts/gamma"].item())
    train(probe, update_epochs=1, total_timesteps=240, gamma=0.9, initial_horizon=initial_horizon)
    assert gammas == pytest.approx([0.9 ** (1 / share) for share in shares])
    assert charted == pytest.approx(gammas)


def test_resuming_mid_episode_ends_the_trace(train, batches):
    with pytest.raises(ZeroDivisionError):
        train({"fault": "raise", "fault_at": 11}, total_timesteps=24, run_dir="a")
    train(resume="a", env_kwargs={"fault": None})
    (batch,) = batches
    assert batch["observations"].flatten().tolist() == [*range(10), *range(14)]
    assert np.flatnonzero(batch["dones"]).tolist() == [0, 10, 24]


def observation_normalizer(script, agent):
    return next(x for x in agent.networks.modules() if isinstance(x, script.Normalizer))


class Lossy(probes.Probe):
    """Loses the outcome of each episode's fourth step, and gives `junk` in its place."""

    def __init__(self, actions, junk, terminates):
        super().__init__(actions)
        self.junk, self.terminates = junk, terminates

    def step(self, action):
        outcome = super().step(action)
        lost = np.float32([self.junk]), self.junk, self.terminates, True, {"discard_step": True}
        return lost if self.count == 4 else outcome


gym.register("Lossy-v0", Lossy)


def lossy(script, junk, terminates=False):
    actions = "discrete" if is_discrete(script) else "box"
    kwargs = dict(actions=actions, junk=junk, terminates=terminates)
    return dict(env_id="Lossy-v0", env_kwargs=kwargs, num_envs=2)


def test_discarded_step_is_not_stored_and_the_step_before_bootstraps(script, train, batches, spy):
    calls = spy(script, "generalized_advantages", lambda inputs, result: (inputs, result))
    train(**lossy(script, 1e6, terminates=True), total_timesteps=24)
    (batch,), ((rewards, values, next_values, *_, gamma, _), advantages) = batches, calls[0]
    valid = batch["valid"]
    assert batch["observations"][valid].flatten().tolist() == [0, 0, 1, 1, 2, 2] * 4
    assert batch["next_observations"][valid].flatten().tolist() == [1, 1, 2, 2, 3, 3] * 4
    assert batch["rewards"][valid].tolist() == [1] * 24 and next_values[2::4].all()
    torch.testing.assert_close(advantages[2::4], (rewards + gamma * next_values - values)[2::4])


@pytest.mark.parametrize("junk, terminates", [(1e6, False), (-7.0, True), (math.nan, False)])
def test_discarded_step_adds_nothing_to_any_loss_or_statistic(script, train, junk, terminates):
    plain, other = train(**lossy(script, 0.0)), train(**lossy(script, junk, terminates))
    assert plain.results["updates"] == 8 and torch.equal(weights(plain.dir), weights(other.dir))
    assert plain.agent.charts == other.agent.charts
    assert observation_normalizer(script, other.agent).mean == 1
    assert other.experience.recent.tolist() == [[1, 0]] * 48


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


def test_explained_variance(script):
    returns = tensor([0.0, 2, 4])
    assert script.explained_variance(returns / 2, returns).item() == pytest.approx(0.75)


@only(ppo_continuous, ppo_discrete)
def test_first_ratios_are_one_against_the_policy_that_acted(script, train, spy):
    @torch.inference_mode()
    def log_prob(arguments, actions):
        agent, observations = arguments
        policy = agent.actor(agent.encoder(observations))
        if is_discrete(script):
            return script.categorical_log_prob(actions, policy).item()
        return script.gaussian_log_prob(actions, *policy).item()

    acted = spy(script.Agent, "act", log_prob)
    learned = spy(script.Agent, "learn", lambda inputs, outputs: (inputs[4], outputs[-1]))
    train({"observations": "near 1000"}, num_minibatches=1, update_epochs=1, learning_rate=0.05)
    assert len(learned) == 2
    for rollout, (old_log_probs, ratios) in enumerate(learned):
        assert ratios.tolist() == pytest.approx([1] * 24, abs=1e-5)
        expected = sorted(acted[24 * rollout : 24 * rollout + 24])
        assert sorted(old_log_probs.tolist()) == pytest.approx(expected, abs=1e-4)


@only(ppo_continuous, ppo_discrete)
def test_advantages_are_standardised_over_the_rollout(script, train, spy):
    advantages = spy(script.Agent, "learn", lambda inputs, _: inputs[1])
    train({"observations": "random", "pays_for_action": True})
    epochs = torch.cat(advantages).view(4, 24)
    assert epochs.mean(1).tolist() == pytest.approx([0] * 4, abs=1e-5)
    assert epochs.std(1).tolist() == pytest.approx([1] * 4, abs=1e-4)
    assert abs(advantages[0].std() - 1) > 1e-3


@only(ppo_discrete, ppo_recurrent)
def test_policy_keeps_exploring_while_every_reward_is_the_same(script, train):
    search = dict(num_steps=128, update_epochs=8, learning_rate=3e-3, anneal_lr=False)
    run = train({"observations": "random", "rewards": [-1]}, total_timesteps=6400, **search)
    assert run.agent.charts["losses/entropy"] > 0.95 * math.log(2)


@only(ppo_discrete, ppo_recurrent)
@pytest.mark.parametrize(("norm_reward", "expected"), [(True, 0.01), (False, 1)])
def test_small_advantages_are_magnified_tenfold_at_most(script, train, spy, norm_reward, expected):
    least_stds = spy(script, "standardized", lambda inputs, _: inputs[2])
    train(norm_reward=norm_reward)
    advantages, valid = tensor([0.001, 0.002, 0.003, 5]), tensor([0, 1, 2])
    scaled = script.standardized(advantages, valid, least_stds[0])
    assert scaled[valid].tolist() == pytest.approx([-expected, 0, expected], abs=1e-5)


def test_no_minibatch_of_one(train, refusal):
    assert weights(train(num_steps=9, num_minibatches=4).dir).isfinite().all()
    assert "--num-steps" in refusal(num_steps=7, num_minibatches=4, num_envs=1)


def test_budget_is_rounded_up_and_says_so(train, capsys):
    assert train(total_timesteps=25).results["global_step"] == 48
    assert "Rounding the budget up to 48" in capsys.readouterr().out


def test_loaded_policy_keeps_observation_statistics(script, train):
    run = train({"observations": "near 1000"}, total_timesteps=96, learning_rate=0.01)
    agents = run.agent, script.load_policy(run.dir).agent
    trained, loaded = (observation_normalizer(script, agent) for agent in agents)
    assert [trained.mean.item(), trained.std.item()] == pytest.approx([1000, 100], abs=40)
    assert (loaded.mean, loaded.std) == (trained.mean, trained.std)
    if script is ppo_continuous:  # a new process is slow, and all the scripts load alike
        code = f"import ppo_continuous as p; print(p.load_policy({str(run.dir)!r})([1050]).item())"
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
    sampled = batches[0]["actions"][:, 0].numpy()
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
    entropies = [train(ent_coef=bonus).agent.charts["losses/entropy"] for bonus in (0, 10)]
    assert entropies[1] > entropies[0]


@only(ppo_continuous)
def test_initial_std_is_the_policys_spread(train, batches):
    train(initial_std=0.1, num_steps=400, total_timesteps=400)
    assert batches[0]["actions"].std().item() == pytest.approx(0.1, rel=0.1)


@only(ppo_recurrent)  # the others have naive twins
def test_each_flag_changes_the_weights(train):
    changes = [{name: 0.001} for name in "gae_lambda clip_coef vf_coef max_grad_norm".split()]
    changes += [{name: False} for name in "anneal_lr norm_adv norm_obs norm_reward".split()]
    usual = weights(train(learning_rate=0.01).dir)
    for change in [*changes, {"ent_coef": 1.0}]:
        changed = weights(train(learning_rate=0.01, **change).dir)
        assert not torch.equal(changed[:30], usual[:30]), change  # the actor's come first


@only(ppo_continuous)
def test_pink_noise_finds_the_goal_that_independent_noise_misses(train):
    def goals(**changes):
        task = dict(env_id="MountainCarContinuous-v0", env_kwargs={}, num_envs=8)
        run = train(**task, num_steps=8_000, total_timesteps=8_000, **changes)
        return sum(step.terminated for step in run.added)

    assert goals(pink_noise=True) > goals() == 0


@only(ppo_continuous)
def test_paper_preset_has_the_papers_values(train, spy):
    """Table 3 and section 6.1 of Schulman et al."""
    args = ppo_continuous.Args(preset="paper")
    table = dict(num_steps=2048, learning_rate=3e-4, update_epochs=10, gamma=0.99, gae_lambda=0.95)
    table |= dict(num_minibatches=2048 // 64, total_timesteps=1_000_000, num_envs=1)
    table |= dict(clip_coef=0.2, hidden_sizes=(64, 64), ent_coef=0, initial_std=1, pink_noise=False)
    assert {name: getattr(args, name) for name in table} == table
    gammas = spy(ppo_continuous, "generalized_advantages", lambda inputs, _: inputs[6])
    train({"lengths": [3]}, preset="paper")
    assert gammas == [0.99, 0.99]  # once for each rollout, and whole from the start
