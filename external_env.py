"""A gymnasium environment for simulators that run their own loops and call in over HTTP.

    python dqn.py --env-id external_env:External-v0 --env-kwargs '{"port": 9900,
        "observation_space": {"type": "Box", "low": -1, "high": 1, "shape": [4]},
        "action_space": {"type": "Discrete", "n": 2}}'

A Box takes "low" and "high" as numbers or lists; observations may leave them out. The other types
are MultiDiscrete ("nvec"), MultiBinary ("n") and Dict ("spaces", a description for each name).
After "timeout" seconds (default 600) with no call from any simulator, the run is saved and stops
with an error. While the learner waits, it takes a second Ctrl-C to save the run and stop.
"max_episode_steps" is a time limit on the learner's side.

The server listens on 127.0.0.1 unless "host" is given. Whoever can reach the port can feed the run,
unless the learner's environment variable ONEFILE_RL_TOKEN is set: a call then needs the header
"Authorization: Bearer <token>", or gets status 401. Nothing is encrypted.

A simulator POSTs application/json, of at most 4 MiB:

    /start_episode   {}                                            ->  {"episode_id": "..."}
    /get_action      {episode_id, observation}                     ->  {"action": ...}
    /log_action      {episode_id, observation, action}             ->  {}
    /log_returns     {episode_id, reward}                          ->  {}
    /end_episode     {episode_id, observation[, truncated, info]}  ->  {}

- /log_action says that the simulator took an action of its own, and mixes freely with /get_action.
  dqn, rainbow and sac learn from that action, which reaches them as
  info["onefile_rl/action_taken"]. PPO refuses any logged action, and its run stops.
- Send "truncated": true (default false) when a time limit ended the episode.
- "info" is an object. Its first 100 numbers and booleans are charted. The rest is ignored, and so
  is a name that starts with an underscore.
- Any observation may come with an "action_mask", for --action-masks: 1 or true for each allowed
  action. For an action in several parts, send one flat list or a list for each part.

A bad call gets a 4xx reply whose "error" names the cause, and training goes on. Past 256 open
connections and one more for each place (see below), a new one gets status 503. A connection that
stalls for 10 s in the middle of a request is closed. One that is idle between calls, or waits for
its answer, stays open. Any call may come on any connection. The route names are those of RLlib's
PolicyClient; its pickled format is not supported.

One timestep is one /get_action or /log_action, for epsilon, the target period and the budget alike,
and its reward is the sum of those logged after it. Start, action, 12 rewards of 0.5, action, 12
rewards of 1, end: that is 2 timesteps, with rewards 6 and 12. A reward logged before an episode's
first action belongs to no timestep, and is dropped.

--num-envs N gives the port N places, each of which holds one episode at a time. Simulators may come
and go, and each keeps its own pace. There is no --eval-frequency, nor workers. --evaluate serves
a trained policy.

With no place free, /start_episode waits its turn, and gets status 409 after 20 s. To make room, an
episode that has been silent for 2 s is given up, and loses only its unfinished step. Should it call
after all, it gets status 404, the learner prints a warning, and the silence allowed grows to twice
what that one took. The last evaluation waits for each episode that it scores, so there a silent one
is given up even with a place free. To leave an episode early and free its place at once, send
/end_episode with "truncated": true.

The learner cuts an episode short at its own time limit, and every episode when an evaluation
begins: the next call gets status 409 or 404. When the run ends, a call gets status 410 or a closed
connection. This client rides out all of them by starting a new episode (tests/Simulator.java is a
whole example in Java):

```python
import http.client, json, time
import gymnasium as gym

learner, game = http.client.HTTPConnection("127.0.0.1", 9900), gym.make("CartPole-v1")


def post(route, **body):
    learner.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
    response = learner.getresponse()
    reply = json.load(response)
    if response.status != 200:  # after these four, start again; the rest are our own faults
        raise (ConnectionError if response.status in (404, 409, 410, 503) else ValueError)(reply)
    return reply


last_episode = time.time()
while time.time() - last_episode < 60:  # after a minute without a learner, the run is over
    try:
        episode = post("/start_episode")
        observation, terminated, truncated = game.reset()[0], False, False
        while not (terminated or truncated):
            action = post("/get_action", **episode, observation=observation.tolist())["action"]
            observation, reward, terminated, truncated, _ = game.step(action)
            post("/log_returns", **episode, reward=reward)
        post("/end_episode", **episode, observation=observation.tolist(), truncated=not terminated)
        last_episode = time.time()
    except (ConnectionError, http.client.HTTPException):
        learner.close()
        time.sleep(0.2)
```

A script always gets a Fleet, the vector environment that `gym.make_vec` gives, even for one place.
For other learners, `gym.make` gives one place as a plain environment (ExternalEnv). Server threads
check calls and add up rewards. Every other call waits until `reset` or `step` takes it, so a fast
simulator cannot run ahead.
"""

