"""The Scales section, which all the scripts share: statistics that no single value can move far."""

from math import log

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor

import naive
import ppo_discrete
import rainbow
from bare_agents import agent_of
from dqn import OUTPUT_STD, Normalizer, ValueScale, winsorized, without_outliers


@pytest.mark.parametrize(
    "values, copies, expected",
    [
        ([1, -1e6, 2, 3, 9], 1, [1, 1, 2, 3, 3]),
        ([0, 100, 0, 0, 100], 1, [0, 100, 0, 0, 100]),
        ([0, 100, 0, 0, 100], 2, [0] * 5),
        ([5, 7], 1, [5, 7]),
        ([5, 7], 3, [5, 7]),
    ],
)
def test_size_counts_once_it_has_recurred(values, copies, expected):
    assert rainbow.winsorized(np.array(values, float), copies).tolist() == expected
    if copies == 1:  # only Rainbow has a reward in several windows
        assert winsorized(np.array(values, float)).tolist() == expected


@pytest.mark.parametrize("code, farthest", [(1e6, 5), (-1e6, -2), (3e38, 5)])
@pytest.mark.parametrize("repeats", [2, 500])
def test_code_for_no_reading_is_pulled_in_however_common(code, farthest, repeats):
    readings = np.float32([1, 2] * 50 + [code] * repeats)
    assert without_outliers(readings).tolist() == [1, 2] * 50 + [farthest] * repeats


@pytest.mark.parametrize("rare", [[1, 1], [3, 3, 4, 5, 6, 6]], ids=["flag", "graded"])
def test_rare_readings_are_kept(rare):
    assert without_outliers(np.float32([0] * 998 + rare)).tolist() == [0] * 998 + rare


@given(st.lists(st.tuples(st.integers(900, 1100), st.integers(1, 50)), min_size=1, max_size=8))
def test_normalizer_equals_a_weighted_sum_over_its_batches(batches):
    normalizer, twin = Normalizer((1,), 1.0), naive.Moments()
    for mean, std in batches:
        normalizer.measure(tensor([[mean - std], [mean + std]] * 2, dtype=torch.float32))
        twin.add(mean, std**2)
    found = normalizer.mean.item(), normalizer.std.item()
    assert found == pytest.approx((twin.mean, twin.std), rel=1e-4)


@given(st.floats(-(2.0**100), 2.0**100, width=32), st.sampled_from([0, 1]))
def test_one_reading_moves_no_statistic_far(odd, spread):
    readings = spread * torch.linspace(-1, 1, 100)[:, None]
    plain, other = Normalizer((1,), 1.0), Normalizer((1,), 1.0)
    plain.measure(readings)
    readings[50] = odd
    other.measure(readings)
    assert other.mean.item() == pytest.approx(plain.mean.item(), abs=0.02 * spread)
    assert other.std.item() == pytest.approx(plain.std.item(), rel=0.02)


@pytest.mark.parametrize("clip, far", [(None, [5 + log(96), 5 + log(196)]), (10, [10, 10])])
def test_far_readings_stay_small_and_differ_unless_clipped(clip, far):
    normalizer = Normalizer((1,), 1.0)
    normalizer.clip = clip
    found = normalizer(tensor([-100.0, -5, 0.5, 100, 200])).tolist()
    assert found == pytest.approx([-far[0], -5, 0.5, *far])


def test_constant_has_a_spread_of_about_its_own_size_or_one():
    normalizer = Normalizer((3,), 1.0)
    normalizer.clip = None
    for _ in range(50):
        normalizer.measure(tensor([[9.8, 0.1, 0]] * 100))
    assert normalizer(tensor([9.81, 0.1, 1e-6])).tolist() == pytest.approx(
        [1e-3, 0, 1e-6], abs=5e-5
    )


def test_flag_that_is_long_absent_does_not_grow_in_effect():
    torch.manual_seed(0)
    agent = agent_of(ppo_discrete, ppo_discrete.Args(device="cpu"), Discrete(2), features=2)

    def effect(share, rollouts):
        for _ in range(rollouts):
            flags = torch.rand(500) < share
            ppo_discrete.measure_observations(agent, torch.stack([torch.randn(500), flags], 1))
        on, off = agent.actor(agent.features(tensor([[0.0, 1], [0, 0]])))
        return (on - off).norm().item()

    before = effect(0.1, 10)
    assert effect(0, 40) == pytest.approx(before, rel=0.1)


