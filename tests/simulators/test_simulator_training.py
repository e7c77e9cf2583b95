"""The scripts, trained through external_env.py."""

import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import dqn
import external_env
import ppo_discrete
import ppo_recurrent
import rainbow
import sac
from harness import (
    PPOS,
    ROOT,
    charts,
    checkpoint,
    flags,
    is_discrete,
    one_of_each,
    only,
    settings,
    stored,
)
from simulator import Client, env_kwargs, free_port, simulating


def external(script, kwargs=None, **changes):
    """A free port, and the settings of a run of a fraction of a second on it, in the folder `a`."""
    port = free_port()
    kwargs = env_kwargs(port, is_discrete(script), timeout=20) | (kwargs or {})
    task = dict(env_id="external_env:External-v0", env_kwargs=kwargs)
    short = dict(total_timesteps=36, run_dir="a") | (dict(num_steps=6) if script in PPOS else {})
    return port, settings(script, **task, **short | changes)


def rows(steps):
    return [(x.observation.item(), x.reward, x.next_observation.item(), x.done) for x in steps]


@contextmanager
def crowd(port, *plays):
    with ExitStack() as stack:
        for play in plays:
            stack.enter_context(simulating(port, play))
        yield


def three_steps(client, **last):
    client.start()
    for t in range(3):
        client.ask([t])
        client.pay(0.5)
        client.pay(1.5)
    client.end([3], **last)


THREE_STEPS = [(0, 2, 1, False), (1, 2, 2, False), (2, 2, 3, True)]

# ---- One simulator -------------------------------------------------------------------------------


def test_trains_and_evaluates_and_a_restart_loses_one_step(script, train, monkeypatch):
    monkeypatch.setattr(external_env, "PATIENCE", 0.3)
    port, given = external(script, eval_episodes=2)
    restarted = []

    def crash_once(client):
        if not restarted:
            client.start()
            client.end([7])  # before any action
            client.start()
            client.ask([10])
            client.pay(2)
            client.ask([11])
            client.pay(99)
            restarted.append(True)
        three_steps(client)

    with simulating(port, crash_once):
        run = train(**given)
        again = script.evaluate(script.Args(evaluate="a"))
    assert rows(run.added) == [(10, 2, 11, False), *THREE_STEPS * 20][:36]
    assert run.results["updates"] > 0
    assert run.results["eval"] == again == {"deterministic": [6, 6], "stochastic": [6, 6]}


@only(dqn)
@pytest.mark.parametrize(
    ("kwargs", "changes", "cause"),
    [
        ({}, dict(eval_frequency=5, eval_episodes=1), "A port serves one environment"),
        ({"action_space": {"type": "Discrete"}}, {}, 'Bad "action_space" in --env-kwargs'),
        ({"observation_space": {"type": "Box"}}, {}, 'Bad "observation_space".*give a "shape"'),
    ],
)
def test_bad_setting_is_named_before_anything_is_saved(script, main, kwargs, changes, cause):
    with pytest.raises(gym.error.Error, match=cause):
        main(**external(script, kwargs, **changes)[1])
    assert not list(Path().rglob("*.pt"))


@only(dqn)
def test_fleet_in_worker_processes_is_refused(script, train):
    with pytest.raises(script.RunError, match="vector environment already"):
        train(**external(script, num_envs=2)[1], workers=True)


@one_of_each
@pytest.mark.parametrize("num_envs", [1, 2])
def test_silent_simulator_is_named_and_the_run_saved(script, main, num_envs):
    port, given = external(script, {"timeout": 0.7}, num_envs=num_envs)
    played = []

    def once(client):
        if played:
            raise ConnectionError
        three_steps(client)
        played.append(True)

    cause = "learner waited 0.7 s for the simulator to call /start_episode"
    with simulating(port, once), pytest.raises(gym.error.Error, match=cause):
        main(**given)
    assert checkpoint("a")["attributes"]["timesteps"] == 3


@one_of_each
def test_run_that_no_simulator_joined_can_be_started_again(script, train):
    port, given = external(script, {"timeout": 0.1})
    with pytest.raises(gym.error.Error, match='raise "timeout"'):
        train(**given)
    with simulating(port, three_steps):
        run = train(**given | {"env_kwargs": given["env_kwargs"] | {"timeout": 20}})
    assert rows(run.added) == THREE_STEPS * 12


def test_lone_copies_and_ctrl_c_while_waiting(monkeypatch):
    for name in ("dqn.py", "external_env.py"):
        shutil.copy(ROOT / name, ".")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    port, given = external(dqn, num_envs=2)
    command = [sys.executable, "dqn.py", *flags(given)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Waiting for the simulator" in line for line in process.stderr)
            three_steps(client := Client(port))
            client.start()  # answered only once the last step is stored
            process.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):  # it waits for the step to end
                process.wait(1)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=15)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and checkpoint("a")["attributes"]["timesteps"] == 3