import copy
import hmac
import http.client
import io
import json
import math
import os
import queue
import reprlib
import socket
import socketserver
import sys
import threading
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from itertools import chain, islice
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

MAX_BODY_BYTES = 4 * 2**20
MAX_CONNECTIONS = 256  # and one more for each place
MAX_INFO_NUMBERS = 100
PATIENCE = 2.0  # seconds of silence after which an episode may lose its place, at first
LONGEST_WAIT = 20.0  # seconds, for a place
LONGEST_STALL = 10.0  # seconds, in the middle of a request
TOKEN_VARIABLE = "ONEFILE_RL_TOKEN"
LARGEST = float(np.finfo(np.float32).max)  # learners work in float32
ROUTES = {  # each route's required fields
    "/start_episode": set(),
    "/get_action": {"episode_id", "observation"},
    "/log_action": {"episode_id", "observation", "action"},
    "/log_returns": {"episode_id", "reward"},
    "/end_episode": {"episode_id", "observation"},
}
OPTIONAL = {
    "/get_action": {"action_mask"},
    "/log_action": {"action_mask"},
    "/end_episode": {"action_mask", "truncated", "info"},
}
ACTION_TAKEN = "onefile_rl/action_taken"
DISCARD = {"discard_step": True}
Outcome = tuple[Any, float, bool, bool, dict[str, Any]]  # of one place's step

# ---- The environments ----------------------------------------------------------------------------


