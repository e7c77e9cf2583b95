"""A function may build the environment, in place of an id."""

from functools import partial

import gymnasium as gym
import pytest
import torch

import probes
from harness import actions_for, one_of_each, weights


@pytest.fixture
def make(script):
    return partial(probes.Probe, actions_for(script), **probes.RANDOM)


@one_of_each
def test_function_trains_resumes_and_is_evaluated_as_an_id_is(script, train, make):
    periodic = dict(eval_episodes=2, eval_frequency=30)
    by_id = train(probes.RANDOM, num_envs=2, **periodic)
    by_function = train(make_env=make, env_id="Unregistered-v1", num_envs=2, **periodic)
    assert by_function.results["evaluations"] == by_id.results["evaluations"]

    train(resume=by_id.folder, total_timesteps=72)
    resumed = train(resume=by_function.folder, total_timesteps=72, make_env=make)
    assert torch.equal(weights(by_function.folder), weights(by_id.folder))

    scored = script.evaluate(script.Args(evaluate=resumed.folder), make_env=make)
    assert scored == script.evaluate(script.Args(evaluate=by_id.folder))

    probes.opened.clear()
    assert script.load_policy(resumed.folder)([0.5]) == script.load_policy(by_id.folder)([0.5])
    assert not probes.opened


@one_of_each
def test_function_works_in_worker_processes(train, make):
    runs = [train(make_env=lambda: make(), num_envs=2, workers=x) for x in (False, True)]
    assert torch.equal(*(weights(run.folder) for run in runs))


@one_of_each
def test_function_that_gives_one_environment_twice_is_refused(script, train, make):
    env = make()
    with pytest.raises(script.RunError, match="a new one at each call"):
        train(make_env=lambda: gym.Wrapper(env), num_envs=2)


@one_of_each
def test_function_with_other_spaces_is_refused(script, train, make):
    folder, other = train(make_env=make).folder, partial(make, observations="nested")
    with pytest.raises(script.RunError, match="spaces"):
        train(resume=folder, make_env=other)
    with pytest.raises(script.RunError, match="spaces"):
        script.evaluate(script.Args(evaluate=folder), make_env=other)


@one_of_each
@pytest.mark.parametrize("flag", ["resume", "evaluate"])
def test_run_made_by_a_function_never_falls_back_on_an_id(train, refusal, make, flag):
    assert "make_env=" in refusal(**{flag: train(make_env=make).folder})
