"""Evaluation in another environment than training's, and the task's own measures."""

import json
from functools import partial

import pytest
import torch

import probes
import scored  # noqa: F401, registers its environments
from harness import actions_for, checkpoint, one_of_each, results, weights

SHORT = {"lengths": [2]}


@pytest.mark.parametrize("often", [0, 24])
def test_held_out_arguments_reach_every_evaluation_and_no_training(script, train, often):
    run = train(SHORT, eval_env_kwargs={"rewards": [7]}, eval_episodes=1, eval_frequency=often)
    assert run.results["eval"]["deterministic"] == [14]
    assert {step.reward for step in run.added} == {1}
    assert torch.equal(weights(run.dir), weights(train(SHORT).dir))
    if often:
        assert results(run.dir / "best")["eval"]["deterministic"] == [14]
    assert script.evaluate(script.Args(evaluate=run.dir))["deterministic"] == [14]
    other = script.Args(evaluate=run.dir, env_kwargs={"rewards": [3]})
    assert script.evaluate(other)["deterministic"] == [6]


@one_of_each
def test_parents_arguments_stay_out_of_a_new_tasks_evaluation(script, train):
    parent = train(SHORT | {"rewards": [7]})
    task = dict(env_id="scored:Reporting-v0", env_kwargs=SHORT | {"actions": actions_for(script)})
    scoring = dict(eval_env_id=parent.args.env_id, eval_episodes=1)
    args = script.Args(init_from=parent.dir, run_dir="child", **task, **scoring)
    assert script.train(args)["eval"]["deterministic"] == [2]


@one_of_each
def test_function_for_evaluation_is_never_forgotten_on_a_resume(script, train):
    held_out = partial(probes.Probe, actions_for(script), rewards=[7], **SHORT)
    run = train(SHORT, make_eval_env=held_out, eval_episodes=1)
    assert run.results["eval"]["deterministic"] == [14]
    with pytest.raises(script.RunError, match="make_eval_env="):
        train(resume=run.dir, total_timesteps=72)
    with pytest.raises(script.RunError, match="make_env="):
        script.evaluate(script.Args(evaluate=run.dir))
    resumed = train(resume=run.dir, total_timesteps=72, make_eval_env=held_out)
    assert resumed.results["eval"]["deterministic"] == [14]


@one_of_each
def test_unusable_evaluation_is_refused_before_training(script, train, refusal):
    with pytest.raises(script.RunError, match="spaces"):
        train(eval_env_kwargs={"observations": "nested"}, eval_episodes=1)
    assert not probes.opened[0].seen
    with pytest.raises(script.RunError, match="--eval-env-kwargs"):
        train(make_env=probes.Probe, eval_env_kwargs={"rewards": [7]})
    assert "--eval-env-kwargs" in refusal(resume=train().dir, eval_env_kwargs={"rewards": [7]})


@one_of_each
def test_id_names_a_task_that_a_function_builds(script, train, refusal):
    make = partial(probes.Probe, actions_for(script))
    folder = train(make_env=make, env_id="Battery").dir
    script.train(script.Args(resume=folder, env_id="Battery", total_timesteps=72), make_env=make)
    assert checkpoint(folder)["args"]["env_id"] == "make_env:Battery"
    assert "make_env=" in refusal(resume=folder)
    with pytest.raises(script.RunError, match="--init-from"):
        script.train(script.Args(resume=folder, env_id="Inventory"), make_env=make)


@one_of_each
def test_each_number_in_info_is_summed_and_has_its_last_value(train):
    run = train({"lengths": [3]}, env_id="scored:Reporting-v0", eval_episodes=2)
    measures = json.loads((run.dir / "results.json").read_text())["measures"]["deterministic"]
    assert measures.keys() == {"steps", "cost", "single", "byte", "flag", "numpy_flag", "early"}
    assert measures["cost"] == {"sum": [1.5, 1.5], "last": [0.5, 0.5]}
    assert measures["steps"] == {"sum": [49 + 50 + 51, 52 + 53 + 54], "last": [51, 54]}
    assert measures["early"] == {"sum": [1, 1], "last": [None, None]}
