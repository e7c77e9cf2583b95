"""What a study needs of a run: charts of the task's own numbers, its best policy, a callback."""

import gc
import os
import threading
import weakref
from contextlib import suppress

import pytest
import torch

import sac
import scored
from harness import charts, files, one_of_each, only, results, saved_timesteps, settings

SHORT = {"lengths": [2]}
PERIODIC = dict(eval_frequency=16, eval_episodes=1)  # at 16, at 32, and at the end, 48


def history(folder):
    evaluations = results(folder)["evaluations"]
    return [(x["global_step"], *x["eval"]["deterministic"]) for x in evaluations]


def study_run(script, callback, folder="run", **changes):
    values = settings(script, SHORT, run_dir=folder, **PERIODIC | changes)
    return script.train(script.Args(**values), on_evaluation=callback)


# ---- The task's own numbers


@one_of_each
def test_numbers_in_the_last_info_are_charted(train):
    run = train({"lengths": [16]}, env_id="scored:Reporting-v0")
    constant = dict(cost=0.5, single=1.5, byte=7, flag=1, numpy_flag=0)
    expected = {f"info/{name}": [number] * 3 for name, number in constant.items()}
    charted = {tag: points for tag, points in charts(run.folder).items() if tag.startswith("info/")}
    assert charted == expected | {"info/steps": [16, 32, 48]}


# ---- The best policy


@pytest.fixture
def scoring(train, monkeypatch):
    """Trains, with the evaluations scoring as given, in turn."""

    def trained(scores, **changes):
        wages = iter(scores)

        def set_next_wage(*_):
            monkeypatch.setattr(scored.Paid, "wage", next(wages, 0))

        if "resume" not in changes:
            changes = PERIODIC | dict(probe={"lengths": [1]}, env_id="scored:Paid-v0") | changes
        set_next_wage()
        return train(on_evaluation=set_next_wage, **changes).folder

    return trained


def best(script, folder):
    timesteps = script.load_policy(folder / "best").agent.timesteps
    assert results(folder / "best")["global_step"] == timesteps
    return timesteps


@one_of_each
def test_best_is_kept_and_the_last_is_published(script, scoring):
    folder = scoring([-3, -2, -5])
    assert history(folder) == [(16, -3), (32, -2), (48, -5)]
    assert results(folder)["eval"]["deterministic"] == [-5]
    assert (best(script, folder), script.load_policy(folder).agent.timesteps) == (32, 48)
    before = files(folder)
    assert len(script.evaluate(script.Args(evaluate=folder / "best"))["deterministic"]) == 1
    assert files(folder) == before


def test_best_holds_the_weights_that_were_scored(script):
    scored = []

    def note(timesteps, returns):
        scored.append(torch.load("run/policy.pt", weights_only=True)["weights"])

    study_run(script, note, eval_frequency=32)  # both scores are the same, and the earlier is kept
    kept = torch.load("run/best/policy.pt", weights_only=True)["weights"]
    torch.testing.assert_close(kept, scored[0], rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(kept, scored[1])


@one_of_each
def test_best_across_a_resume(script, scoring):
    folder = scoring([1, 5, 2])
    scoring([4], resume=folder, total_timesteps=72, eval_frequency=24)
    assert best(script, folder) == 32
    scoring([7], resume=folder, total_timesteps=96)
    assert best(script, folder) == 96
    assert history(folder) == [(16, 1), (32, 5), (48, 2), (72, 4), (96, 7)]
    assert charts(folder)["eval/deterministic_return"] == [1, 5, 2, 4, 7]


@one_of_each
def test_earlier_score_is_not_given_as_a_later_policys(train):
    with pytest.raises(ZeroDivisionError):
        train(SHORT | {"fault": "raise", "fault_at": 40}, run_dir="run", **PERIODIC)
    assert (results("run")["global_step"], results("run")["eval"]) == (39, {})
    train(resume="run")
    assert history("run") == [(16, 2), (32, 2), (48, 2)]


# ---- Sweeps


@one_of_each
def test_callback_sees_every_evaluation(script):
    seen = []
    assert study_run(script, lambda *given: seen.append(given)) == results("run")
    assert seen == [(now, {"deterministic": [2], "stochastic": [2]}) for now in (16, 32, 48)]
    assert history("run") == [(16, 2), (32, 2), (48, 2)]


@one_of_each
@pytest.mark.parametrize("end", [32, 48])
def test_true_result_saves_and_ends_the_run(script, end):
    returned = study_run(script, lambda timesteps, returns: timesteps == end)
    assert returned == results("run")
    assert returned["global_step"] == saved_timesteps("run") == end
    assert returned["eval"]["deterministic"] == [2]


@one_of_each
@pytest.mark.parametrize("end", [32, 48])
def test_callback_that_raises_finds_the_run_saved(script, train, end):
    with pytest.raises(ZeroDivisionError):
        study_run(script, lambda timesteps, returns: 0 / (end - timesteps))
    assert saved_timesteps("run") == end
    train(resume="run", total_timesteps=72, eval_frequency=0)
    assert history("run") == [(timesteps, 2) for timesteps in (*range(16, end + 1, 16), 72)]


@only(sac)
def test_a_dozen_runs_leave_nothing_behind(script, spy):
    made = [
        spy(kind, "__init__", lambda arguments, _: weakref.ref(arguments[0]))
        for kind in (script.Agent, script.Replay, script.Environments)
    ]
    endings = [lambda *_: False, lambda *_: True, lambda *_: 1 / 0]

    def sweep(numbers):
        for number in numbers:
            with suppress(ZeroDivisionError):
                study_run(script, endings[number % 3], str(number), total_timesteps=18)
        held = set(threading.enumerate()), len(os.listdir("/dev/fd"))
        gc.collect()  # only now, as it would close a file that a run had left open
        return held

    threads, descriptors = sweep(range(3))  # libraries open some things once
    threads_after, descriptors_after = sweep(range(3, 12))
    assert threads_after <= threads and descriptors_after <= descriptors
    assert all(len(references) >= 12 for references in made)
    assert [x() for references in made for x in references if x() is not None] == []
