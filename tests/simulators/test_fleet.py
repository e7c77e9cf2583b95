"""external_env.py alone, with several places, and with what real simulators send."""

import json
import queue
import socket
import sys
import time
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from hypothesis import given, settings
from hypothesis import strategies as st

import external_env
from external_env import ACTION_TAKEN, ExternalEnv
from simulator import JSON, Client, env_kwargs, until

DIALS = {"type": "MultiDiscrete", "nvec": [2, 3], "start": [0, -1]}
SWITCHES = {"type": "MultiBinary", "n": 2}
LEVER = {"type": "Box", "low": [0], "high": 0.1}


def make_fleet(places, **kwargs):
    envs = gym.make_vec("External-v0", places, "vector_entry_point", **env_kwargs(0) | kwargs)
    return gym.wrappers.vector.DictInfoToList(envs)


class Learner:
    """Steps a fleet, always with `action`. Read `steps` after the block."""

    def __init__(self, envs, action):
        self.envs, self.server, self.action = envs, envs.unwrapped.server, action
        self.steps, self.first_infos, self.clients = [], [], []

    def client(self):
        self.clients.append(Client(self.server.server_address[1]))
        return self.clients[-1]

    def learn(self):
        envs, space, seen = self.envs, self.envs.single_action_space, {}
        count = envs.num_envs
        actions = concatenate(space, [self.action] * count, create_empty_array(space, count))
        envs.reset()
        while True:
            observations, *rest = envs.step(actions)
            rows = zip(iterate(envs.observation_space, observations), *rest, strict=True)
            for place, (after, reward, terminated, truncated, info) in enumerate(rows):
                if "discard_step" in info and not truncated:
                    assert (reward, terminated) == (0, False)
                    continue
                if place in seen:
                    self.steps.append((seen[place], reward, after, terminated, info))
                else:
                    self.first_infos.append(info)
                    assert (reward, terminated, truncated) == (0, False, False)
                seen[place] = after
                if terminated or truncated:
                    del seen[place]

    def transitions(self):
        return [
            (before.item(), "lost")
            if "discard_step" in info
            else (before.item(), int(info.get(ACTION_TAKEN, -1)), reward, after.item(), terminal)
            for before, reward, after, terminal, info in self.steps
        ]


@contextmanager
def serving(places=1, action=0, **kwargs):
    fleet = Learner(make_fleet(places, **kwargs), action)
    with ThreadPoolExecutor() as pool:
        learner = pool.submit(fleet.learn)
        try:
            yield fleet
        finally:
            for closable in [fleet.envs] + [client.connection for client in fleet.clients]:
                closable.close()
    assert isinstance(learner.exception(), gym.error.ClosedEnvironmentError), learner.result()


@contextmanager
def by_hand(places, **kwargs):
    """A fleet for the test itself to step, a client for each place, and threads to call from."""
    with ThreadPoolExecutor(8) as pool, closing(make_fleet(places, timeout=10, **kwargs)) as envs:
        port = envs.unwrapped.server.server_address[1]
        envs.reset()
        yield envs, [Client(port) for _ in range(places)], pool


def begin(envs, client, pool, observation):
    """Starts an episode, and gives its place and the call that waits for its first action."""
    asking = pool.submit(lambda: (client.start(), client.ask(observation))[1])
    observations, *_, infos = envs.step(np.zeros(envs.num_envs, int))
    (place,) = (place for place, info in enumerate(infos) if "discard_step" not in info)
    assert observations[place].tolist() == observation
    return place, asking


# ---- As a vector environment ---------------------------------------------------------------------


