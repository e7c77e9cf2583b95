"""Rainbow's six components. What it shares with DQN is in test_dqn.py."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import probes
import rainbow
from bare_agents import replay_of, transition
from harness import PAPER, ready_slots, stored, weights
from state_machine import Machine


@pytest.fixture
def script():
    return rainbow


def replay_with(rewards, terminal=True):
    replay = replay_of(rainbow, rainbow.Args(gamma=0.5, n_step=3, **PAPER))
    add_episode(replay, rewards, terminal)
    return replay


def add_episode(replay, rewards, terminal=True):
    for t, reward in enumerate(rewards):
        ended = t == len(rewards) - 1
        flags = dict(terminated=ended and terminal, done=ended)
        replay.add(transition(rainbow, [t], [t + 1], reward=reward, **flags))


@pytest.mark.parametrize(("terminal", "expected"), [(True, [0, 0, 0]), (False, [0.125, 0.25, 0.5])])
def test_n_step_keeps_the_tail(terminal, expected):
    replay = replay_with([1, 2, 4], terminal)
    _, _, returns, discounts, after = replay.transitions(ready_slots(replay)).values()
    assert (returns.tolist(), discounts.tolist()) == ([3, 4, 4], expected)
    assert after[:, 0].tolist() == [3, 3, 3]


def test_n_step_keeps_environments_apart(train):
    now, _, returns, _, after = stored(train({"rewards": [1, 100]}, num_envs=2, gamma=0.5))
    assert returns.tolist() == [1.75, 175] * 22 and (after == now + 3).all()


def test_resuming_keeps_the_priorities(train):
    first = train(gamma=0.5)
    before, after = first.experience, train(resume=first.folder).experience
    assert before.tree.leaves[:46].std() > 0 and after.max_priority == before.max_priority > 1
    np.testing.assert_equal(after.tree.leaves[:46], before.tree.leaves[:46])  # the whole windows
    assert after.tree.total() == pytest.approx(after.tree.leaves.sum())


@pytest.mark.parametrize("cut", ["discarded step", "resume"])
def test_tail_of_an_episode_that_is_cut_is_kept(train, cut):
    """Five steps, the cut, and then four steps of an episode that goes on."""
    if cut == "resume":
        run = train(resume=train(gamma=0.5, total_timesteps=5).folder, total_timesteps=9)
    else:
        run = train({"fault": "discard", "fault_at": 6}, gamma=0.5, total_timesteps=9)
    now, _, returns, discounts, after = stored(run)
    assert now[:, 0].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert after[:, 0].tolist() == [3, 4, 5, 5, 5, 3, 4]
    assert returns.tolist() == [1.75, 1.75, 1.75, 1.5, 1, 1.75, 1.75]
    assert discounts.tolist() == [0.125, 0.125, 0.125, 0.25, 0.5, 0.125, 0.125]


@pytest.mark.parametrize(
    ("reward", "discount", "expected", "clipped"),
    [
        (0.5, 0.5, [0, 0.35, 0.65], 0),
        (0, 0, [0, 1, 0], 0),
        (5, 0, [0, 0, 1], 1),
        (-5, 0, [1, 0, 0], 1),
        (1, 1, [0, 0.2, 0.8], 0.5),
    ],
)
def test_projection(reward, discount, expected, clipped):
    inputs = ([reward], [discount], [[0.2, 0.3, 0.5]], [-1, 0, 1])
    target, share = rainbow.project_distribution(*map(torch.Tensor, inputs))
    assert target[0].tolist() == pytest.approx(expected) and share.item() == clipped


@given(st.floats(-30, 30, width=32), st.floats(0, 1, width=32), st.integers(2, 51))
def test_projection_keeps_the_mass_and_the_clipped_mean(reward, discount, atoms):
    support, probs = torch.linspace(-10, 7, atoms), torch.arange(atoms).sin().softmax(0)
    target, _ = rainbow.project_distribution(
        tensor([reward]), tensor([discount]), probs[None], support
    )
    mean = probs @ (reward + discount * support).clamp(-10, 7)
    assert target.min() >= 0 and target.sum().item() == pytest.approx(1, abs=1e-5)
    assert (target @ support).item() == pytest.approx(mean.item(), abs=1e-4)


def test_loss_has_a_gradient_at_a_tiny_probability():
    logits = tensor([[1e-9, 1]]).log().requires_grad_()
    loss = rainbow.kl_divergence(tensor([[1.0, 0]]), logits)
    assert loss.item() == pytest.approx(20.7233, abs=1e-3)
    assert torch.autograd.grad(loss, logits)[0][0].tolist() == pytest.approx([-1, 1])


def test_dueling_is_for_each_atom():
    logits = rainbow.dueling_logits(tensor([[10.0, 20]]), tensor([[[1.0, 0], [3, 8]]]))
    assert logits.tolist() == [[[9, 16], [11, 24]]]


def test_probabilities_and_weights():
    replay = replay_with([0, 0])
    replay.update_priorities(np.arange(2), np.float32([1, 4]))
    slots, importance = replay.sample(3000, beta=1)
    assert np.bincount(slots) == pytest.approx([1000, 2000], abs=1)
    assert dict(zip(slots, importance, strict=True)) == {0: 1, 1: 0.5}


def test_new_transition_enters_at_the_highest_priority_so_far():
    replay = replay_with([0, 0])
    for priority in (9, 4):
        replay.update_priorities(np.arange(1), np.float32([priority]))
    add_episode(replay, [0])
    assert replay.tree.leaves[ready_slots(replay)].tolist() == [2, 1, 3]


def test_tree_does_not_drift_or_draw_an_empty_slot():
    tree, rng = rainbow.SumTree(5000), np.random.default_rng(0)
    for _ in range(1000):
        tree.set(rng.integers(20, 3000, 100), 10 ** rng.uniform(-9, 9, 100))
    assert tree.total() == pytest.approx(tree.leaves.sum(), rel=1e-12)
    tree.set(np.arange(20, 3000), rng.uniform(1e-9, 2e-9, 2980))  # any residue would now swamp it
    assert tree.total() == pytest.approx(tree.leaves.sum(), rel=1e-12)
    assert tree.find(np.array([0, 1, 1.001]) * tree.total()).tolist() == [20, 2999, 2999]


@given(st.lists(st.integers(0, 5), min_size=2, max_size=40).filter(any), st.integers(1, 30))
def test_tree_equals_a_cumulative_sum(values, repeats):
    values = np.tile(values, repeats)
    tree = rainbow.SumTree(len(values))
    tree.set(np.arange(len(values)), values)
    draws = np.arange(0, values.sum(), 0.5)
    np.testing.assert_equal(tree.find(draws), np.searchsorted(values.cumsum(), draws, "right"))


def test_loss_is_weighted_and_priorities_are_not(train, spy):
    run = train()
    samples = spy(rainbow.Replay, "sample", lambda _, result: result)
    divergences = spy(rainbow, "kl_divergence", lambda _, result: result.detach().numpy())
    run.agent.update(run.experience, 1)
    loss = run.agent.charts["losses/td_loss"]
    (slots, importance), errors = samples[0], divergences[0]
    assert importance.min() < 1 and loss.item() == pytest.approx((importance * errors).mean())
    assert run.experience.tree.leaves[slots] == pytest.approx(errors**0.5, rel=1e-4)


def test_noisy_layer_equals_the_papers_matrix():
    torch.manual_seed(0)
    layer = rainbow.NoisyLinear(4, 3, rainbow.Args(noisy_std=0.5))
    x, noise_in, noise_out = map(torch.randn, (4, 4, 3))
    assert layer.weight_std.unique().tolist() == [0.25]
    weight = layer.weight + layer.weight_std * noise_out.outer(noise_in)
    expected = weight @ x + layer.bias + layer.bias_std * noise_out
    torch.testing.assert_close(layer(x, (noise_in, noise_out)), expected)


@pytest.fixture
def noises(spy):
    """The noise of each noisy stream's every pass."""
    return spy(rainbow.Stream, "forward", lambda inputs, _: inputs[2] and torch.cat(inputs[2]))


