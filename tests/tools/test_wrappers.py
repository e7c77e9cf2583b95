"""NextStep gives the transitions of single environments. HeldOut keeps its data from training."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, TimeLimit

import dqn
import probes
from harness import actions_for, charts, one_of_each, only, results, weights
from onefile_rl import wrappers
from onefile_rl.wrappers import HeldOut, NextStep
from scored import Goal, Reporting

# ---- NextStep


def makers(script, **probe):
    """One terminates after 3 steps, and one is cut after 5."""
    return [
        lambda: Goal(actions_for(script), lengths=[3], **probe),
        lambda: TimeLimit(Goal(actions_for(script), lengths=[9], **probe), 5),
    ]


def vector(makers, mode, kind=SyncVectorEnv):
    envs = kind(makers, autoreset_mode=mode or "SameStep")
    envs.metadata = {"autoreset_mode": mode} if mode else {}
    return envs


def outcomes(run, env):
    """One environment's first 14 transitions, less the actions, on which nothing depends."""
    names = ("observation", "reward", "next_observation", "terminated", "done")
    return [[getattr(x, name) for name in names] for x in run.added if x.env == env][:14]


@one_of_each
@pytest.mark.parametrize("mode", [*AutoresetMode, None], ids=str)
def test_every_autoreset_mode_gives_the_same_transitions(script, train, mode):
    pair = makers(script, observations="nested")
    singles = iter(pair)
    single = train(make_env=lambda: next(singles)(), num_envs=2)
    run = train(make_env=lambda: NextStep(vector(pair, mode)), num_envs=2, eval_episodes=2)
    for env in (0, 1):
        np.testing.assert_equal(outcomes(run, env), outcomes(single, env))
    assert run.results["eval"] == {"deterministic": [3, 5], "stochastic": [3, 5]}
    assert set(charts(run.folder)["info/is_success"]) >= {0, 1}  # a reset's info has none


@one_of_each
@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
def test_action_that_waits_for_a_reset_is_the_one_that_is_stored(script, train, mode):
    pair = makers(script, pays_for_action=True)
    run = train(make_env=lambda: NextStep(vector(pair, mode)), num_envs=2)
    assert len({x.reward for x in run.added}) > 1
    for step in run.added:
        assert step.reward == pytest.approx(np.clip(step.action.item(), -1, 1))


@only(dqn)
@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_waiting_for_a_reset_neither_costs_a_life_nor_hides_its_loss(train, mode, kind):
    pair = [probes.Lives, lambda: TimeLimit(probes.Lives(), 3)]
    run = train(make_env=lambda: NextStep(vector(pair, mode, kind)), terminal_on_life_loss=True)
    assert [x.terminated for x in run.added] == [x.reward == 10 for x in run.added]


def test_infos_of_any_kind_are_the_last_steps_and_then_the_resets():
    pair = [partial(Reporting, "discrete", lengths=[length]) for length in (2, 9)]
    envs = NextStep(vector(pair, "SameStep"))
    envs.reset(seed=0)
    _, ending, reset, after = (envs.step(np.zeros(2, int))[4] for _ in range(4))
    assert ending["steps"].tolist() == [2, 2] and ending["row"].tolist() == [[1, 1]] * 2
    assert ending["nested"]["x"].tolist() == [1, 1] and "final_info" not in ending
    assert reset["_steps"].tolist() == reset["discard_step"].tolist() == [False, True]
    assert after["steps"].tolist() == [3, 3] and "discard_step" not in after


@pytest.mark.parametrize("mode", ["SameStep", None])
def test_same_step_environment_with_no_last_observation_is_refused(mode):
    class Forgetful(SyncVectorEnv):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    envs = NextStep(vector([partial(probes.Probe, "discrete", lengths=[1])], mode, Forgetful))
    envs.reset()
    with pytest.raises(ValueError, match="final_obs"):
        envs.step([0])