def test_make_vec_gives_a_fleet_whose_empty_places_are_discarded():
    space = {"type": "Box", "low": 3, "high": 4, "shape": [2]}
    envs = gym.make_vec(
        "external_env:External-v0", 3, **env_kwargs(0) | {"observation_space": space}
    )
    with closing(envs):
        observations, infos = envs.reset(seed=1)
    assert envs.metadata["autoreset_mode"] is gym.vector.AutoresetMode.NEXT_STEP
    assert gym.spec("External-v0").kwargs == {"vectorization_mode": "vector_entry_point"}
    assert observations.shape == (3, 2) and observations in envs.observation_space
    assert infos["discard_step"].all() and infos["_discard_step"].all()
    assert envs.single_action_space == gym.spaces.Discrete(2) and envs.action_space.shape == (3,)


def test_busy_place_gets_its_first_action_and_holds_up_no_other():
    with by_hand(2, action_space={"type": "Discrete", "n": 9}) as (envs, (slow, fast), pool):
        slow_place, asking = begin(envs, slow, pool, [1])
        pool.submit(lambda: (fast.start(), [fast.ask([t]) for t in range(10, 14)]))
        for t, action in enumerate([5, 6, 7, 8], 10):
            observations, _, terminated, truncated, infos = envs.step(np.full(2, action))
            assert observations[1 - slow_place] == t and infos[slow_place] == {"discard_step": True}
            assert not (terminated | truncated).any()
        assert asking.result(10) == 5
        slow.pay(3)
        asking = pool.submit(slow.ask, [2])
        until(lambda: envs.unwrapped.server.places[slow_place].calls)
        observations, rewards, *_ = envs.step(np.full(2, 1))  # too early to answer that call
        assert (observations[slow_place], rewards[slow_place]) == (2, 3)
        pool.submit(lambda: (asking.result(), slow.end([3])))
        assert envs.step(np.full(2, 4))[2][slow_place] and asking.result() == 4


def test_infos_of_one_step_keep_their_own_types():
    sent = [{"cost": 1, "won": True, "_cost": 0}, {"cost": 2.5, "won": 0.5, "only": 2**70}]
    masks = [[1, 0, 0, 1, 1], [[0, 1], [1, 0, 0]]]
    with by_hand(2, action_space=DIALS) as (envs, clients, pool):
        server, actions = envs.unwrapped.server, np.zeros((2, 2), int)
        pool.map(lambda client: (client.start(), client.ask([0])), clients)
        until(lambda: len(server.episodes) == 2)
        while not all(place.decision for place in server.places):
            envs.step(actions)
        for place in server.places:  # so that both ends come in the same step
            envs.unwrapped.send(place, actions[0])
        until(lambda: not server.unanswered)
        for client, info, mask in zip(clients, sent, masks, strict=True):
            client = Client(server.server_address[1], client.episode)
            pool.submit(client.end, [1], info=info, action_mask=mask)
        until(lambda: all(place.calls for place in server.places))
        infos = envs.step(actions)[-1]
    del sent[0]["_cost"]
    expected = [info | {"action_mask": mask} for info, mask in zip(sent, masks, strict=True)]
    as_text = partial(json.dumps, sort_keys=True)  # in which 1, 1.0 and true differ
    assert set(map(as_text, infos)) == set(map(as_text, expected))


def test_learners_time_limit_counts_each_episodes_own_steps():
    with serving(2, max_episode_steps=2) as fleet:
        first, second = fleet.client(), fleet.client()
        for _ in range(2):
            first.start()
            second.start()
            for t in (0, 1):
                first.ask([t])
                second.ask([10 + t])
            with pytest.raises(ConnectionError, match="Errno 409"):
                first.ask([2])
            second.end([12])
    rows = [(t, -1, 0, t + 1, t == 11) for t in (0, 10, 1, 11)]
    assert fleet.transitions() == rows * 2 and len(fleet.first_infos) == 4