def measured(rewards, discounts, scale=None):
    scale = scale or ValueScale([])
    scale.measure(np.float32(rewards), np.float32(discounts))
    return scale


def test_value_scale_worked_values():
    # The mean is Σr / Σ(1 - d) = 12 / 3, which leaves 1 and -1. Σ(1 - d²) is 3.5.
    scale = measured([3, 3, 3, 3], [0.5, 0.5, 0, 0])
    std = (4 / 3.5) ** 0.5
    assert [scale.mean, scale.std, scale.unit] == pytest.approx([4, std, std / OUTPUT_STD])
    found = scale(np.array([3.0, 3, -1e6]), np.array([0.5, 0, 0])) * scale.unit
    assert found.tolist() == pytest.approx([1, -1, -1 - 10 * std])


@given(st.lists(st.integers(-9, 9), min_size=2, max_size=20))
def test_scaled_rewards_add_up_to_the_scaled_return(rewards):
    discounts = [0.9] * (len(rewards) - 1) + [0]
    scale = measured(rewards * 2, discounts * 2)
    scaled = scale(np.float32(rewards), np.float32(discounts))
    weights = 0.9 ** np.arange(len(rewards))
    expected = weights @ rewards
    assert scale.unscaled(weights @ scaled).item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("factor, cost", [(0.001, 0), (10_000, 0), (1, 1000)])
def test_units_and_a_fixed_cost_change_no_scaled_reward(factor, cost):
    rewards, discounts = np.float32([0, 2, 2, 0, 1]), np.float32([0.99] * 5)
    odd = factor * rewards - cost
    expected = measured(rewards, discounts)(rewards, discounts)
    found = measured(odd, discounts)(odd, discounts)
    assert found == pytest.approx(expected, abs=1e-3 * OUTPUT_STD)


@pytest.mark.parametrize("times, paid", [(1, 10), (2, 1e6)])
def test_rare_reward_is_clipped_until_it_recurs(times, paid):
    rewards = np.zeros(50_000)
    rewards[:times] = 1e6
    rewards[100:] = np.resize([-1, 1], 49_900)
    scale = measured(rewards, np.zeros(50_000))
    found = scale.unscaled(scale(np.array([1e6]), np.zeros(1)).item())
    assert found.item() == pytest.approx(paid, rel=0.11)


def test_undiscounted_steps_are_not_taken_for_freaks():
    scale = measured([-1] * 4, [1] * 4)
    assert scale.unit * scale(-np.ones(1), np.ones(1)) == pytest.approx(-1)


def test_values_are_kept_when_their_units_change():
    layer, inputs = nn.Linear(3, 2), torch.randn(5, 3)
    first = layer(inputs)
    scale = measured([0, 0, 1, 1], [0] * 4, ValueScale([layer]))
    assert torch.equal(layer(inputs), first)  # which were not values yet
    values = scale.unscaled(first)
    measured([-90, -90, 10, 10], [0] * 4, scale)
    assert scale.std > 40
    torch.testing.assert_close(scale.unscaled(layer(inputs)), values, atol=1e-4, rtol=0)


def test_outputs_are_kept_when_inputs_change_units():
    torch.manual_seed(0)
    agent = agent_of(ppo_discrete, ppo_discrete.Args(device="cpu"), Discrete(2), features=3)
    early = torch.randn(50, 3)
    early[:, 2] = 4
    late = early * tensor([1.5, 0.5, 1]) + tensor([0.5, -2, 0])  # within the knee
    ppo_discrete.measure_observations(agent, early)
    features = agent.features(late)
    outputs = agent.actor(features), agent.critic(features)
    ppo_discrete.measure_observations(agent, late)
    moved = agent.features(late)
    assert (moved - features).abs().max() > 1
    torch.testing.assert_close(
        (agent.actor(moved), agent.critic(moved)), outputs, atol=5e-3, rtol=0
    )