@only(dqn)
def test_docstring_client(train):
    code = re.search(r"```python\n(.*?)```", external_env.__doc__, re.S)
    four = {"observation_space": {"type": "Box", "shape": [4]}}
    port, given = external(dqn, four, eval_episodes=2)
    command = [sys.executable, "-c", code[1].replace("9900", str(port))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        try:
            run = train(**given)
        finally:
            client.kill()
        assert "Traceback" not in client.stderr.read()
    assert min(run.results["eval"]["stochastic"]) >= 8  # no CartPole episode is shorter


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK, 17 or newer, on the PATH")
@only(dqn)
def test_java_simulator_is_trained_to_beat_a_random_policy(train):
    short = dict(total_timesteps=1000, learning_starts=100, train_frequency=1, batch_size=32)
    quick = dict(hidden_sizes=(32, 32), learning_rate=3e-3, gamma=0.8, target_network_frequency=25)
    quick |= dict(layer_norm=False)  # with it, so short a run is too near the mark
    port, given = external(dqn, {"timeout": 120}, **short, **quick, eval_episodes=5)
    command = ["java", "-XX:TieredStopAtLevel=1", ROOT / "tests/Simulator.java", str(port), "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as simulator:
        try:
            random_return = float(simulator.stdout.readline().split(":")[1])
            run = train(**given)
            assert simulator.wait(60) == 0
        finally:
            simulator.kill()
    assert np.mean(run.results["eval"]["deterministic"]) > 1.4 * random_return


# ---- A fleet -------------------------------------------------------------------------------------


def test_episodes_are_kept_apart_and_one_simulator_vanishes(script, train, spy):
    """Simulator k sees 100 k + t and earns k a step. The third vanishes after 2 whole steps."""
    own = dict(num_steps=42) if script in PPOS else dict(n_step=3) if script is rainbow else {}
    port, given = external(script, num_envs=3, total_timesteps=42, gamma=0.5, **own)
    taken = spy(script.Rollout, "take", lambda _, steps: steps) if script in PPOS else []
    finished, together, sent = {1: 0, 2: 0, 3: 0}, threading.Barrier(2, timeout=20), {1: [], 2: []}

    def play(k, client):
        if finished[k] == 5:
            raise ConnectionError
        client.start()
        for t in range(4):
            action = client.ask([100 * k + t])
            if (k, t) == (3, 2):
                finished[k] = 5
                raise ConnectionError
            if k != 3:
                sent[k].append(action)
                together.wait()  # so that their steps interleave
            client.pay(k)
        client.end([100 * k + 4])
        finished[k] += 1

    with crowd(port, *(partial(play, k) for k in finished)):
        run = train(**given)
    assert finished == {1: 5, 2: 5, 3: 5} and run.results["global_step"] == len(run.added) == 42
    for k, times in ((1, [0, 1, 2, 3] * 5), (2, [0, 1, 2, 3] * 5), (3, [0, 1])):
        its = [step for step in run.added if step.reward == k]
        assert rows(its) == [(100 * k + t, k, 100 * k + t + 1, t == 3) for t in times]
        assert all(a.done or a.env == b.env for a, b in pairwise(its))
        if k != 3:  # what is learned from is what the simulator was told to do
            kept = np.ravel([step.action for step in its])
            kept = kept if is_discrete(script) else 2.5 + 2.5 * kept.clip(-1, 1)
            np.testing.assert_allclose(kept, np.ravel(sent[k]), atol=1e-5)
    if script in PPOS:  # a value is bootstrapped from the row below, which must be what came next
        (steps,) = taken
        below = steps.observations[1:][steps.valid[:-1]]
        assert (below == steps.observations[steps.valid] + 1).all() and len(below) == 42
    if script is rainbow:  # an n-step window holds one simulator's steps
        before, _, rewards, _, after = map(np.ravel, stored(run))
        (k, t), gamma = np.divmod(before, 100), given["gamma"]
        steps = np.minimum(3, 4 - t)
        assert len(before) > 8 and (after == before + steps).all()
        np.testing.assert_allclose(rewards, k * (1 - gamma**steps) / (1 - gamma), rtol=1e-4)


@only(dqn, ppo_discrete)
def test_late_simulator_takes_a_dead_ones_place(script, train, monkeypatch):
    monkeypatch.setattr(external_env, "PATIENCE", 0.3)
    port, given = external(script, num_envs=2)
    dead = []

    def die(client):
        if client not in dead:
            client.start()
            client.ask([50])
            client.pay(99)
            dead.append(client)
        raise ConnectionError

    def join_late(client):
        if len(dead) < 2:
            raise ConnectionError
        three_steps(client)

    with crowd(port, die, die, join_late):
        run = train(**given)
    assert rows(run.added) == THREE_STEPS * 12


@only(sac, ppo_discrete)
def test_evaluation_ends_however_many_call_and_infos_are_charted(script, train):
    port, given = external(script, num_envs=3, eval_episodes=4)
    with crowd(port, *[partial(three_steps, info={"cost": 2.5, "is_success": True})] * 5):
        run = train(**given)
    assert run.results["eval"] == {"deterministic": [6] * 4, "stochastic": [6] * 4}
    logged = charts("a")
    assert set(logged["info/cost"]) == {2.5} and set(logged["info/is_success"]) == {1}


@only(dqn)
def test_evaluation_replaces_the_episode_of_a_simulator_that_vanishes(train, spy, monkeypatch):
    monkeypatch.setattr(external_env, "PATIENCE", 0.3)
    port, given = external(dqn, num_envs=3, eval_episodes=2)
    resets, vanished = spy(external_env.Fleet, "reset"), threading.Event()
    deadline = time.monotonic() + 20

    def vanish(client):
        if len(resets) > 1 and not vanished.is_set():
            client.start()
            client.ask([0])
            client.pay(99)
            vanished.set()
        raise ConnectionError

    def go_on(client):
        if (len(resets) > 1 and not vanished.is_set()) or time.monotonic() > deadline:
            raise ConnectionError
        three_steps(client)

    with crowd(port, vanish, go_on):
        run = train(**given)
    assert vanished.is_set() and run.results["eval"] == {
        "deterministic": [6, 6],
        "stochastic": [6, 6],
    }


@only(dqn)
def test_learners_time_limit_on_a_fleet(script, train):
    port, given = external(script, {"max_episode_steps": 2}, num_envs=2, eval_episodes=1)
    with crowd(port, three_steps, three_steps):
        run = train(**given)
    assert run.results["eval"]["deterministic"] == [4]
    assert set(rows(run.added)) == {(0, 2, 1, False), (1, 2, 2, True)}
    assert not any(step.terminated for step in run.added)


@only(ppo_discrete, ppo_recurrent, dqn, rainbow)
def test_each_simulator_keeps_to_its_own_mask(script, train):
    port, given = external(script, num_envs=3, action_masks=True, eval_episodes=2)
    pairs = []

    def play(k, client):
        client.start()
        for t in range(3):
            allowed = (k + t) % 2
            pairs.append((allowed, client.ask([t], action_mask=[1 - allowed, allowed])))
        client.end([3])

    with crowd(port, partial(play, 0), partial(play, 1)):
        train(**given)
    assert len(pairs) > 36 and set(pairs) == {(0, 0), (1, 1)}


# ---- Actions that are not the agent's ------------------------------------------------------------


@only(sac, dqn, rainbow)
def test_best_actions_are_learnt_from_logged_random_ones(script, train):
    quick = dict(total_timesteps=200, batch_size=32, hidden_sizes=(32, 32))
    often = dict(learning_rate=5e-3, train_frequency=1)
    quick |= dict(policy_lr=5e-3, q_lr=5e-3) if script is sac else often
    port, given = external(script, num_envs=1 + (script is dqn), **quick)
    rng, calls = np.random.default_rng(0), []

    def play(client):
        client.start()
        cue = int(rng.integers(2))
        if is_discrete(script):
            client.log([cue], action := int(rng.integers(2)))
            client.pay(float(action == cue))
        else:  # of 0 to 5, the best are 1 and 4
            client.log([cue], [action := rng.uniform(0, 5)])
            client.pay(-abs(action - 1 - 3 * cue))
        client.end([cue])
        calls.append(cue)

    with simulating(port, play):
        run = train(**given)
    assert len(calls) == run.results["global_step"] == 200
    policy = script.load_policy("a")
    best = np.ravel([policy(np.float32([cue])) for cue in (0, 1)])
    np.testing.assert_allclose(best, [0, 1] if is_discrete(script) else [1, 4], atol=0.9)


@only(*PPOS)
@pytest.mark.parametrize("num_envs", [1, 2])
def test_ppo_refuses_logged_actions(script, refusal, num_envs):
    port, given = external(script, num_envs=num_envs)

    def play(client):
        client.start()
        client.log([0], 1 if is_discrete(script) else [1.234])
        client.end([1])

    with simulating(port, play):
        assert "PPO cannot learn from logged actions" in refusal(**given)