class Fleet(gym.vector.VectorEnv):
    """`num_envs` places on one port. `step` returns as soon as any of them has news.

    A place with none, because it is empty or its simulator is busy, gives info["discard_step"] and
    no ending. Only the first action for an observation is sent. If a new episode takes the place in
    the middle of a step, that step is lost: it gives info["discard_step"], and is truncated.
    After /log_action, the action is ignored, and the simulator's is info[ACTION_TAKEN].
    """

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        observation_space: dict[str, Any] | None = None,
        action_space: dict[str, Any] | None = None,
        port: int = 9900,
        host: str = "127.0.0.1",
        timeout: float = 600,
        max_episode_steps: int | None = None,
    ) -> None:
        self.single_observation_space = parse_space("observation_space", observation_space)
        self.single_action_space = parse_space("action_space", action_space)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise gym.error.Error(
                f'"timeout" must be a number of seconds above 0, not {timeout!r}.'
            )
        limit = None if max_episode_steps == -1 else max_episode_steps  # as gym.make reads it
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise gym.error.Error(f'"max_episode_steps" must be an integer above 0, not {limit!r}.')
        self.num_envs, self.timeout, self.limit = num_envs, timeout, limit or math.inf
        self.was_reset = False
        self.single_observation_space.seed(0)
        self.no_news = (self.single_observation_space.sample(), 0.0, False, False, DISCARD)
        try:
            both = (self.single_observation_space, self.single_action_space)
            self.server = Server((host, port), num_envs, *both)
        except (OSError, OverflowError, TypeError) as error:
            raise gym.error.Error(
                f"Cannot listen on {host}, port {port!r}: {error}. A port serves one environment: "
                'use no --eval-frequency, and a "port" that no other run has.'
            ) from error
        self.url = f"http://{host}:{self.server.server_address[1]}"

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict]:
        """Empty every place. The first observation of each new episode comes from `step`."""
        self.cut_all()
        observations, *_, infos = self.batch({})
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        each_action = iterate(self.action_space, actions)
        for place, action in zip(self.server.places, each_action, strict=True):
            self.send(place, action)
        return self.batch(self.wait())

    def batch(self, news: dict["Place", Outcome]) -> tuple:
        rows = [news.get(place, self.no_news) for place in self.server.places]
        observations, rewards, terminated, truncated, each_info = zip(*rows, strict=True)
        infos: dict[str, np.ndarray] = {}
        for index, info in enumerate(each_info):
            for name, value in info.items():
                if name not in infos:  # objects, as `_add_info` would cast all to the first's type
                    infos[name] = np.full(self.num_envs, None)
                    infos[f"_{name}"] = np.zeros(self.num_envs, bool)
                infos[name][index], infos[f"_{name}"][index] = value, True
        space = self.single_observation_space
        empty: Any = create_empty_array(space, self.num_envs)
        stacked = concatenate(space, observations, empty)
        return stacked, np.array(rewards), np.array(terminated), np.array(truncated), infos

    def send(self, place: "Place", action: Any) -> None:
        if (call := place.decision) and not call.answered:
            call.answer(200, **({"action": plain(action)} if call.route == "/get_action" else {}))

    def wait(self) -> dict["Place", Outcome]:
        """The news of each place that has any, once one has."""
        server, start = self.server, time.monotonic()
        while not server.closed:
            while not server.bell.empty():
                server.bell.get()
            if news := {place: new for place in server.places if (new := self.listen(place))}:
                return news
            if min(time.monotonic() - start, server.silence()) >= self.timeout:
                expected = "/get_action or /end_episode" if server.episodes else "/start_episode"
                raise gym.error.Error(
                    f"The learner waited {self.timeout:g} s for the simulator to call {expected} "
                    f'at {self.url}. If it is only slow, raise "timeout" in --env-kwargs.'
                )
            # Short waits: a Ctrl-C that lands on a server thread does not wake the main one.
            with suppress(queue.Empty):
                server.bell.get(timeout=0.1)
        raise gym.error.ClosedEnvironmentError(f"The port at {self.url} has been closed.")

    def listen(self, place: "Place") -> Outcome | None:
        """Take a place's calls until one gives a first observation, or a step's outcome."""
        while place.calls:
            if place.decision and place.calls[0].route == "/start_episode":
                lost, place.decision = place.decision, None  # the start stays, for after a reset
                observation = copy.deepcopy(lost.body["observation"])
                return observation, 0.0, False, True, lost.info() | DISCARD
            call = place.calls.popleft()
            if call.route == "/start_episode":
                place.playing, place.steps = call.body["episode_id"], 0
                call.answer(200, episode_id=place.playing)
            elif call.body["episode_id"] != place.playing:  # it was cut while this call waited
                call.answer(404, error=UNKNOWN)
            elif place.decision:
                return self.complete(place, place.decision, call)
            elif call.route == "/end_episode":  # before any action, so it has no timestep
                call.answer(200)
            else:
                place.decision = call
                return call.body["observation"], 0.0, False, False, call.info()
        return None

    def complete(self, place: "Place", decision: "Call", call: "Call") -> Outcome:
        """The step from a decision to the call after it."""
        place.decision, place.steps, info = call, place.steps + 1, call.info()
        if decision.route == "/log_action":
            info[ACTION_TAKEN] = decision.body["action"]
        terminated = call.route == "/end_episode" and not call.body.get("truncated")
        truncated = call.body.get("truncated", False) or place.steps >= self.limit
        if call.route == "/end_episode":
            call.answer(200)
        if terminated or truncated:
            self.cut(place)
        return call.body["observation"], call.reward, terminated, truncated, info

    def cut(self, place: "Place") -> None:
        self.server.release(place.playing)
        if place.decision and not place.decision.answered:
            place.decision.answer(409, error="the learner ended this episode: call /start_episode")
        place.playing = place.decision = None

    def cut_all(self) -> None:
        if not self.was_reset:
            print(f"Waiting for the simulator at {self.url}", file=sys.stderr)
        # A later reset begins an evaluation, which would wait for ever on a vanished simulator.
        self.server.silent_first, self.was_reset = self.was_reset, True
        for place in self.server.places:
            self.cut(place)

    def close_extras(self, **kwargs: Any) -> None:
        self.server.close()


