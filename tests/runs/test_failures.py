"""Mistakes get a line that names the cause, and cost no data."""

from pathlib import Path

import pytest
import torch

import ppo_recurrent
from harness import (
    PPOS,
    SCRIPTS,
    files,
    first_network,
    is_discrete,
    one_of_each,
    only,
    rate_flag,
    saved_timesteps,
    settings,
    weights,
)


@one_of_each
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--env-id Nonsense-v0", "Nonsense"),
        ("--gamma 1.5", "gamma must be from 0 to 1"),
        ("--hidden-sizes 8 0", "Each of hidden_sizes must be 1 or more"),
        ("--gamma nan", "gamma must be"),
        ("--num-envs 0", "num_envs must be"),
        ("--resume nowhere", "nowhere"),
        ("--evaluate nowhere", "nowhere"),
    ],
)
def test_refused_before_training(refusal, words, cause):
    assert cause in refusal(*words.split(), total_timesteps=1)
    assert not list(Path().rglob("*.pt"))


@one_of_each
@pytest.mark.parametrize(
    ("words", "error", "cause"),
    [
        ("--env-id no_such_module:Name-v0", ModuleNotFoundError, "no_such_module"),
        ('--env-kwargs {"gravty":1}', TypeError, "'gravty'"),
        ("--env-kwargs [1]", TypeError, "dictionary"),
        ("--device cuda:99", (AssertionError, RuntimeError), "CUDA|NVIDIA"),
    ],
)
def test_librarys_own_error_names_the_cause_before_training(main, words, error, cause):
    with pytest.raises(error, match=cause):
        main(*words.split(), total_timesteps=1)
    assert not list(Path().rglob("*.pt"))


@one_of_each
def test_env_kwargs_that_are_not_json_are_refused(parsed, capsys):
    with pytest.raises(SystemExit):
        parsed(env_kwargs="{a:1}")
    assert "--env-kwargs" in capsys.readouterr().err


@one_of_each
def test_unusable_observations(script, train, refusal):
    assert "fixed size" in refusal(**settings(script, {"observations": "sequence"}))
    with pytest.raises(ValueError, match="shape"):
        train({"observations": "wrong size"})


@only(*(script for script in SCRIPTS if script is not ppo_recurrent))  # which takes any
def test_wrong_kind_of_action_names_the_right_script(script, refusal):
    if is_discrete(script):
        assert "ppo_continuous.py" in refusal(env_id="Pendulum-v1")
    else:
        assert "dqn.py" in refusal(env_id="CartPole-v1")


@only(*(script for script in SCRIPTS if script not in PPOS))
def test_replay_larger_than_memory_is_refused_at_the_start(train):
    with pytest.raises(MemoryError):
        train(buffer_size=10**15)
    assert not list(Path().rglob("*.pt"))


def test_run_is_never_overwritten(script, train, refusal):
    folder = train().folder
    before = files(folder)
    longer = dict(resume=folder, total_timesteps=72)
    assert "holds a run" in refusal(**settings(script, run_dir=folder))
    assert "larger --total-timesteps" in refusal(resume=folder, total_timesteps=24)
    assert "hidden_sizes" in refusal(**longer, hidden_sizes=(4,))
    assert "spaces" in refusal(**longer, env_kwargs={"observations": "nested"}, same_task=True)
    assert "copy" in refusal(**longer, run_dir="branch")
    assert files(folder) == before


@one_of_each
def test_finished_run_never_passes_for_one_of_other_settings(script, command, main, refusal):
    main(**command)
    before = files("a")
    for name, other in (("seed", 2), (rate_flag(script), 0.01)):
        assert name in refusal(resume="a", **{name: other})
    assert files("a") == before


@one_of_each
@pytest.mark.parametrize("fault", ["raise", "reward"])
def test_resume_that_fails_before_its_first_step_changes_nothing(script, train, fault):
    """Or the old results would lie beside settings that they owe nothing to."""
    folder = train({"lengths": [2]}, eval_episodes=1).folder
    before = files(folder)
    with pytest.raises((ZeroDivisionError, script.RunError)):
        train(resume=folder, total_timesteps=72, seed=5, env_kwargs=dict(fault=fault, fault_at=1))
    assert files(folder) == before


@one_of_each
def test_run_that_fails_before_its_first_step_leaves_its_folder_free(train):
    with pytest.raises(ZeroDivisionError):
        train({"fault": "raise", "fault_at": 1}, run_dir="a")
    assert train(run_dir="a").results["global_step"] == 48


@one_of_each
@pytest.mark.parametrize(("name", "flag"), [("checkpoint.pt", "resume"), ("policy.pt", "evaluate")])
def test_bad_files(script, train, refusal, name, flag):
    file = train().folder / name
    good, content = file.read_bytes(), torch.load(file, weights_only=True)

    def message():
        return refusal(**{flag: file.parent})

    other = SCRIPTS[SCRIPTS.index(script) - 1].ALGORITHM
    torch.save(content | {"algorithm": other}, file)
    assert f"{other}.py" in message()
    torch.save(content | {"format": 4}, file)
    assert f"onefile-rl-upgrade '{file.parent}'" in message()
    file.write_bytes(good[: len(good) // 2])
    assert f"{file} is missing or damaged" in message()
    file.unlink()
    assert f"{file} is missing or damaged" in message()


@one_of_each
def test_policy_with_no_checkpoint_is_not_overwritten(script, train, refusal):
    folder = train().folder
    (folder / "checkpoint.pt").unlink()
    before = files(folder)
    assert "holds a run" in refusal(**settings(script, run_dir=folder))
    assert files(folder) == before


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_non_finite_input_stops_the_run(script, refusal, fault):
    message = refusal(**settings(script, {"fault": fault, "fault_at": 40}, run_dir="a"))
    assert f"Non-finite {fault}" in message
    assert saved_timesteps("a") == 39 and weights("a").isfinite().all()


def test_non_finite_update_stops_the_run_and_keeps_the_last_checkpoint(script, train, refusal, spy):
    def spoil(arguments, _):
        for weight in first_network(arguments[0]).parameters():
            weight.data.fill_(torch.nan)

    folder = train().folder
    spy(script.Agent, "update", spoil)
    assert "Non-finite" in refusal(resume=folder, total_timesteps=96)
    assert saved_timesteps(folder) >= 48 and weights(folder).isfinite().all()
    assert all(x.isfinite().all() for x in script.load_policy(folder).agent.parameters())


def test_environments_own_exception_keeps_its_traceback_and_the_run(script, main):
    with pytest.raises(ZeroDivisionError, match="own bug"):
        main(**settings(script, {"fault": "raise", "fault_at": 40}, run_dir="a"))
    assert saved_timesteps("a") == 39
