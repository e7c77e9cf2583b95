import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import probes
import sac
from bare_agents import replay_of, transition
from harness import checkpoint, settings, stored, weights


@pytest.fixture
def script():
    return sac


def test_soft_target():
    target = sac.soft_target(tensor([1.0]), tensor([0.5]), tensor([[2.0, 3]]), tensor([-1.0]), 0.2)
    assert target.tolist() == pytest.approx([2.1])


def test_losses():
    qs = tensor([[2.0, 3], [5, 1]])
    assert sac.critic_loss(qs, tensor([1.0, 1])).item() == 5.25
    assert sac.policy_loss(qs, tensor([-1.0, 3]), 0.5).item() == -1
    assert sac.temperature_loss(tensor(2.0).log(), tensor(0.5), -1).item() == pytest.approx(3)


@pytest.mark.parametrize(("sample", "expected"), [(0, -0.9189), (10, -32.3052), (-10, -32.3052)])
def test_log_probability_is_stable(monkeypatch, sample, expected):
    monkeypatch.setattr(torch, "randn_like", lambda mean: torch.full_like(mean, sample))
    outputs = torch.zeros(1, 2, requires_grad=True)
    _, log_prob = sac.squashed_sample(outputs)
    assert log_prob.item() == pytest.approx(expected, abs=1e-4)
    assert torch.autograd.grad(log_prob, outputs)[0].isfinite().all()


def test_log_probability_matches_torch():
    torch.manual_seed(0)
    mean, log_std = tensor([[0.3, -1]]), tensor([[-1, 0.2]])
    actions, log_prob = sac.squashed_sample(torch.cat([mean, log_std], 1))
    normal = torch.distributions.Normal(mean, log_std.exp())
    squashed = torch.distributions.TransformedDistribution(
        normal, torch.distributions.TanhTransform()
    )
    torch.testing.assert_close(log_prob, squashed.log_prob(actions).sum(-1))


def test_warm_up_and_policy_actions_are_stored_in_the_same_units(train):
    run = train({"actions": "uneven"}, learning_starts=24, pink_noise=False)
    actions = stored(run)[1]
    np.testing.assert_allclose(probes.opened[0].seen, actions * [2.5, 0.1] + [2.5, 0], atol=1e-6)
    assert -1 <= actions[:24].min() < -0.7 and 0.7 < actions[:24].max() <= 1
    assert run.envs.actions.to_env(np.zeros((1, 2))).tolist() == [[2.5, 0]]