class ExternalEnv(gym.Env):
    """A Fleet of one place, whose `reset` and `step` wait for their own outcome."""

    # The registration's `vectorization_mode` is meant for make_vec, but gym.make hands it on.
    def __init__(self, *args: Any, vectorization_mode: str | None = None, **kwargs: Any) -> None:
        self.fleet = Fleet(1, *args, **kwargs)
        self.observation_space = self.fleet.single_observation_space
        self.action_space = self.fleet.single_action_space
        self.server, self.place = self.fleet.server, self.fleet.server.places[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.fleet.cut_all()
        observation, *_, info = self.fleet.wait()[self.place]
        return observation, info

    def step(self, action: Any) -> Outcome:
        if not self.place.decision:
            raise gym.error.ResetNeeded("No call is waiting for an action: reset first.")
        self.fleet.send(self.place, action)
        return self.fleet.wait()[self.place]

    def close(self) -> None:
        self.fleet.close()


def plain(value: Any) -> Any:
    """Arrays as lists, which JSON can hold."""
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    return np.asarray(value).tolist()


def parse_space(name: str, description: Any) -> gym.Space:
    try:
        arguments = dict(description or {})
        kind = arguments.pop("type", None)
        if kind in ("Discrete", "MultiDiscrete", "MultiBinary"):
            return getattr(spaces, kind)(**arguments)
        if kind == "Dict":
            if arguments.keys() != {"spaces"} or not (parts := dict(arguments["spaces"])):
                raise ValueError('a Dict takes "spaces", a description for each name')
            return spaces.Dict({key: parse_space(name, part) for key, part in parts.items()})
        if kind != "Box":
            raise ValueError(
                'expected an object whose "type" is "Box", "Discrete", "MultiDiscrete", '
                '"MultiBinary" or "Dict"'
            )
        if name == "action_space" and not {"low", "high"} <= arguments.keys():
            raise ValueError('actions need "low" and "high"')
        return parse_box(**arguments)
    except (AssertionError, TypeError, ValueError) as error:
        raise gym.error.Error(f'Bad "{name}" in --env-kwargs, {description}: {error}') from error


def parse_box(
    low: Any = None, high: Any = None, shape: Any = None, dtype: str = "float32"
) -> spaces.Box:
    low, high = np.array(low, float), np.array(high, float)  # JSON's null, an open end, becomes NaN
    if shape is None and not (shape := np.broadcast_shapes(low.shape, high.shape)):
        raise ValueError('give a "shape", or bounds as lists')
    low = np.broadcast_to(np.where(np.isnan(low), -np.inf, low), shape)
    high = np.broadcast_to(np.where(np.isnan(high), np.inf, high), shape)
    kind = np.dtype(dtype).type
    if not issubclass(kind, np.floating) and not np.isfinite([low, high]).all():
        raise ValueError(f'{dtype} needs "low" and "high"')
    return spaces.Box(low.astype(kind), high.astype(kind), dtype=kind)


# ---- Checking a call -----------------------------------------------------------------------------


class Refusal(Exception):
    def __init__(self, status: int, cause: str) -> None:
        self.status, self.cause = status, cause


def parse_body(
    route: str, raw: bytes, observation_space: gym.Space, action_space: gym.Space | None = None
) -> dict[str, Any]:
    # An empty list takes 3 bytes to send and 64 to hold, so these are counted before parsing.
    room = 4096 + count_marks(observation_space) + count_marks(action_space)
    if sum(map(raw.count, b'[{"')) > room:
        raise Refusal(400, "malformed JSON: far more lists and strings than the spaces' shapes")
    try:
        body = json.loads(raw or b"{}")
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"malformed JSON: {error}") from error
    if not isinstance(body, dict):
        raise Refusal(400, "the body must be a JSON object")
    # Many serialisers write an unset field as null.
    body = {name: value for name, value in body.items() if value is not None}
    if missing := ROUTES[route] - body.keys():
        raise Refusal(400, f"{route} needs {', '.join(sorted(missing))}")
    # Not ignored, because a misspelt "truncated" would turn a time limit into an ending.
    if unknown := body.keys() - ROUTES[route] - OPTIONAL.get(route, set()):
        raise Refusal(400, f"{route} takes no {reprlib.repr(sorted(unknown))}")
    if not isinstance(body.get("truncated", False), bool):
        raise Refusal(400, "truncated must be true or false")
    reward = body.get("reward", 0.0)
    if not (isinstance(reward, float) and abs(reward) <= LARGEST):  # most calls need no numpy
        body["reward"] = float(parse_numbers("reward", reward, ()))
    if "observation" in body:
        body["observation"] = parse_observation(body["observation"], observation_space)
    if "action" in body and action_space is not None:
        body["action"] = parse_member("action", body["action"], action_space)
    if "action_mask" in body:
        is_terminal = route == "/end_episode" and not body.get("truncated")
        check_mask(body["action_mask"], action_space, is_terminal)
    if "info" in body:
        body["info"] = parse_info(body["info"])
    return body