def test_ales_same_step_mode_gives_its_own_next_step_frames():
    pytest.importorskip("ale_py", reason="needs the atari extra")

    def episode_and_next_start(mode):
        game = dict(autoreset_mode=mode, max_num_frames_per_episode=80)
        envs = NextStep(gym.make_vec("ALE/Pong-v5", 1, "vector_entry_point", **game))
        envs.reset(seed=1)
        steps = [envs.step(np.full(1, 2))[:4] for _ in range(22)]
        envs.close()
        return steps

    steps = episode_and_next_start(AutoresetMode.SAME_STEP)
    assert any(truncated for *_, truncated in steps[:-1])
    np.testing.assert_equal(steps, episode_and_next_start(AutoresetMode.NEXT_STEP))


# ---- HeldOut


def held_out(script, probe=None, **evaluation):
    """Settings for episodes of two steps that pay 1 each, unless they are held out."""
    probe = {"actions": actions_for(script), "lengths": [2]} | (probe or {})
    task = dict(env_id="probes:Probe-v0", env_kwargs=probe, **evaluation)
    return dict(env_id=wrappers.HELD_OUT, env_kwargs=task, eval_episodes=1)


@one_of_each
@pytest.mark.parametrize("often, workers", [(0, False), (12, False), (12, True)])
def test_held_out_arguments_reach_every_evaluation_and_no_training(script, train, often, workers):
    task = held_out(script, eval_env_kwargs={"rewards": [7]})
    run = train(**task, eval_frequency=often, workers=workers, num_envs=2)
    plain = train({"lengths": [2]}, workers=workers, num_envs=2)
    assert torch.equal(weights(run.folder), weights(plain.folder))
    resumed = train(resume=run.folder, total_timesteps=96)
    assert {step.reward for step in run.added + resumed.added} == {1}
    assert {x["eval"]["deterministic"][0] for x in resumed.results["evaluations"]} == {14}
    if often:
        assert results(run.folder / "best")["eval"]["deterministic"] == [14]
    assert script.evaluate(script.Args(evaluate=run.folder))["deterministic"] == [14]


def test_scripts_part_evaluation_from_training_at_the_same_seed(script):
    assert script.EVALUATION_SEED == wrappers.EVALUATION_SEED


@only(dqn)
@pytest.mark.parametrize("limit, score, cut", [(9, 9, False), (-1, 6, True)])
def test_evaluation_has_the_held_out_time_limit(script, train, limit, score, cut):
    endless = {"lengths": [None], "max_episode_steps": 3}
    task = held_out(script, endless, eval_env_kwargs={"max_episode_steps": limit})
    run = train(**task, eval_max_steps=6)
    assert set(charts(run.folder)["charts/episodic_length"]) == {3}
    assert run.results["eval"]["deterministic"] == [score]
    assert run.results["cut"]["deterministic"] == [cut]


@only(dqn)
def test_another_id_keeps_the_arguments_and_both_are_closed(script, train):
    run = train(**held_out(script, eval_env_id="probes:TwoStates-v0"))
    assert run.results["eval"]["deterministic"] == [3]
    assert [probe.closed for probe in probes.opened] == [True, True]


@only(dqn)
@pytest.mark.parametrize("other", [{"observations": "nested"}, {"actions": "from -1"}])
def test_other_spaces_are_refused_before_training(script, train, other):
    with pytest.raises(ValueError, match="spaces"):
        train(**held_out(script, eval_env_kwargs=other))
    assert not probes.opened[0].seen


def test_only_the_observations_bounds_may_differ():
    narrow = probes.Probe()
    narrow.observation_space = gym.spaces.Box(0, 9, (1,))
    env = HeldOut(probes.Probe(), narrow)
    env.reset(seed=wrappers.EVALUATION_SEED)
    assert env.unwrapped is narrow and env.observation_space == probes.LINE
    with pytest.raises(ValueError, match="spaces"):
        HeldOut(probes.Probe("box"), probes.Probe("narrow"))


@only(dqn)
def test_script_sees_a_normalising_wrapper_on_the_held_out_one(script, train):
    make = partial(probes.Probe, "discrete")
    with pytest.raises(script.RunError, match="NormalizeObservation"):
        train(make_env=lambda: HeldOut(make(), NormalizeObservation(make())))
