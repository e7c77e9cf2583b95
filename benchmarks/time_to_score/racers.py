"""Trains one library until it reaches a goal, and prints when. race.py starts these."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import torch

from ..programs import Finished
from .goals import GOALS, Goal


class Judge:
    """Evaluates either library on the same episodes, with the clock stopped."""

    def __init__(self, goal: Goal) -> None:
        self.goal, self.started, self.paused = goal, time.time(), 0.0
        self.timesteps, self.ended, self.reached = 0, self.started, False
        self.scores: list[float] = []

    def check(self, timesteps: int, act: Callable) -> None:
        due = timesteps // self.goal.frequency > self.timesteps // self.goal.frequency
        self.timesteps, self.ended = timesteps, time.time() - self.paused
        if due:
            stopped = time.time()
            self.scores.append(self.score(act))
            self.paused += time.time() - stopped
            self.reached = len(self.scores) > 1 and min(self.scores[-2:]) >= self.goal.score
            if self.reached or self.ended - self.started > 60 * self.goal.minutes:
                raise Finished

    def score(self, act: Callable) -> float:
        total = 0.0
        with gym.make(self.goal.env_id) as env:
            for episode in range(self.goal.episodes):
                observation, ended = env.reset(seed=10_000 + episode)[0], False
                while not ended:
                    observation, reward, terminated, truncated, _ = env.step(act(observation))
                    total, ended = total + float(reward), terminated or truncated
        return total / self.goal.episodes

    def result(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("reached", "ended", "timesteps", "scores")}


def ours(goal: Goal, seed: int, judge: Judge) -> None:
    script = importlib.import_module(goal.script)
    original = script.Run.tick

    @cache
    def policy_of(folder: Path, agent: Any) -> Any:
        with torch.random.fork_rng([]):  # building its networks draws numbers
            policy = script.load_policy(folder)
        policy.agent = agent
        return policy

    # Not on_evaluation: it follows the script's own episodes, too late to stop the clock for them.
    def tick(run: Any, step: Any) -> None:
        original(run, step)
        # A rollout may run a few timesteps over, and is learned from before it is judged.
        if not (goal.script.startswith("ppo") and run.experience.transitions):
            judge.check(run.agent.timesteps, lambda x: policy_of(run.folder, run.agent)(x))

    given = ["--env-id", goal.env_id, "--seed", str(seed), "--eval-episodes", "0"]
    command = [goal.script, *given, "--device", "cpu", "--total-timesteps", str(goal.budget)]
    with patch.object(script.Run, "tick", tick), patch.object(sys, "argv", command):
        script.main()


def sb3(goal: Goal, seed: int, judge: Judge) -> None:
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    settings = dict(goal.zoo)
    normalize = settings.pop("normalize", False)
    envs: Any = make_vec_env(goal.env_id, settings.pop("n_envs", 1), seed)
    if normalize:
        envs = VecNormalize(envs, gamma=settings["gamma"])
    algorithm = getattr(stable_baselines3, goal.algorithm)
    model = algorithm("MlpPolicy", envs, seed=seed, device="cpu", **settings)

    def act(observation: Any) -> Any:
        seen = envs.normalize_obs(observation) if normalize else observation
        return model.predict(seen, deterministic=True)[0]

    def callback(*scopes: dict) -> bool:
        # Its update follows a rollout's last callback, so the step just taken does not count.
        judge.check(model.num_timesteps - envs.num_envs, act)
        return True

    model.learn(goal.budget, callback)


RACERS = {"ours": ours, "sb3": sb3}

if __name__ == "__main__":
    torch.set_num_threads(1)
    judge = Judge(GOALS[sys.argv[1]])
    with suppress(Finished):
        RACERS[sys.argv[2]](judge.goal, int(sys.argv[3]), judge)
    print("\n" + json.dumps(judge.result()))
