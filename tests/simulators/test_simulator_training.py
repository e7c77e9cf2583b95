"""The scripts, trained through external_env.py."""

import copy
import json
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
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dqn
import external_env
import ppo_continuous
import ppo_discrete
import rainbow
import sac
from harness import transitions_in
from simulator import Client, env_kwargs, free_port, simulating

ROOT = Path(__file__).parents[2]
PPOS, REPLAYS = (ppo_continuous, ppo_discrete), (sac, dqn, rainbow)


def on(*scripts):
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.__name__)


def is_discrete(script):
    return script not in (ppo_continuous, sac)


def small(script, **changes):
    """The settings of a run of a fraction of a second, in the folder `a`."""
    own = dict(learning_starts=16, batch_size=8, buffer_size=2000)
    if script in PPOS:
        own = dict(num_steps=6, num_minibatches=2, update_epochs=1)
    base = dict(total_timesteps=36, num_envs=1, hidden_sizes=(8, 8), eval_episodes=0, device="cpu")
    return base | own | {"run_dir": "a"} | changes


def external(script, kwargs=None, **changes):
    port = free_port()
    kwargs = env_kwargs(port, is_discrete(script), timeout=20) | (kwargs or {})
    return port, small(script, env_id="external_env:External-v0", env_kwargs=kwargs, **changes)


def train(script, settings):
    return script.train(script.Args(**settings))


def command_line(settings):
    for name, value in settings.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            words = [json.dumps(value)] if isinstance(value, dict) else np.ravel(value)
            yield from map(str, words)


def saved_step():
    return torch.load("a/checkpoint.pt", weights_only=True)["global_step"]


@pytest.fixture
def message(script, monkeypatch):
    """What the command line says as it fails."""

    def call(settings):
        monkeypatch.setattr(sys, "argv", ["script", *command_line(settings)])
        with pytest.raises(SystemExit) as stop:
            script.main()
        assert stop.value.code.startswith("error: ") and len(stop.value.code.splitlines()) <= 2
        return stop.value.code

    return call


@pytest.fixture
def added(script, monkeypatch):
    """Each transition that the script keeps to learn from."""
    kind, steps = script.Rollout if script in PPOS else script.Replay, []
    add = kind.add

    def watched(self, step, *more):
        steps.extend(transitions_in(step))
        return add(self, step, *more)

    monkeypatch.setattr(kind, "add", watched)
    return steps


def results_of(monkeypatch, kind, name):
    method, results = getattr(kind, name), []

    def watched(*arguments, **keywords):
        result = method(*arguments, **keywords)
        results.append(copy.deepcopy(result))
        return result

    monkeypatch.setattr(kind, name, watched)
    return results


def rows(steps):
    return [(x.observation.item(), x.reward, x.next_observation.item(), x.ended) for x in steps]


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


@on(*PPOS, *REPLAYS)
def test_trains_and_evaluates_and_a_restart_loses_one_step(script, added, monkeypatch):
    monkeypatch.setattr(external_env, "PATIENCE", 0.3)
    port, settings = external(script, eval_episodes=2)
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
        results = train(script, settings)
        again = script.evaluate(script.Args(evaluate="a"))
    assert len(added) >= 35 and rows(added) == [(10, 2, 11, False), *THREE_STEPS * 20][: len(added)]
    assert added[1].first and results["updates"] > 0
    assert results["eval"] == again == {"deterministic": [6, 6], "stochastic": [6, 6]}


@on(dqn)
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(eval_frequency=5, eval_episodes=1), "A port serves one environment"),
        (dict(num_envs=2, eval_frequency=5, eval_episodes=1), "A port serves one environment"),
        (dict(num_envs=2, async_envs=True), "--async-envs"),
    ],
)
def test_port_clash_is_a_message(script, message, changes, cause):
    assert cause in message(external(script, **changes)[1])


@on(dqn, ppo_continuous)
@pytest.mark.parametrize("num_envs", [1, 2])
def test_silent_simulator_is_named_and_the_run_saved(script, message, num_envs):
    port, settings = external(script, {"timeout": 0.7}, num_envs=num_envs)
    played = []

    def once(client):
        if played:
            raise ConnectionError
        three_steps(client)
        played.append(True)

    with simulating(port, once):
        assert "learner waited 0.7 s for the simulator to call /start_episode" in message(settings)
    assert saved_step() == 3


def test_lone_copies_and_ctrl_c_while_waiting(monkeypatch):
    for name in ("dqn.py", "external_env.py"):
        shutil.copy(ROOT / name, ".")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    port, settings = external(dqn, num_envs=2)
    command = [sys.executable, "dqn.py", *command_line(settings)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Waiting for the simulator" in line for line in process.stderr)
            three_steps(client := Client(port))
            client.start()  # answered only once the last step is stored
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=15)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and saved_step() == 3