def count_marks(space: gym.Space | None) -> int:
    """The opening brackets and the quotes in a member of this space, as JSON."""
    if isinstance(space, spaces.Dict):
        return 1 + sum(2 + count_marks(part) for part in space.values())
    shape = getattr(space, "shape", None) or ()
    return sum(math.prod(shape[:depth]) for depth in range(len(shape)))


def parse_numbers(name: str, value: Any, shape: tuple[int, ...] | None) -> np.ndarray:
    # Checked before numpy sees it, which would pad every number to the length of any string.
    items, found = [plain(value) if isinstance(value, np.ndarray | np.generic) else value], []
    while (kinds := set(map(type, items))) & {list, tuple}:
        if kinds - {list, tuple} or len(set(map(len, items))) > 1:
            raise Refusal(400, f"{name} has an uneven shape, not {shape}")
        found.append(len(items[0]))
        items = items[0] if len(items) == 1 else list(chain.from_iterable(items))
    if kinds <= {bool, int, float}:
        if tuple(found) != shape:
            raise Refusal(400, f"{name} has shape {tuple(found)}, not {shape}")
        array = np.array(items).reshape(found)
        if array.dtype.kind in "biuf" and (np.abs(array) <= LARGEST).all():
            return array
    raise Refusal(400, f"{name} must be finite numbers, not {reprlib.repr(value)}")


def parse_observation(value: Any, space: gym.Space) -> Any:
    # Real simulators overshoot their stated bounds a little, so floats need only be finite.
    return parse_member("observation", value, space, may_overshoot=True)


def parse_member(name: str, value: Any, space: gym.Space, may_overshoot: bool = False) -> Any:
    if isinstance(space, spaces.Dict):
        if not isinstance(value, dict) or value.keys() != set(space.keys()):
            raise Refusal(400, f"{name} must be an object with the keys {list(space.keys())}")
        return {
            key: parse_member(f"{name}.{key}", value[key], part, may_overshoot)
            for key, part in space.items()
        }
    array = parse_numbers(name, value, space.shape)
    with np.errstate(all="ignore"):
        cast = array.astype(space.dtype)
    if cast.dtype.kind == "f":
        fits = np.isfinite(cast).all() and (may_overshoot or space.contains(cast))
    else:
        fits = np.array_equal(cast, array) and space.contains(cast)
    if not fits:
        raise Refusal(400, f"{name} {reprlib.repr(value)} is not in {space}")
    return cast


def check_mask(mask: Any, space: gym.Space | None, is_terminal: bool) -> None:
    if isinstance(space, spaces.Discrete):
        sizes = [int(space.n)]
    elif isinstance(space, spaces.MultiDiscrete):
        sizes = space.nvec.ravel().tolist()
    elif isinstance(space, spaces.MultiBinary):
        sizes = [2] * math.prod(space.shape)
    else:
        raise Refusal(400, f"action_mask needs discrete actions, not {space}")
    if isinstance(mask, list) and len(mask) == len(sizes) and isinstance(mask[0], list):
        parts = [parse_numbers("action_mask", x, (n,)) for x, n in zip(mask, sizes, strict=True)]
    else:
        parts = np.split(parse_numbers("action_mask", mask, (sum(sizes),)), np.cumsum(sizes)[:-1])
    if not all(((part == 0) | (part == 1)).all() for part in parts):
        raise Refusal(400, f"action_mask must be 0s and 1s, not {reprlib.repr(mask)}")
    if not (is_terminal or all(part.any() for part in parts)):
        raise Refusal(400, "action_mask allows no action, and this is not a terminal state")