@pytest.mark.parametrize("pink", [False, True])
def test_warm_up_actions_are_uniform_and_share_a_slow_part_for_32_steps_of_an_episode(train, pink):
    probe, steps = {"actions": "uneven", "lengths": [40]}, 12_000
    sizes = dict(learning_starts=steps, total_timesteps=steps, buffer_size=steps)
    actions = stored(train(probe, pink_noise=pink, **sizes))[1]
    assert np.quantile(actions, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx(np.r_[-1:1:5j], abs=0.1)
    episodes = actions.reshape(-1, 40, 2)
    within = episodes[:, :8], episodes[:, 24:32]
    across_holds = episodes[:, 24:32], episodes[:, 32:]
    across_episodes = episodes[:-1, 32:], episodes[1:, :8]
    pairs = [within, across_holds, across_episodes, actions.T]
    found = [np.corrcoef(x.ravel(), y.ravel())[0, 1] for x, y in pairs]
    # With two joints, a third of the variance is slow. With more, HalfCheetah runs on its back.
    assert found == pytest.approx([pink / 3, 0, 0, 0], abs=0.08)


def test_paper_preset_has_the_papers_values(train):
    """Table 1 of Haarnoja et al."""
    table = dict(policy_lr=3e-4, q_lr=3e-4, gamma=0.99, buffer_size=10**6, hidden_sizes=(256, 256))
    table |= dict(batch_size=256, entropy_per_dimension=-1, tau=0.005, updates_per_timestep=1)
    args = sac.Args(preset="paper")
    assert {name: getattr(args, name) for name in table} == table
    assert args.autotune and args.adam_beta1 == 0.9
    additions = args.norm_obs, args.norm_reward, args.pink_noise, args.crossq, args.anneal_lr
    assert not any(additions)


@pytest.mark.parametrize(
    "given, timesteps",
    [
        ({}, 2_000),
        ({"total_timesteps": 19_999}, 2_000),
        ({"total_timesteps": 20_000}, 10_000),
        ({"preset": "short-budget"}, 10_000),
        ({"preset": "short-budget", "total_timesteps": 5_000}, 2_000),
        ({"learning_starts": 10_000, "total_timesteps": 15_000}, 10_000),
    ],
)
def test_warm_up_is_long_where_the_budget_has_room(train, given, timesteps):
    """After only two random episodes, HalfCheetah's replay fills with running on its back."""
    whole = dict(learning_starts=None, total_timesteps=sac.Args(**given).total_timesteps) | given
    run = train(**whole, eval_frequency=1, eval_max_steps=1, on_evaluation=lambda *_: True)
    assert run.args.learning_starts == timesteps


def test_warm_up_finds_the_goal_that_independent_actions_miss(train):
    def goals(**changes):
        task = dict(env_id="MountainCarContinuous-v0", env_kwargs={}, buffer_size=steps)
        run = train(**task, learning_starts=steps, total_timesteps=steps, **changes)
        return sum(step.terminated for step in run.added)

    steps = 6_000  # in 2,000, pink noise too may miss it
    assert goals() > goals(pink_noise=False) == 0


def test_bounds_change_neither_entropy_target_nor_log_probabilities(train):
    wide, narrow = train({"actions": "box"}), train({"actions": "narrow"})
    assert torch.equal(weights(wide.folder), weights(narrow.folder))


@pytest.mark.parametrize("kind", ["unbounded", "half-bounded"])
def test_open_bounds_are_refused(refusal, kind):
    assert "ppo_continuous.py" in refusal(**settings(sac, {"actions": kind}))


def test_environment_gets_its_own_dtype_and_shape(train):
    train({"actions": "float64", "observations": "float64"})
    assert {(a.dtype.name, a.shape) for a in probes.opened[0].seen} == {("float64", (1, 2))}


@pytest.mark.parametrize(("ratio", "updates"), [(0.25, 8), (1, 32), (2.5, 80)])
@pytest.mark.parametrize("envs", [1, 3])
def test_updates_per_timestep(train, ratio, updates, envs):
    assert train(updates_per_timestep=ratio, num_envs=envs).results["updates"] == updates


def test_temperature_is_held_or_falls_while_the_entropy_is_high(train):
    assert train(autotune=False, alpha=0.5).agent.charts["losses/alpha"] == 0.5
    agent = train(alpha=0.5, total_timesteps=18).agent
    assert agent.charts["losses/entropy"] > -1
    assert agent.charts["losses/alpha"] < 0.5


def test_targets_move_by_tau(train):
    start = train(total_timesteps=16).agent
    after = train(total_timesteps=17, tau=0.25, q_lr=0.1).agent
    networks = (start.critics, after.critics, after.target_critics)
    for old, online, new in zip(*(x.parameters() for x in networks), strict=True):
        assert not torch.equal(old, online)
        torch.testing.assert_close(new, 0.75 * old + 0.25 * online)


def test_target_uses_the_target_critics_at_the_next_observation(train, spy):
    run = train(tau=1e-3, q_lr=0.1)
    calls = spy(sac.TwinCritics, "forward", lambda inputs, qs: (*inputs, qs))
    targets = spy(sac, "soft_target")
    run.agent.update(run.experience, 0)
    (online, now, _, _), (target, after, _, next_qs), _ = calls
    assert (target, online) == (run.agent.target_critics, run.agent.critics)
    assert torch.equal(after, now + 1) and torch.equal(targets[0][2], next_qs)


def test_checkpoint_holds_only_the_filled_part(train):
    folder = train(buffer_size=1_000_000).folder
    columns = filter(torch.is_tensor, checkpoint(folder)["experience"].values())
    assert {(len(column), column.dtype) for column in columns} == {(48, torch.float32)}
    assert (folder / "checkpoint.pt").stat().st_size < 100_000


@given(st.integers(1, 8), st.lists(st.booleans(), min_size=1))
def test_replay_equals_a_list(capacity, terminations):
    args, naive = sac.Args(buffer_size=capacity, gamma=0.5), []
    replay = replay_of(sac, args)
    for t, terminated in enumerate(terminations):
        step = dict(action=np.float32([-t]), reward=2 * t, terminated=terminated, done=True)
        replay.add(transition(sac, [t], [t + 0.5], **step))
        naive.append((t, -t, 2 * t, 0 if terminated else 0.5, t + 0.5))
    torch.manual_seed(0)
    drawn = np.column_stack(list(replay.sample(300).values()))
    assert set(map(tuple, drawn)) == set(naive[-capacity:])


@pytest.mark.parametrize("anneal, share", [(True, 1 / 48), (False, 1)])
def test_annealing_reaches_every_optimizer(train, anneal, share):
    agent = train(anneal_lr=anneal, policy_lr=0.002, q_lr=0.003).agent
    optimizers = (agent.actor_optimizer, agent.critic_optimizer, agent.temperature_optimizer)
    rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
    assert rates == pytest.approx([share * 0.002, share * 0.003, share * 0.003])


def test_short_budget_is_asked_for_yields_to_flags_and_survives_resuming(train):
    assert not (sac.Args().crossq or sac.Args().anneal_lr)
    run = train(resume=train(preset="short-budget", adam_beta1=0.7).folder, total_timesteps=72)
    assert (run.args.preset, run.args.crossq, run.args.adam_beta1) == ("short-budget", True, 0.7)
    assert run.agent.critics.twins[0][2].num_batches_tracked == run.results["updates"]
    with pytest.raises(sac.RunError, match="crossq is False"):
        train(resume=train().folder, crossq=True)


def test_momentum_of_one_is_refused(train):
    with pytest.raises(ValueError, match="beta"):
        train(adam_beta1=1)


@pytest.mark.parametrize("given, target", [({}, -2), ({"preset": "short-budget"}, -0.5)])
def test_entropy_target_counts_each_action_dimension(train, spy, given, target):
    targets = spy(sac, "temperature_loss", lambda arguments, _: arguments[2])
    train({"actions": "uneven"}, **given)
    assert set(targets) == {target}


@pytest.mark.parametrize("entropy", [0.7, -np.inf, np.nan])
def test_entropy_that_no_policy_has_is_refused(refusal, entropy):
    message = refusal(f"--entropy-per-dimension={entropy}", **settings(sac))
    assert "entropy" in message and "dimension" in message