def test_reset_cuts_every_episode_but_not_a_start_that_waits():
    with by_hand(4) as (envs, (busy, queued, asking, new), pool):
        begin(envs, busy, pool, [1])
        begin(envs, queued, pool, [2])
        _, third = begin(envs, asking, pool, [3])
        until(lambda: len(envs.unwrapped.server.unanswered) == 1)
        second = pool.submit(Client(queued.connection.port, queued.episode).ask, [4])
        pool.submit(lambda: (new.start(), new.ask([5])))
        until(lambda: len(envs.unwrapped.server.unanswered) == 3)
        assert envs.reset(seed=0)[1] == [{"discard_step": True}] * 4
        observations, rewards, _, truncated, infos = envs.step(np.zeros(4, int))
        assert observations[[not info for info in infos]].tolist() == [[5]] and not truncated.any()
        assert [call.exception(10).args[0] for call in (second, third)] == [404, 409]
        with pytest.raises(ConnectionError, match="Errno 404"):
            busy.pay(1)


@pytest.mark.parametrize("evaluating", [False, True])
def test_start_prefers_a_silent_episodes_place_to_a_free_one_only_in_evaluation(evaluating):
    with by_hand(3) as (envs, (dead, other, heir), pool):
        if evaluating:
            envs.reset()
        place, asking = begin(envs, dead, pool, [1])
        begin(envs, other, pool, [2])  # too soon to take it
        until(lambda: len(envs.unwrapped.server.unanswered) == 1)
        envs.unwrapped.server.patience = 0
        pool.submit(lambda: (heir.start(), heir.ask([3])))
        until(lambda: len(envs.unwrapped.server.unanswered) == 2)
        _, _, _, truncated, infos = envs.step(np.zeros(3, int))
        assert truncated.tolist() == [evaluating and index == place for index in range(3)]
        assert infos[place] == {"discard_step": True}


# ---- Places --------------------------------------------------------------------------------------

KINDS = st.sampled_from(["start", "ask", "ask", "log", "log", "pay", "pay", "end", "bad"])


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), KINDS), min_size=25, max_size=70))
def test_any_order_of_calls_from_three_simulators_on_two_places(calls):
    expected, live = [], {}  # a plain model: each episode's unfinished step, the stalest first
    with serving(2) as fleet:
        clients = [fleet.client() for _ in range(3)]
        for client in clients:
            client.start()
            client.end([0])
        for value, (who, kind) in enumerate(calls):
            client, name = clients[who], clients[who].episode["episode_id"]
            arguments = {"pay": [value], "log": [[value], value % 2]}.get(kind, [[value]])
            if kind == "bad":
                with pytest.raises(ConnectionError, match="Errno 400"):
                    client.log([value], 2)
            elif kind == "start":
                if len(live) == 2:
                    step = live.pop(next(iter(live)))
                    expected += [(step[0], "lost")] if step else []
                fleet.server.patience = -1
                client.start()
                live[client.episode["episode_id"]] = None
            elif name not in live:
                with pytest.raises(ConnectionError, match="Errno 404"):
                    getattr(client, kind)(*arguments)
            else:
                reply, step = getattr(client, kind)(*arguments), live.pop(name)
                if kind == "pay":
                    live[name] = step and (*step[:2], step[2] + value)
                    continue
                expected += [(*step, value, kind == "end")] if step else []
                if kind != "end":
                    assert reply == ({} if kind == "log" else 0)
                    live[name] = (value, value % 2 if kind == "log" else -1, 0)
    assert Counter(fleet.transitions()) == Counter(expected)


def test_four_threads_that_share_pooled_connections_lose_no_episode():
    with serving(2) as fleet, ThreadPoolExecutor(4) as threads:
        fleet.server.patience = 60
        pool = queue.LifoQueue()  # Java takes the connection that came back last
        for _ in range(4):
            pool.put(fleet.client())

        def call(route, **fields):
            client = pool.get()
            try:
                return client.call(route, **fields)
            finally:
                pool.put(client)

        def play(number):
            episode = call("/start_episode")
            call("/get_action", **episode, observation=[number])
            time.sleep(0.01)  # the simulator's own step, while others borrow its connection
            call("/end_episode", **episode, observation=[number + 100])

        list(threads.map(play, range(40)))
    expected = [(number, -1, 0, number + 100, True) for number in range(40)]
    assert sorted(fleet.transitions()) == expected