def test_docstring_client():
    code = re.search(r"```python\n(.*?)```", external_env.__doc__, re.S)
    four = {"observation_space": {"type": "Box", "shape": [4]}}
    port, settings = external(dqn, four, eval_episodes=2)
    command = [sys.executable, "-c", code[1].replace("9900", str(port))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        try:
            results = train(dqn, settings)
        finally:
            client.kill()
        assert "Traceback" not in client.stderr.read()
    assert min(results["eval"]["stochastic"]) >= 8  # no CartPole episode is shorter


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK, 17 or newer, on the PATH")
def test_java_simulator_is_trained_to_beat_a_random_policy():
    short = dict(total_timesteps=1000, learning_starts=100, train_frequency=1, batch_size=32)
    quick = dict(hidden_sizes=(32, 32), learning_rate=3e-3, gamma=0.8, target_network_frequency=25)
    quick |= dict(layer_norm=False)  # with it, so short a run is too near the mark
    port, settings = external(dqn, {"timeout": 120}, **short, **quick, eval_episodes=5)
    command = ["java", "-XX:TieredStopAtLevel=1", ROOT / "tests/Simulator.java", str(port), "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as simulator:
        try:
            random_return = float(simulator.stdout.readline().split(":")[1])
            results = train(dqn, settings)
            assert simulator.wait(60) == 0
        finally:
            simulator.kill()
    assert np.mean(results["eval"]["deterministic"]) > 1.4 * random_return


# ---- A fleet -------------------------------------------------------------------------------------


@on(*PPOS, *REPLAYS)
def test_episodes_are_kept_apart_and_one_simulator_vanishes(script, added, monkeypatch):
    """Simulator k sees 100 k + t and earns k a step. The third vanishes after 2 whole steps."""
    own = dict(num_steps=42) if script in PPOS else dict(n_step=3) if script is rainbow else {}
    port, settings = external(script, num_envs=3, total_timesteps=42, gamma=0.5, **own)
    taken = results_of(monkeypatch, script.Rollout, "take") if script in PPOS else []
    drawn = results_of(monkeypatch, script.Replay, "transitions") if script is rainbow else []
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
        results = train(script, settings)
    assert finished == {1: 5, 2: 5, 3: 5} and results["global_step"] == len(added) == 42
    for k, times in ((1, [0, 1, 2, 3] * 5), (2, [0, 1, 2, 3] * 5), (3, [0, 1])):
        its = [step for step in added if step.reward == k]
        assert rows(its) == [(100 * k + t, k, 100 * k + t + 1, t == 3) for t in times]
        assert [step.first for step in its] == [t == 0 for t in times]
        assert all(b.first or a.env == b.env for a, b in pairwise(its))
        if k != 3:  # what is learned from is what the simulator was told to do
            kept = np.ravel([step.action for step in its])
            kept = kept if is_discrete(script) else 2.5 + 2.5 * kept.clip(-1, 1)
            np.testing.assert_allclose(kept, np.ravel(sent[k]), atol=1e-5)
    if script in PPOS:  # an episode starts exactly where a row does not follow its place's last
        (batch,) = taken
        names = ("observations", "next_observations", "first")
        before, after, first = (batch[x].transpose(0, 1)[batch["valid"].T] for x in names)
        follows = before[1:, 0] == after[:-1, 0]
        assert torch.equal(~first[1:], follows) and follows.sum() == 31
    if script is rainbow:  # an n-step window holds one simulator's steps
        names = ("observations", "rewards", "next_observations")
        before, rewards, after = (np.concatenate([x[name] for x in drawn], None) for name in names)
        (k, t), gamma = np.divmod(before, 100), settings["gamma"]
        steps = np.minimum(3, 4 - t)
        assert len(before) > 8 and (after == before + steps).all()
        np.testing.assert_allclose(rewards, k * (1 - gamma**steps) / (1 - gamma), rtol=1e-4)


@on(dqn, ppo_discrete)
def test_late_simulator_takes_a_dead_ones_place(script, added, monkeypatch):
    monkeypatch.setattr(external_env, "PATIENCE", 0.3)
    port, settings = external(script, num_envs=2)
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
        train(script, settings)
    assert len(added) >= 34 and rows(added) == (THREE_STEPS * 20)[: len(added)]


@on(sac, ppo_discrete)
def test_evaluation_ends_however_many_call_and_infos_are_charted(script):
    port, settings = external(script, num_envs=3, eval_episodes=4)
    with crowd(port, *[partial(three_steps, info={"cost": 2.5, "is_success": True})] * 5):
        results = train(script, settings)
    assert results["eval"] == {"deterministic": [6] * 4, "stochastic": [6] * 4}
    events = EventAccumulator("a").Reload()
    for name, value in (("info/cost", 2.5), ("info/is_success", 1)):
        assert {point.value for point in events.Scalars(name)} == {value}


def test_evaluation_replaces_the_episode_of_a_simulator_that_vanishes(monkeypatch):
    monkeypatch.setattr(external_env, "PATIENCE", 0.3)
    port, settings = external(dqn, num_envs=3, eval_episodes=2)
    resets, vanished = results_of(monkeypatch, external_env.Fleet, "reset"), threading.Event()
    deadline = time.monotonic() + 20

    def vanish(client):
        if len(resets) == 2 and not vanished.is_set():
            client.start()
            client.ask([0])
            client.pay(99)
            vanished.set()
        raise ConnectionError

    def go_on(client):
        if (len(resets) == 2 and not vanished.is_set()) or time.monotonic() > deadline:
            raise ConnectionError
        three_steps(client)

    with crowd(port, vanish, go_on):
        results = train(dqn, settings)
    assert vanished.is_set() and results["eval"] == {"deterministic": [6, 6], "stochastic": [6, 6]}


@on(dqn)
def test_learners_time_limit_on_a_fleet(script, added):
    port, settings = external(script, {"max_episode_steps": 2}, num_envs=2, eval_episodes=1)
    with crowd(port, three_steps, three_steps):
        assert train(script, settings)["eval"]["deterministic"] == [4]
    assert set(rows(added)) == {(0, 2, 1, False), (1, 2, 2, True)}
    assert not any(step.terminated for step in added)


@on(ppo_discrete, dqn, rainbow)
def test_each_simulator_keeps_to_its_own_mask(script):
    port, settings = external(script, num_envs=3, action_masks=True, eval_episodes=2)
    pairs = []

    def play(k, client):
        client.start()
        for t in range(3):
            allowed = (k + t) % 2
            pairs.append((allowed, client.ask([t], action_mask=[1 - allowed, allowed])))
        client.end([3])

    with crowd(port, partial(play, 0), partial(play, 1)):
        train(script, settings)
    assert len(pairs) > 36 and set(pairs) == {(0, 0), (1, 1)}


# ---- Actions that are not the agent's ------------------------------------------------------------


@on(*REPLAYS)
def test_best_actions_are_learnt_from_logged_random_ones(script):
    quick = dict(total_timesteps=200, batch_size=32, hidden_sizes=(32, 32))
    often = dict(learning_rate=5e-3, train_frequency=1)
    quick |= dict(policy_lr=5e-3, q_lr=5e-3) if script is sac else often
    port, settings = external(script, num_envs=1 + (script is dqn), **quick)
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
        results = train(script, settings)
    assert len(calls) == results["global_step"] == 200
    policy = script.load_policy("a")
    best = np.ravel([policy(np.float32([cue])) for cue in (0, 1)])
    np.testing.assert_allclose(best, [0, 1] if is_discrete(script) else [1, 4], atol=0.9)


@on(*PPOS)
@pytest.mark.parametrize("num_envs", [1, 2])
def test_ppo_refuses_logged_actions(script, message, num_envs):
    port, settings = external(script, num_envs=num_envs)

    def play(client):
        client.start()
        client.log([0], 1 if is_discrete(script) else [1.234])
        client.end([1])

    with simulating(port, play):
        assert re.search("PPO.*action_taken", message(settings))


class Filtered(gym.Env):
    """A safety filter, which takes the action `instead`, or else the one that it is given."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, discrete, overrides):
        box = gym.spaces.Box(np.float32([0, 10]), np.float32([1, 20]))
        self.action_space = gym.spaces.Discrete(3, start=-1) if discrete else box
        self.instead = (1 if discrete else [0.25, 20]) if overrides else None

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([1]), 0.0, True, False, {"action_taken": self.instead or action}


def train_filtered(script, overrides):
    make_env = partial(Filtered, is_discrete(script), overrides)
    settings = small(script, num_envs=2, run_dir=str(overrides))
    return script.train(script.Args(**settings), make_env=make_env)


@on(*REPLAYS)
def test_action_taken_is_stored_in_the_agents_units(script, added):
    train_filtered(script, True)
    actions = np.array([step.action for step in added])
    assert len(actions) == 36 and (actions == (2 if is_discrete(script) else [-0.5, 1])).all()


@on(*PPOS)
def test_ppo_takes_only_its_own_action_as_action_taken(script):
    assert train_filtered(script, False)["global_step"] == 36
    with pytest.raises(script.RunError, match=r'info\["action_taken"\]'):
        train_filtered(script, True)
