"""onefile-rl-workers steps each environment in a process of its own."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest

import dqn
import ppo_continuous
from harness import (
    ROOT,
    finish,
    flags,
    one_of_each,
    one_step,
    only,
    results,
    settings,
    start,
    stored,
)
from untidy import GlobalDice, Sight, habit
from workers import Launcher, Locking, Rendered


@one_of_each
def test_workers_draw_their_own_global_random_numbers(script, train):
    def draws(seed):
        run = train(**habit(script, GlobalDice), num_envs=3, workers=True, seed=seed)
        numpys, pythons, processes = np.transpose([step.observation for step in run.added[:3]])
        assert len(set(processes)) == 3
        return [*numpys, *pythons]

    first = draws(1)
    assert draws(1) == first
    assert len({*first, *draws(2)}) == 12


@only(dqn)
def test_resumed_workers_do_not_repeat_their_global_random_numbers(script, train):
    first = train(**habit(script, GlobalDice), workers=True, total_timesteps=6)
    run = train(resume=first.folder, total_timesteps=12)
    numpys = stored(run)[0][:, 0].tolist()
    assert len(set(numpys)) == len(numpys) == 12


@only(dqn)
def test_workers_floats_are_never_cast_to_bytes(script, train):
    with pytest.raises(TypeError, match="uint8"):
        train(**habit(script, Sight, sight="floats as bytes"), num_envs=2, workers=True)


@one_of_each
def test_worker_may_start_a_process(script, train):
    run = train(**habit(script, Launcher, lengths=[9]), num_envs=2, workers=True)
    assert run.results["updates"] > 0


@only(ppo_continuous)
def test_workers_give_large_images_beside_two_threads(script, tmp_path):
    workers = dict(num_envs=2, threads=2, run_dir=tmp_path)
    words = flags(settings(script, **habit(script, Rendered), **workers, **one_step(script, 8)))
    tool = ["-m", "onefile_rl.workers", script.__file__]
    finish(start(*tool, *words, cwd=ROOT / "tests/envs"))  # apart, as it might hang
    assert results(tmp_path)["updates"] > 0


@one_of_each
def test_every_environment_is_closed_after_an_exception_from_on_evaluation(script, train):
    workers = dict(num_envs=2, workers=True, eval_episodes=1, eval_frequency=10)
    with pytest.raises(ZeroDivisionError):
        train(**habit(script, Locking), **workers, on_evaluation=lambda *_: 1 / 0)
    assert not list(Path().glob("*.open")) and len(list(Path().glob("*.closed"))) >= 3
    assert not multiprocessing.active_children()