def test_port_serves_one_environment():
    with closing(make_fleet(2)) as first:
        kwargs = env_kwargs(first.unwrapped.server.server_address[1])
        for make in (gym.make, gym.make_vec):
            with pytest.raises(gym.error.Error, match="A port serves one environment"):
                make("External-v0", **kwargs)
    gym.make("External-v0", **kwargs).close()


@pytest.mark.skipif(sys.platform != "linux", reason="imitates Windows with an option of Linux")
def test_second_server_is_refused_on_windows(monkeypatch):
    monkeypatch.setattr(socket, "SO_REUSEADDR", socket.SO_REUSEPORT)  # what it means there
    monkeypatch.setattr(external_env, "sys", SimpleNamespace(platform="win32", stderr=sys.stderr))
    with closing(make_fleet(1)) as first:
        port = first.unwrapped.server.server_address[1]
        with pytest.raises(gym.error.Error, match="A port serves one environment"):
            make_fleet(1, port=port).close()


def test_starts_wait_their_turn_and_one_that_hangs_up_loses_it():
    with serving() as fleet, ThreadPoolExecutor() as pool:
        fleet.server.patience = 60
        holder, dead, *waiting = (fleet.client() for _ in range(5))
        holder.start()
        dead.connection.request("POST", "/start_episode", b"{}", JSON)
        until(lambda: fleet.server.line)
        dead.connection.close()

        def play(number):
            waiting[number].start()
            waiting[number].ask([number])
            waiting[number].end([9])

        for number in range(3):
            pool.submit(play, number)
            until(lambda number=number: len(fleet.server.line) == number + 2)
        time.sleep(0.11)
        holder.end([9])
    assert fleet.transitions() == [(number, -1, 0, 9, True) for number in range(3)]


def test_one_too_many_is_told_of_num_envs(monkeypatch):
    monkeypatch.setattr(external_env, "LONGEST_WAIT", 0.1)
    with serving() as fleet:
        fleet.server.patience = 60
        fleet.client().start()
        with pytest.raises(ConnectionError, match=r"Errno 409.*--num-envs"):
            fleet.client().start()


def test_dead_simulator_holds_its_place_for_seconds_and_loses_one_step():
    with serving() as fleet:
        dead, heir = fleet.client(), fleet.client()
        dead.start()
        dead.ask([1])
        start = time.monotonic()
        dead.ask([2])
        heir.start()
        assert time.monotonic() - start > 2
    assert fleet.transitions() == [(1, -1, 0, 2, False), (2, "lost")]


def test_episode_that_waits_on_the_learner_is_not_given_up(monkeypatch):
    monkeypatch.setattr(external_env, "PATIENCE", 0.5)
    monkeypatch.setattr(external_env, "LONGEST_WAIT", 0.8)
    with ThreadPoolExecutor() as pool, closing(ExternalEnv(**env_kwargs(0))) as env:
        first, second = (Client(env.server.server_address[1]) for _ in range(2))
        pool.submit(lambda: (first.start(), first.ask([1])))
        env.reset()
        assert pool.submit(second.start).exception(10).args[0] == 409


def test_two_slow_simulators_on_one_place_both_finish_episodes(monkeypatch, capsys):
    monkeypatch.setattr(external_env, "PATIENCE", 0.05)
    errors = []

    def play(client, number):
        for _ in range(10):
            try:
                client.start()
                client.ask([number])
                time.sleep(0.4)
                return client.end([9])
            except ConnectionError as error:
                errors.append(str(error))

    with serving() as fleet, ThreadPoolExecutor() as pool:
        list(pool.map(play, [fleet.client(), fleet.client()], [1, 2]))
    assert {row[0] for row in fleet.transitions() if "lost" not in row} == {1, 2}
    assert errors and all("404" in error and "--num-envs" in error for error in errors)
    assert capsys.readouterr().err.count("--num-envs") == 1