def test_noise_is_the_signed_root_of_a_gaussian(train, noises):
    network = train().agent.online
    noises.clear()
    for _ in range(1000):
        network(torch.zeros(1, 1), noisy=True)
    gaussian = torch.cat(noises) * torch.cat(noises).abs()
    assert (gaussian.mean().item(), gaussian.std().item()) == pytest.approx((0, 1), abs=0.02)


@pytest.mark.parametrize("period", [1, 4])
def test_every_pass_has_new_noise(train, noises, period):
    run = train(train_frequency=period, num_envs=8, dueling=False)  # replay steps come in a row
    assert run.results["updates"] == 32 // period
    draws = [tuple(noise.tolist()) for noise in noises if len(noise)]
    assert len(set(draws)) == len(draws) == 48 // 8 + 3 * run.results["updates"]


def test_warm_up_is_not_one_fixed_policy(train):
    train({"observations": "constant"}, learning_starts=200, total_timesteps=200)
    assert set(probes.opened[0].seen) == {0, 1}


def test_no_prioritized_is_uniform_and_unweighted(train):
    replay = train(prioritized=False).experience
    assert set(replay.tree.leaves) == {0, 1} and set(replay.sample(50, 1)[1]) == {1}


def test_no_noisy_is_epsilon_greedy(train, spy):
    epsilons = spy(rainbow, "epsilon_at", lambda _, result: result)
    names = train(noisy=False).agent.online.state_dict()
    assert min(epsilons) == pytest.approx(0.02) and not any("_std" in name for name in names)