def parse_info(info: Any) -> dict[str, float]:
    """What can be charted, less the keys that would steer the learner."""
    if not isinstance(info, dict):
        raise Refusal(400, "info must be a JSON object")
    numbers = (
        (name, value)
        for name, value in info.items()
        if isinstance(value, int | float) and abs(value) <= LARGEST
        if len(name) <= 200 and name.isprintable()
        if not name.startswith("_")  # in a vector environment's infos, these are the masks
        if name not in ("discard_step", ACTION_TAKEN, "action_mask", "final_obs")
    )
    return dict(islice(numbers, MAX_INFO_NUMBERS))


# ---- Places: which of them takes which call ------------------------------------------------------

GONE = (410, {"error": "the learner has closed this environment"})
UNKNOWN = "unknown or finished episode_id: call /start_episode"
CROWDED = "there are more simulators than places, so raise --num-envs"
DISPLACED = "lost its place to a new one: if simulators outnumber the places, raise --num-envs"


@dataclass(eq=False)
class Place:
    calls: "deque[Call]" = field(default_factory=deque)  # for the learner to take
    episode_id: str | None = None  # None while it is free
    answered: float = 0.0  # when its latest call was
    reward: float = 0.0  # logged since its latest decision
    # The learner's side, which lags by the calls that it has not taken.
    playing: str | None = None  # an episode's id
    decision: "Call | None" = None  # that episode's latest /get_action or /log_action
    steps: int = 0


@dataclass(eq=False)
class Call:
    route: str
    body: dict[str, Any]
    replies: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)
    connection: socket.socket | None = None
    place: Place | None = None
    reward: float = 0.0  # of the step that this call completes
    arrived: float = field(default_factory=time.monotonic)
    answered: bool = False

    def answer(self, status: int, **reply: Any) -> None:
        self.answered = True
        self.replies.put((status, reply))

    def info(self) -> dict[str, Any]:
        mask = {"action_mask": self.body["action_mask"]} if "action_mask" in self.body else {}
        return self.body.get("info", {}) | mask


class Places:
    """Hands each call to its episode's place. Methods named with an underscore need the lock."""

    def __init__(self, count: int) -> None:
        self.lock, self.closed = threading.Lock(), False
        self.places = [Place() for _ in range(count)]
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # wakes the learner
        self.episodes: dict[str, Place] = {}
        self.unanswered: set[Call] = set()  # at most one for a connection
        self.line: deque[Call] = deque()  # the starts that wait for a place
        self.given_up: dict[str, float] = {}  # when each such episode was last answered
        self.patience, self.answered, self.warned = PATIENCE, 0.0, False
        self.silent_first = False  # whether a start takes a silent episode's place over a free one

    def submit(self, call: Call) -> tuple[int, dict[str, Any]]:
        with self.lock:
            if self.closed:
                return GONE
            self.unanswered.add(call)
            if call.route == "/start_episode":
                self.line.append(call)
            else:
                self._route(call)
            self._serve_line()
        reply = call.replies.get()
        with self.lock:
            self.answered = time.monotonic()
            self.unanswered.remove(call)
            if call.place:
                call.place.answered = self.answered
        return reply

    def silence(self) -> float:
        """Seconds without a call. A simulator that waits for its answer is not silent."""
        return 0.0 if self.unanswered else time.monotonic() - self.answered

    def release(self, episode_id: str | None) -> None:
        if episode_id:
            with self.lock:
                self._release(episode_id)

    def _release(self, episode_id: str) -> None:
        if place := self.episodes.pop(episode_id, None):
            place.episode_id = None

    def _hand_over(self, call: Call, place: Place) -> None:
        call.place = place
        if call.route != "/log_returns":
            call.reward, place.reward = place.reward, 0.0
            place.calls.append(call)
            self.bell.put(None)
        elif abs(place.reward + call.body["reward"]) > LARGEST:
            call.answer(400, error="this step's sum of rewards would not be finite in float32")
        else:  # no need to wake the learner
            place.reward += call.body["reward"]
            call.answer(200)

    def _route(self, call: Call) -> None:
        episode_id = call.body["episode_id"]
        if not isinstance(episode_id, str):
            call.answer(404, error=UNKNOWN)
        elif episode_id in self.episodes:
            self._hand_over(call, self.episodes[episode_id])
            if call.route == "/end_episode":
                self._release(episode_id)
        elif episode_id in self.given_up:  # so it was only slow
            self.patience = max(self.patience, 2 * (call.arrived - self.given_up.pop(episode_id)))
            if not self.warned:
                print(f"warning: a live simulator's episode {DISPLACED}.", file=sys.stderr)
                self.warned = True
            call.answer(404, error=f"this episode_id {DISPLACED}")
        else:
            call.answer(404, error=UNKNOWN)

    def _serve_line(self) -> None:
        """Give places to the starts that wait, first come, first served."""
        while self.line:
            call, place = self.line[0], self._vacancy()
            waited = time.monotonic() - call.arrived
            if place is None and waited < LONGEST_WAIT:
                return
            self.line.popleft()
            # One that died in the line would hold the place until it too was given up.
            if place is None or (waited > 0.1 and has_hung_up(call.connection)):
                call.answer(409, error=f"no place came free in {waited:.0f} s: {CROWDED}")
                continue
            if place.episode_id:
                self.given_up[place.episode_id] = place.answered
                self._release(place.episode_id)
                if len(self.given_up) > 1024:  # most never call back
                    del self.given_up[next(iter(self.given_up))]
            place.episode_id = call.body["episode_id"] = uuid.uuid4().hex
            self.episodes[place.episode_id] = place
            self._hand_over(call, place)

    def _vacancy(self) -> Place | None:
        """A free place, or else one whose episode may be given up: the longest idle of either."""
        free = [place for place in self.places if not place.episode_id]
        served = {call.place for call in self.unanswered}  # these wait on the learner
        idle = [place for place in self.episodes.values() if place not in served]
        silent = [place for place in idle if time.monotonic() - place.answered > self.patience]
        if self.silent_first:
            found = silent or free
        else:
            found = free or silent
        return min(found, key=lambda place: place.answered, default=None)

    def _turn_away(self) -> None:
        self.closed = True
        self.line.clear()
        for call in self.unanswered:
            call.replies.put(GONE)
        self.bell.put(None)


