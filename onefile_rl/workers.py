"""Trains with a script, and steps each environment in a process of its own.

    onefile-rl-workers ppo_continuous.py --env-id my_env:Slow-v0 --num-envs 16

It pays where a step takes a millisecond or more. The script is a path, or the name of an installed
one, and the flags after it are its own. The run is an ordinary one: it resumes and evaluates with
or without this tool. From Python:

    with in_workers(ppo_continuous):
        ppo_continuous.train(args)

Before the workers start, two environments are built and closed in the first process.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from .launch import main_of


@contextmanager
def in_workers(script: Any) -> Iterator[None]:
    """While this lasts, each environment that the script builds is in a worker process."""
    plain = script.Environments

    class Environments(plain):  # type: ignore[misc, valid-type]
        def __init__(self, args: Any, make: Any, stack: ExitStack) -> None:
            make = make or partial(script.make_env, args)
            super().__init__(args, partial(Workers, script, make, args.num_envs), stack)

    script.Environments = Environments
    try:
        yield
    finally:
        script.Environments = plain


class Workers(AsyncVectorEnv):
    def __init__(self, script: Any, make: Callable, count: int) -> None:
        first = make()
        first.close()
        script.require(
            not isinstance(first, VectorEnv),
            "This task is a vector environment already: train without onefile-rl-workers.",
        )
        self.spec = first.spec  # for its time limit
        self.wrappers = str(first)
        build = partial(Worker, make, script.Single, script.seed_process)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # with more, a forked worker would hang in torch
        try:
            # Shared memory would cast observations in silence, and a daemon can start no process.
            super().__init__([build] * count, shared_memory=False, daemon=False)
        finally:
            torch.set_num_threads(threads)

    def __repr__(self) -> str:
        return f"<Workers{self.wrappers}>"  # a script looks here for a wrapper that it refuses

    def close_extras(self, timeout: Any = 5, terminate: bool = False) -> None:
        try:
            super().close_extras(timeout, terminate)
        finally:
            for process in self.processes:  # if one has died, gymnasium leaves the others
                process.terminate()


class Worker(gym.Wrapper):
    def __init__(self, make: Callable, single: Callable, seed_process: Callable) -> None:
        super().__init__(single(make()))
        self.seed_process = seed_process

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        if seed is not None:  # or forked workers would all draw the same global numbers
            self.seed_process(seed)
        return self.env.reset(seed=seed, options=options)


def main() -> None:
    main_of("onefile-rl-workers", __doc__)


if __name__ == "__main__":
    main()