@pytest.mark.parametrize("noisy_e", [0, 0.6])
def test_share_of_epsilon_is_kept_beside_the_noise(noisy_e):
    args = rainbow.Args(noisy_e=noisy_e)
    epsilons = [rainbow.epsilon_at(args, now, False) for now in (999, 25_000, 50_000, 90_000)]
    assert epsilons == pytest.approx([1, 0.51 * noisy_e, 0.02 * noisy_e, 0.02 * noisy_e])


@pytest.mark.parametrize(
    "noisy, terminal, expected", [(True, True, 0.2), (True, False, 0.55), (False, True, 0.55)]
)
def test_random_actions_are_few_beside_noise_while_episodes_terminate(
    train, spy, noisy, terminal, expected
):
    epsilons = spy(rainbow, "epsilon_at", lambda arguments, result: (arguments[1], result))
    task = partial(Machine, [[(1, 0)] * 2], **{"length" if terminal else "limit": 5})
    schedule = dict(total_timesteps=100, learning_starts=20, exploration_fraction=1, end_e=0.1)
    train(make_env=task, noisy=noisy, **schedule)
    assert [dict(epsilons)[now] for now in (19, 50, 99)] == pytest.approx([1, expected, 0.109])


def test_random_actions_come_back_once_an_episode_runs_out_of_time(train, spy):
    seen = spy(rainbow, "epsilon_at", lambda arguments, _: arguments[1:])
    task = {"lengths": [3, 9], "max_episode_steps": 5}  # one terminates, and then one is cut
    train(task, num_envs=2, total_timesteps=13, learning_starts=13)
    assert [terminated for _, terminated in seen] == [0, 0, 0, 1, 1, 0, 0, 1]


def test_noisy_layer_gives_the_same_for_few_rows_as_for_many():
    layer, inputs = rainbow.NoisyLinear(3, 2, rainbow.Args()), torch.randn(40, 3)
    noise = torch.randn(3), torch.randn(2)
    torch.nn.init.normal_(layer.weight_std)
    torch.testing.assert_close(layer(inputs[:4], noise), layer(inputs, noise)[:4])


def test_no_dueling_has_one_stream(train, spy):
    combined = spy(rainbow, "dueling_logits")
    train(dueling=False)
    assert not combined
    train()
    assert combined


def test_no_distributional_learns_one_number(train, spy):
    projections = spy(rainbow, "project_distribution")
    agent = train(distributional=False).agent
    assert agent.online(torch.zeros(5, 1)).shape == (5, 2, 1) and not projections


SWITCHES = ["double", "prioritized", "dueling", "noisy", "distributional"]


@pytest.mark.parametrize("kept", [None, *SWITCHES])
def test_each_component_trains_alone(train, kept):
    switches = {name: name == kept for name in SWITCHES}
    run = train({"lengths": [7]}, total_timesteps=24, n_step=1, **switches)
    assert run.results["updates"] == 2 and weights(run.folder).isfinite().all()
    first, *_, last = run.agent.online.parameters()
    assert first.grad.any() and last.grad.any()


def test_chart_of_the_noise(train):
    run = train(noisy_std=0.4, hidden_sizes=(16, 16), total_timesteps=20, learning_rate=1e-9)
    assert run.agent.charts["losses/noise_scale"].item() == pytest.approx(0.4 / 16**0.5)


def test_atari_preset_has_the_papers_values():
    """Table 1 of Hessel et al., with its frames divided by 4."""
    table = dict(learning_starts=20_000, learning_rate=6.25e-5, adam_eps=1.5e-4, noisy_std=0.5)
    table |= PAPER | dict(target_network_frequency=8_000, n_step=3, n_atoms=51, v_min=-10, v_max=10)
    table |= dict(batch_size=32, buffer_size=10**6, gamma=0.99, hidden_sizes=(512,))  # Tables 3, 4
    table |= dict(clip_rewards=True, terminal_on_life_loss=True, total_timesteps=50_000_000, tau=1)
    args = rainbow.Args(env_id="ALE/Pong-v5")
    assert {name: getattr(args, name) for name in table} == table
    assert all(getattr(args, name) for name in SWITCHES)
    assert not (args.layer_norm or args.weight_decay or args.anneal_lr)
    assert not (args.norm_obs or args.norm_reward or rainbow.Support(args).follows)


def test_atari_100k_preset():
    args = rainbow.Args(env_id="ALE/Pong-v5", preset="atari-100k")
    assert (args.n_step, args.train_frequency, args.learning_starts) == (20, 1, 1600)
    task = rainbow.Task(args, Box(0, 255, (84, 84), np.uint8), Discrete(2))
    assert rainbow.Encoder(args, task).size == 576
