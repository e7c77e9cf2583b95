"""Looks on while a script's own evaluation plays its episodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..scripts import ToolError
from .episodes import Episode, step_limit
from .videos import frame_of

MODES = ("deterministic", "stochastic")  # in the order in which a script plays them


class Watcher:
    """Stands in for a script's Environments, and keeps the episodes that its `play` scores.

    `play` goes in rounds. Each starts with a reset, and scores the first episode of some rows.
    """

    def __init__(self, envs: Any, longest: int, first_seed: int, film_for: Callable | None) -> None:
        self.envs = envs
        self.limit = step_limit(envs.first, envs.args.eval_max_steps, longest)
        self.first_seed = first_seed
        self.film_for = film_for  # gives a mode's video writer
        self.film: Any = None
        self.kept: dict[str, dict[int, Episode]] = {}  # by mode, and then by seed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.envs, name)

    def reset(self, seed: int) -> None:
        if seed == self.first_seed:
            self.mode = MODES[len(self.kept)]
            self.kept[self.mode] = {}
            self.film = self.film_for and self.film_for(self.mode)
        self.envs.reset(seed)
        self.seed = seed
        self.watched: dict[int, Episode] = {}  # by row
        self.watch_the_first()

    def watch_the_first(self) -> None:
        wanted = self.envs.args.eval_episodes - len(self.kept[self.mode])
        self.watched = {row: Episode() for row in np.flatnonzero(self.envs.playing)[:wanted]}
        if 0 in self.watched:
            self.shoot()

    def step(self, actions: Any) -> Any:
        step = self.envs.step(actions)
        if not self.watched:  # no simulator had called in
            self.watch_the_first()
            return step
        for row, episode in list(self.watched.items()):
            if step.valid[row]:
                episode.add(step.rewards[row], self.envs.infos, row)
                if row == 0:
                    self.shoot()
            if step.dones[row] or episode.length >= self.limit:
                del self.watched[row]
                if step.valid[row]:  # or its ending was lost
                    self.kept[self.mode][self.seed + row] = episode
        return step

    def shoot(self) -> None:
        if self.film is not None:
            self.film.append_data(frame_of(self.envs.vector))

    def episodes(self, mode: str, returns: list[float]) -> list[Episode]:
        """Those that the script gave these returns for."""
        episodes = [episode for _, episode in sorted(self.kept.get(mode, {}).items())]
        if [episode.score for episode in episodes] != returns:
            raise ToolError("This script's evaluation was edited. Score it with its --evaluate.")
        return episodes
