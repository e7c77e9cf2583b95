"""Many simulators for one learner: scale.py's measure `fleet`.

`python fleet.py PORT SECONDS...` is the crowd: a thread for each simulator, with its time a step.
"""

import http.client
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

STEP = 0.005  # seconds
# The learner has a core to itself, as it would with its simulators on other machines.
LEARNER = {max(os.sched_getaffinity(0))}
SIMULATORS = os.sched_getaffinity(0) - LEARNER or LEARNER
SOURCE = Path(__file__).parents[2] / "tests/Simulator.java"


def simulate(port: int, seconds: float) -> None:
    """Makes the calls that Simulator.java does, but with one reward a step."""
    learner = http.client.HTTPConnection("127.0.0.1", port)

    def post(route: str, **body: Any) -> dict[str, Any]:
        learner.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = learner.getresponse()
        reply = json.load(response)
        if response.status != 200:
            raise ConnectionError(reply)
        return reply

    while True:
        try:
            episode = post("/start_episode")
            for step in range(20):
                action = post("/get_action", **episode, observation=[step / 20])["action"]
                time.sleep(seconds)
                post("/log_returns", **episode, reward=action)
            post("/end_episode", **episode, observation=[1])
        except (ConnectionError, http.client.HTTPException):
            learner.close()
            time.sleep(0.1)


@contextmanager
def running(*command: Any) -> Iterator[Any]:
    with on_cores(SIMULATORS):
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def on_cores(cores: set[int]) -> Iterator[None]:
    """The threads and processes started inside stay on these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def train(
    port: int, places: int, timesteps: int, midway: Callable | None = None, **changes: Any
) -> tuple[float, dict[str, Any]]:
    """Rainbow's timesteps a second over the last two thirds of a run, and its results."""
    import rainbow  # here, so that the crowd's process does not load torch

    ticks, original = [], rainbow.Run.tick

    def tick(run: rainbow.Run, step: rainbow.Step) -> None:
        nonlocal midway
        original(run, step)
        if run.agent.timesteps > timesteps / 3:
            ticks.append((time.perf_counter(), run.agent.timesteps))
        if midway and run.agent.timesteps > timesteps / 2:
            midway()
            midway = None

    spaces = {
        "observation_space": {"type": "Box", "shape": [1]},
        "action_space": {"type": "Discrete", "n": 2},
    }
    settings: dict[str, Any] = dict(
        env_id="external_env:External-v0",
        env_kwargs=spaces | {"port": port, "timeout": 60},
        num_envs=places,
        total_timesteps=timesteps,
        learning_starts=200,
        # Sized to the task. At the defaults, the updates would set the pace, not the simulators.
        hidden_sizes=(32, 32),
        batch_size=32,
        train_frequency=16,
        gamma=0.9,
        n_step=3,
        v_min=0.0,  # every discounted return of this task lies between the two
        v_max=10.0,
        eval_episodes=0,
        device="cpu",
    )
    timed = patch.object(rainbow.Run, "tick", tick)
    with tempfile.TemporaryDirectory() as folder, timed, on_cores(LEARNER):
        results = rainbow.train(rainbow.Args(**settings | changes, run_dir=f"{folder}/run"))
    (start, first), (end, last) = ticks[0], ticks[-1]
    return (last - first) / (end - start), results


def java_fleet() -> dict[str, str]:
    port = free_port()
    with tempfile.TemporaryDirectory() as classes, ExitStack() as stack:
        subprocess.run(["javac", "-d", classes, SOURCE], check=True)
        # Under the full compiler, each JVM would keep a core busy for much of so short a run.
        light = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        command = ["java", *light, "-cp", classes, "Simulator", port, 120, round(1000 * STEP)]

        def launch() -> Any:
            return stack.enter_context(running(*command))

        def restart() -> None:
            first.kill()
            launch()

        first = launch()
        random_return = float(first.stdout.readline().split(":")[1])
        pairs = []
        for _ in range(3):
            one, _ = train(port, 1, 1200)
            with ExitStack() as others:
                for process in [others.enter_context(running(*command)) for _ in range(3)]:
                    process.stdout.readline()
                pairs.append((train(port, 4, 4800)[0], one))
        for _ in range(3):
            launch()
        _, results = train(port, 4, 4000, restart, eval_episodes=5)
    least, middle, most = sorted(four / one for four, one in pairs)
    four, one = map(statistics.median, zip(*pairs, strict=True))
    trained = statistics.mean(results["eval"]["deterministic"])
    return {
        "A small Rainbow's timesteps a second, 4 Java simulators of 5 ms a step against 1": (
            f"{middle:.1f}× ({least:.1f}–{most:.1f}), {four:.0f} against {one:.0f}"
        ),
        "Its return with one of the 4 killed and restarted, and a random policy's": (
            f"{trained:.1f}, {random_return:.1f}"
        ),
    }


def crowd_speed(seconds: list[float], timesteps: int) -> float:
    port = free_port()
    with running(sys.executable, __file__, port, *seconds):
        return train(port, len(seconds), timesteps)[0]


def fleet() -> dict[str, str]:
    rows = java_fleet() if shutil.which("javac") else {"Java simulators": "needs a JDK"}
    many = crowd_speed([STEP] * 64, 4000)
    fast, mixed = (crowd_speed([STEP] * 3 + slow, 1500) for slow in ([], [0.5]))
    return rows | {
        "Its timesteps a second, 64 Python simulators of 5 ms a step": f"{many:.0f}",
        "With 3 of them and one of 500 ms a step, against the 3 alone": (
            f"{mixed / fast:.2f}× ({mixed:.0f} against {fast:.0f})"
        ),
    }


if __name__ == "__main__":
    for word in sys.argv[2:]:
        threading.Thread(target=simulate, args=(int(sys.argv[1]), float(word))).start()
