"""What every script promises about episodes, time limits and spaces."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import dqn
import probes
from harness import FIT_VALUES, charts, one_of_each, one_step, only, results, stored, value, weights


@pytest.mark.parametrize("bootstrap", [True, False])
def test_value_under_a_time_limit(script, train, bootstrap):
    probe = {"observations": "constant", "max_episode_steps": 5}
    budget = FIT_VALUES[script.ALGORITHM] | dict(num_envs=8)
    if "learning_starts" in vars(script.Args):  # so that the first scales have seen an ending
        budget["learning_starts"] = 80
    if not bootstrap:  # five steps' worth settles sooner, and a bootstrap would still pass 4.5
        budget["total_timesteps"] //= 2
    run = train(probe, gamma=0.9, bootstrap_timelimit=bootstrap, **budget)
    if bootstrap:
        assert value(run.agent, [1]) == pytest.approx(10, abs=0.5)
    else:
        assert 2 < value(run.agent, [1]) < 4.5


def test_last_transition_has_the_true_next_observation(script, train):
    run = train({"max_episode_steps": 3}, gamma=0.5, **one_step(script, 24))
    observations, _, _, discounts, after = stored(run)
    assert observations[:, 0].tolist() == [0, 1, 2] * 8
    assert after[:, 0].tolist() == [1, 2, 3] * 8
    assert discounts.tolist() == [0.5] * 24


@pytest.mark.parametrize("both_flags", [False, True])
def test_termination_stops_the_bootstrap(script, train, both_flags):
    run = train({"lengths": [3], "both_flags": both_flags}, gamma=0.5, **one_step(script, 24))
    assert stored(run)[3].tolist() == [0.5, 0.5, 0] * 8


@one_of_each
@pytest.mark.parametrize("kind", ["reused", "list", "float64"])
def test_untidy_observations_give_the_same_run(train, kind):
    tidy = train({"max_episode_steps": 3}, num_envs=2)
    untidy = train({"max_episode_steps": 3, "observations": kind}, num_envs=2)
    np.testing.assert_equal(stored(untidy), stored(tidy))
    assert torch.equal(weights(untidy.folder), weights(tidy.folder))


@one_of_each
def test_reset_leaves_the_other_environments_where_they_were(train):
    run = train({"lengths": [3, 5]}, num_envs=2)
    for env, length in enumerate([3, 5]):
        counts = [step.observation.item() for step in run.added if step.env == env]
        assert counts[:20] == [step % length for step in range(20)]


def test_returns_are_raw_and_no_timestep_goes_on_a_reset(train):
    run = train({"lengths": [3, 5]}, num_envs=2, total_timesteps=120)
    logged, steps = charts(run.folder), [len(probe.seen) for probe in probes.opened]
    assert sum(steps) == run.results["global_step"] >= 120
    assert logged["charts/episodic_length"] == logged["charts/episodic_return"]
    returns = logged["charts/episodic_return"]
    together = returns.count(4)  # two that end on the same step are charted as their mean
    assert set(returns) == {3, 4, 5}
    assert [returns.count(x) + together for x in (3, 5)] == [steps[0] // 3, steps[1] // 5]


def test_endless_environment_trains_and_evaluation_ends(train):
    saved = results(train(eval_episodes=1, eval_max_steps=30).folder)
    assert saved["updates"] > 0
    assert saved["eval"] == {"deterministic": [30], "stochastic": [30]}
    assert saved["cut"] == {"deterministic": [True], "stochastic": [True]}


@one_of_each
def test_evaluation_keeps_an_environments_own_longer_limit(train):
    saved = train({"max_episode_steps": 40}, eval_episodes=1, eval_max_steps=30).results
    assert saved["eval"]["deterministic"] == [40] and saved["cut"]["deterministic"] == [False]


@only(dqn)
def test_episode_as_long_as_trainings_is_evaluated_whole(train):
    unlearned = dict(total_timesteps=12_000, learning_starts=12_000)
    unlearned |= dict(hidden_sizes=(1,), layer_norm=False, end_e=1.0)  # which act soonest
    saved = results(train({"lengths": [12_000]}, eval_episodes=1, **unlearned).folder)
    assert saved["eval"] == {"deterministic": [12_000], "stochastic": [12_000]}
    assert saved["cut"] == {"deterministic": [False], "stochastic": [False]}


@one_of_each
def test_later_evaluation_also_knows_how_long_trainings_episodes_were(script, train):
    folder = train({"lengths": [40]}, eval_max_steps=30).folder
    scored = script.evaluate(script.Args(evaluate=folder, eval_episodes=1))
    assert scored["deterministic"] == [40]


@one_of_each
def test_only_the_episode_that_was_cut_is_marked(train):
    run = train({"lengths": [3, None]}, num_envs=2, eval_episodes=2, eval_max_steps=30)
    saved = results(run.folder)
    assert saved["eval"]["stochastic"] == [3, 30] and saved["cut"]["stochastic"] == [False, True]


def test_discarded_step_is_not_learned_from(script, train):
    run = train({"fault": "discard", "fault_at": 3, "lengths": [7]}, **one_step(script, 24))
    observations, _, rewards, _, after = stored(run)
    assert observations[:, 0].tolist() == [0, 1] + [*range(7)] * 3 + [0]
    assert (after == observations + 1).all() and (rewards == 1).all()
    assert set(charts(run.folder)["charts/episodic_return"]) == {7}


@one_of_each
def test_discarded_episode_is_not_scored(train):
    run = train({"fault": "discard", "fault_at": 48 + 3, "lengths": [7]}, eval_episodes=1)
    assert run.results["eval"]["deterministic"] == [7]


def test_nested_observations(script, train):
    run = train({"observations": "nested", "lengths": [4]}, **one_step(script, 24))
    policy, env = script.load_policy(run.folder), probes.opened[0]
    observation = env.reset()[0]
    assert spaces.flatten(env.observation_space, observation).tolist() == stored(run)[0][0].tolist()
    assert env.action_space.contains(policy(observation))


@only(dqn)
@pytest.mark.parametrize(
    "space",
    [
        probes.NESTED,
        spaces.Box(0, 1, (), np.float64),
        spaces.Box(0, 1, (2, 2), bool),
        spaces.MultiBinary([2, 3]),
        spaces.Discrete(3, dtype=np.int32),
        spaces.Text(4, charset="cab"),
        spaces.OneOf([spaces.Discrete(2), probes.LINE]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_spaces_survive_saving(script, space):
    torch.save(script.described(space), "space.pt")
    rebuilt = script.built(torch.load("space.pt", weights_only=True))
    space.seed(0)
    sample = space.sample()
    assert rebuilt == space
    np.testing.assert_equal(spaces.flatten(rebuilt, sample), spaces.flatten(space, sample))