def has_hung_up(connection: socket.socket | None) -> bool:
    if connection is None:
        return False
    connection.setblocking(False)
    try:
        return not connection.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    finally:
        connection.setblocking(True)


# ---- HTTP ----------------------------------------------------------------------------------------


class Server(Places, socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS  # a fleet connects all at once

    def __init__(
        self,
        address: tuple[str, int],
        places: int,
        observation_space: gym.Space,
        action_space: gym.Space | None = None,
    ) -> None:
        Places.__init__(self, places)
        # SO_REUSEADDR lets one run follow straight on another.
        # Windows allows that anyway, and there the option lets two servers share a port.
        self.allow_reuse_address = sys.platform != "win32"
        socketserver.ThreadingTCPServer.__init__(self, address, Handler)
        self.observation_space, self.action_space = observation_space, action_space
        self.connections: set[socket.socket] = set()
        self.refused: deque[socket.socket] = deque()
        self.token = os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip())
        if not self.token and self.server_address[0] != "127.0.0.1":
            print(
                f"warning: whoever can reach {address[0] or 'this machine'} can feed this run. "
                f"Set {TOKEN_VARIABLE} to ask simulators for a token.",
                file=sys.stderr,
            )
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def service_actions(self) -> None:
        """`serve_forever` calls this every 20 ms, which is how a silence is noticed."""
        with self.lock:
            self._serve_line()

    def process_request(self, request: Any, client_address: Any) -> None:
        if len(self.connections) < (limit := MAX_CONNECTIONS + len(self.places)):
            self.connections.add(request)
            request.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a machine may vanish
            return super().process_request(request, client_address)
        body = json.dumps({"error": f"the limit of {limit} open connections is reached"})
        head = "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\n"
        head += f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        with suppress(OSError):
            request.sendall((head + body).encode())
            request.shutdown(socket.SHUT_WR)
        self.refused.append(request)  # closing it now would reset it, and lose the reply
        if len(self.refused) > 16:
            self.refused.popleft().close()

    def close_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().close_request(request)

    def close(self) -> None:
        with self.lock:
            if self.closed:
                return
            self._turn_away()
        self.shutdown()
        self.server_close()
        for request in self.refused:
            request.close()