def test_timeout_is_the_silence_of_the_whole_fleet():
    with ThreadPoolExecutor() as pool, closing(make_fleet(2, timeout=0.5)) as envs:
        client = Client(envs.unwrapped.server.server_address[1])
        envs.reset()
        step = pool.submit(envs.step, np.ones(2, int))
        client.start()
        for _ in range(15):
            client.pay(0)
            time.sleep(0.05)
        asking = pool.submit(client.ask, [1])
        step.result(10)
        time.sleep(0.6)  # a learner that is busy is no silence either
        start = time.monotonic()
        with pytest.raises(gym.error.Error, match="waited 0.5 s .* /get_action or /end_episode"):
            envs.step(np.ones(2, int))
        assert asking.result(10) == 1 and time.monotonic() - start >= 0.5


# ---- What real simulators send -------------------------------------------------------------------


def test_spaces_of_several_parts():
    space = {"type": "Dict", "spaces": {"dials": DIALS, "switches": SWITCHES, "lever": LEVER}}
    good = {"dials": [1, -1], "switches": [True, 0], "lever": [0.1]}
    sent = good | {"lever": np.float32([0.1]).tolist()}
    arrays = {name: np.array(part) for name, part in good.items()}
    with serving(2, arrays, observation_space=space, action_space=space) as fleet:
        (client := fleet.client()).start()
        assert client.ask(good | {"lever": [0.2]}) == sent  # an observation may overshoot
        for bad in ({"dials": [1, 2]}, {"switches": [2, 0]}, {"lever": [0.2]}, {"other": 1}):
            with pytest.raises(ConnectionError, match=r"Errno 400\] action"):
                client.log(good, good | bad)
        client.log(good, good)
        client.end(good)
    observation, *_, info = fleet.steps[1]
    for member in (observation, info[ACTION_TAKEN]):
        assert external_env.parse_space("", space).contains(member)
        assert [member[name].dtype for name in good] == [np.int64, np.int8, np.float32]


def test_masks_and_infos_reach_the_learner():
    flat, parts, nothing = [1, 0, 0, True, 1], [[0, 1], [1, 0, 0]], [0] * 5
    steering = {"discard_step": True, ACTION_TAKEN: 1, "action_mask": 1, "final_obs": 1}
    junk = {"name": "x", "list": [1], "nan": float("nan"), "huge": 10**400, "\ud800": 1}
    with serving(action=np.array([0, 0]), action_space=DIALS) as fleet:
        (client := fleet.client()).start()
        client.ask([0], action_mask=flat)
        for bad in ([1] * 4, [[1, 1, 1], [1, 1]], [1, 1, 0, 0, 0], "all"):
            with pytest.raises(ConnectionError, match=r"Errno 400\] action_mask"):
                client.ask([1], action_mask=bad)
        client.ask([1], action_mask=parts)
        client.end([2], action_mask=nothing, info={"cost": 2.5, "won": True} | steering | junk)
        client.start()
        client.ask([0])
        client.end([1], info={str(number): number for number in range(500)})
        client.start()
        client.ask([0], action_mask=flat)
        fleet.server.patience = -1
        client.start()
    assert fleet.first_infos[:2] == [{"action_mask": flat}, {}]
    assert [step[-1] for step in fleet.steps] == [
        {"action_mask": parts},
        {"action_mask": nothing, "cost": 2.5, "won": True},
        {str(number): number for number in range(100)},
        {"action_mask": flat, "discard_step": True},
    ]


@pytest.mark.parametrize(
    "observation",
    [[0] * 10_000 + ["x" * 20_000], [[]] * 100_000, [{}] * 100_000, ["ab"] * 100_000, [0] * 99_999],
    ids=["one long string", "lists", "objects", "strings", "too many numbers"],
)
def test_memory_is_of_the_order_of_the_body(observation):
    with serving(observation_space={"type": "Box", "shape": [10_001]}) as fleet:
        (client := fleet.client()).start()
        body = json.dumps(client.episode | {"observation": observation}).encode()
        tracemalloc.start()
        try:
            status, peak = client.send("/get_action", body)[0], tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert status == 400 and peak < 8 * len(body)


