"""Rainbow's support, which follows the returns of a task in any units."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

import rainbow
from benchmarks.odd_tasks import Glitches
from harness import value, weights
from state_machine import Machine

FIT = dict(hidden_sizes=(16, 16), train_frequency=1, learning_rate=0.02, batch_size=32, n_step=1)
FIT |= dict(total_timesteps=300, learning_starts=100, gamma=0.9)


@pytest.fixture
def script():
    return rainbow


def assert_learned(run, actions, values, tolerance=0.1):
    """By the saved policy, for the states from 0 on."""
    policy = rainbow.load_policy(run.folder)
    assert [policy([state]) for state in range(len(actions))] == actions
    found = [value(policy.agent, [state]) for state in range(len(values))]
    assert found == pytest.approx(values, rel=tolerance)


def ends(agent):
    return agent.support.atoms[[0, -1]].tolist()


@pytest.mark.parametrize("worst, best", [(-1e5, 1e5), (-1, 1), (-3, -1)])
def test_returns_of_any_size_and_sign_are_learned(train, worst, best):
    moves = [[(worst, 1), (best, 1)], [(best, None), (worst, None)]]
    assert_learned(train(make_env=partial(Machine, moves), **FIT), [1, 0], [1.9 * best, best])


def test_rare_large_reward_and_the_small_ones_beside_it_are_learned(train):
    moves = [[(1, None), (2, None)], [(100, None), (1, None)]]
    task = partial(Machine, moves, starts=[0] * 19 + [1])
    assert_learned(train(make_env=task, **FIT | dict(total_timesteps=900)), [1, 0], [2, 100])


def test_values_far_beyond_a_time_limit_are_learned(train):
    """The first action decides the pay for good. At γ 0.999, 100 steps earn a tenth of that."""
    moves = [[(0, 1), (0, 2)], [(0.5, 1)] * 2, [(1, 2)] * 2]
    long = dict(gamma=0.999, n_step=100, learning_starts=2000, total_timesteps=6000)
    long |= dict(train_frequency=5, target_network_frequency=25, buffer_size=7000)
    run = train(make_env=partial(Machine, moves, limit=100), **FIT | long)
    assert_learned(run, [1], [999, 500, 1000], tolerance=0.15)


def test_large_reward_ahead_of_steady_ones_is_held(train):
    moves = [[(0, 1), (10, 1)], [(1, 1)] * 2]
    task = partial(Machine, moves, length=60)
    long = dict(total_timesteps=1600, learning_starts=600, target_network_frequency=5)
    run = train(make_env=task, **FIT | long)
    assert_learned(run, [1], [17.8, 8.7], tolerance=0.15)  # state 1 ends once in 59 steps


def test_pay_that_starts_just_before_the_time_limit_is_held(train):
    """As where a pendulum is swung up late in its episode: to stay up is worth 1 / (1 - γ)."""
    moves = [[(0, state + 1)] * 2 for state in range(4)] + [[(0, 4), (1, 4)]]
    task = partial(Machine, moves, limit=6)
    run = train(make_env=task, **FIT | dict(total_timesteps=800, target_network_frequency=5))
    assert value(run.agent, [4]) == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ({}, [-20, 30]),
        ({"v_min": -5.0}, [-5, 30]),
        ({"v_max": 5.0}, [-20, 5]),
        ({"v_min": 5.0}, [5, 30]),
        ({"v_max": -5.0}, [-20, -5]),
        ({"v_min": -1.0, "v_max": 2.0}, [-1, 2]),
    ],
    ids=str,
)
def test_flag_fixes_its_own_end(train, flags, expected):
    agent = train({"lengths": [1], "rewards": [-20, 30]}, num_envs=2, **flags).agent
    for name, end, least in zip(("v_min", "v_max"), ends(agent), expected, strict=True):
        assert end == least if name in flags else 1 <= end / least < 2.5
    assert (agent.charts["losses/clipped_mass"] > 0) == bool(flags)


@pytest.mark.parametrize("flags", [{}, {"v_min": 5.0}, {"v_max": -5.0}, {"v_min": 0.0}], ids=str)
def test_task_that_has_yet_to_pay_trains(train, flags):
    assert weights(train({"rewards": [0]}, **flags).folder).isfinite().all()


@pytest.mark.parametrize("flags", [dict(v_min=1, v_max=1), dict(n_atoms=1)])
def test_support_that_holds_nothing_is_refused(refusal, flags):
    assert "--v-min below --v-max" in refusal(**flags)


@pytest.mark.parametrize("ending", [{"length": 5}, {"limit": 5}], ids=str)
def test_support_is_resumed_and_loaded(train, ending):
    task = partial(Machine, [[(1, 0)] * 2], **ending)
    with pytest.raises(KeyboardInterrupt):  # at an episode's end, so that none is cut
        train(make_env=partial(task, stop_at=30), run_dir="a")
    resumed, whole = train(make_env=task, resume="a"), train(make_env=task)
    assert ends(rainbow.load_policy("a").agent) == ends(resumed.agent) == ends(whole.agent)
    assert ends(whole.agent)[1] > 4 and torch.equal(weights("a"), weights(whole.folder))


def test_support_narrows_once_large_rewards_have_left_the_replay(train):
    small = dict(buffer_size=40, train_frequency=1, total_timesteps=100)
    first = train({"rewards": [100], "lengths": [5]}, **small)
    resumed = train(resume=first.folder, env_kwargs={"rewards": [1]}, total_timesteps=1000)
    assert ends(first.agent)[1] > 500 and ends(resumed.agent)[1] < ends(first.agent)[1] / 2


def test_support_moves_little_late_in_a_run(train):
    """A jump moves every value, which a rate that has fallen to nothing cannot put right."""
    agent = train({"rewards": [-20, 30], "lengths": [1]}, num_envs=2).agent
    agent.value_scale.count.fill_(200)
    before = ends(agent)
    returns = agent.value_scale.measure(np.float32([-1, -1, 1, 1]), np.zeros(4), 1)
    agent.support.fit(agent.value_scale, returns)
    assert ends(agent) == pytest.approx(before, rel=0.02) and ends(agent) != before


@pytest.mark.parametrize("n_step", [1, 7])
def test_freak_reward_leaves_the_support_as_it_was(train, n_step):
    def trained(freaks):
        task = partial(Glitches, "CartPole-v1", itertools.count(1), (), freaks)
        return train(make_env=task, n_step=n_step, learning_starts=400, total_timesteps=420).agent

    assert ends(trained((200,))) == pytest.approx(ends(trained(())), abs=3)