class Handler(BaseHTTPRequestHandler):
    server: Server
    rfile: io.BufferedReader
    protocol_version = "HTTP/1.1"  # keep-alive
    # A reply sent in two pieces under Nagle's algorithm would wait 40 ms for a delayed ACK.
    disable_nagle_algorithm, wbufsize = True, -1

    def handle_one_request(self) -> None:
        # A slow simulator may take any time to begin its next request.
        self.connection.settimeout(None)
        self.rfile.peek(1)
        # Half a request must not hold one of the connections for ever.
        self.connection.settimeout(LONGEST_STALL)
        super().handle_one_request()

    def do_POST(self) -> None:
        try:
            self.check_token()
            raw = self.read_body()
        except Refusal as refusal:
            return self.send_error(refusal.status, refusal.cause)
        try:
            if self.path not in ROUTES:
                raise Refusal(404, f"unknown route {self.path}: use {', '.join(ROUTES)}")
            # A browser sends JSON to another site only after a preflight, which is never granted.
            if self.headers.get_content_type() != "application/json":
                raise Refusal(415, "Content-Type must be application/json")
            if "Origin" in self.headers:
                raise Refusal(403, "calls from a web page, with an Origin header, are refused")
            body = parse_body(
                self.path, raw, self.server.observation_space, self.server.action_space
            )
        except Refusal as refusal:
            return self.reply(refusal.status, {"error": refusal.cause})
        status, reply = self.server.submit(Call(self.path, body, connection=self.connection))
        self.reply(status, reply, close=status == 410)

    def check_token(self) -> None:
        if self.server.token:
            scheme, _, token = self.headers.get("Authorization", "").partition(" ")
            sent = token.encode("latin-1").strip()  # undoes http.server's decoding
            if scheme.lower() != "bearer" or not hmac.compare_digest(sent, self.server.token):
                raise Refusal(401, f"send Authorization: Bearer and the learner's {TOKEN_VARIABLE}")

    def read_body(self) -> bytes:
        if sys.platform == "linux":  # a client may hold back its body until the headers are ACKed
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.read(self.headers.get("Content-Length", "0"), 10, MAX_BODY_BYTES)
        body = bytearray()  # .NET sends JSON in chunks, which http.server does not join
        while chunk := self.read(
            self.rfile.readline(99).split(b";")[0], 16, MAX_BODY_BYTES - len(body)
        ):
            body += chunk
            self.rfile.readline(2)
        try:
            http.client.parse_headers(self.rfile)  # or a trailer would pass for the next request
        except http.client.HTTPException as error:
            raise Refusal(400, f"bad trailer: {error}") from error
        return bytes(body)

    def read(self, length: str | bytes, base: int, room: int) -> bytes:
        size = -1
        with suppress(ValueError):
            size = int(length, base)
        if size > room:
            raise Refusal(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
        if size < 0 or len(data := self.rfile.read(size)) < size:
            raise Refusal(400, "the body does not have its stated length")
        return data

    def reply(self, status: int, content: dict[str, Any], close: bool = False) -> None:
        body = json.dumps(content).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status == 401:
            self.send_header("WWW-Authenticate", "Bearer")
        if close:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)
        self.wfile.flush()

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """Refuse a request that was not read to its end, and so spoils its connection."""
        if code == 501:
            code, message = 405, "only POST is served"
        self.reply(code if code < 500 else 400, {"error": message or "bad request"}, close=True)
        # Closing on unread data resets the connection, and the client would never see the reply.
        self.connection.shutdown(socket.SHUT_WR)
        self.connection.settimeout(1)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and self.connection.recv(2**16):
            pass

    def handle_expect_100(self) -> bool:
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def handle(self) -> None:
        with suppress(OSError):  # a simulator may vanish at any moment
            super().handle()

    def finish(self) -> None:
        with suppress(OSError):
            super().finish()

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each call would bury the learner's own."""


gym.register(
    "External-v0",
    entry_point=f"{__name__}:ExternalEnv",
    vector_entry_point=f"{__name__}:Fleet",
    kwargs={"vectorization_mode": "vector_entry_point"},  # several ExternalEnvs cannot share a port
)