def test_picture_of_many_lists_is_accepted():
    space = {"type": "Box", "low": 0, "high": 255, "shape": [84, 84, 1], "dtype": "uint8"}
    picture = np.arange(84 * 84).astype(np.uint8).reshape(84, 84, 1)
    with serving(observation_space=space) as fleet:
        (client := fleet.client()).start()
        client.ask(picture)
        client.end(picture)
    assert np.array_equal(fleet.steps[0][0], picture)


def test_token(monkeypatch):
    monkeypatch.setenv("ONEFILE_RL_TOKEN", "sesame")
    with serving() as fleet:
        client = fleet.client()
        for wrong in (None, "Bearer", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            headers = JSON | ({"Authorization": wrong} if wrong else {})
            status, reply = client.send("/start_episode", b"{}", headers)
            assert status == 401 and "sesame" not in reply["error"]
        right = JSON | {"Authorization": "Bearer sesame"}
        assert client.send("/start_episode", b"{}", right)[0] == 200


@pytest.mark.parametrize(
    ("host", "token", "warns"),
    [("127.0.0.1", "", False), ("127.0.0.2", "", True), ("127.0.0.2", "sesame", False)],
)
def test_other_host_without_a_token_is_a_warning(host, token, warns, monkeypatch, capsys):
    try:
        socket.create_server((host, 0)).close()
    except OSError:
        pytest.skip(f"this system has no {host}")
    monkeypatch.setenv("ONEFILE_RL_TOKEN", token)
    ExternalEnv(**env_kwargs(0, host=host)).close()
    assert ("ONEFILE_RL_TOKEN" in capsys.readouterr().err) == warns


def test_connections_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(external_env, "MAX_CONNECTIONS", 2)
    with serving() as fleet, ExitStack() as idle:
        for _ in range(3):
            idle.enter_context(socket.create_connection(fleet.server.server_address))
        with pytest.raises(ConnectionError, match=r"Errno 503.*3 open connections"):
            fleet.client().start()
        idle.close()
        until(lambda: not fleet.server.connections)
        fleet.client().start()


def test_300_stalled_requests_time_out_and_a_simulator_gets_in(monkeypatch):
    monkeypatch.setattr(external_env, "LONGEST_STALL", 1)
    line = b"POST /start_episode HTTP/1.1\r\n"
    chunked = line + b"Transfer-Encoding: chunked\r\n\r\n"
    halves = [
        b"POST /sta",
        line + b"Content-",
        line + b"Content-Length: 2\r\n\r\n{",
        chunked + b"2\r\n{",
        chunked + b"2\r\n{}\r\n0\r\nChecksum",
    ]
    with serving() as fleet, ExitStack() as stack:
        stalled = []
        for half in halves * 60:
            connection = socket.create_connection(fleet.server.server_address, timeout=10)
            stalled.append(stack.enter_context(connection))
            connection.sendall(half)
        for connection in stalled:
            with suppress(ConnectionError):  # one past the limit may be reset
                while connection.recv(1024):
                    pass
        until(lambda: not fleet.server.connections)
        fleet.client().start()


def test_connection_that_is_idle_or_waits_for_its_answer_does_not_time_out(monkeypatch):
    monkeypatch.setattr(external_env, "LONGEST_STALL", 0.5)
    with by_hand(2) as (envs, (idle, waiting), pool):
        begin(envs, idle, pool, [1])
        _, asking = begin(envs, waiting, pool, [2])
        time.sleep(1)
        idle.pay(1)  # http.client raises if the server has closed its connection
        pool.submit(lambda: (asking.result(), waiting.end([3])))
        assert envs.step(np.ones(2, int))[2].any()
        assert asking.result() == 1
