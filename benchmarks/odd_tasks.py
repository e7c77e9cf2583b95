"""Small tasks with numbers of awkward sizes. Each takes discrete actions, or one from -1 to 1."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Task(gym.Env):
    """Two choices, left and right. In evaluation, info["is_success"] says that it chose well."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, discrete: bool) -> None:
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.steps = 0
        return self.start(), {}

    def start(self) -> Any:
        return [0.0]

    def lean(self, action: Any) -> float:
        """From 0, which is all left, to 1."""
        if isinstance(self.action_space, spaces.Discrete):
            return float(action)
        return (1 + float(action[0])) / 2


class Cues(Task):
    """Each observation says which way to lean, and the right way pays up to 2 × `scale`."""

    def __init__(
        self,
        discrete: bool,
        shown: str = "plain",
        length: int = 1,
        scale: float = 1,
        cost: float = 0,
    ) -> None:
        super().__init__(discrete)
        self.shown, self.length, self.scale, self.cost = shown, length, scale, cost
        if shown == "market":
            self.observation_space = spaces.Box(0, np.inf, (3, 10, 5))
        if shown.endswith("constants"):
            self.observation_space = spaces.Box(0, np.inf, (4,))

    def start(self) -> Any:
        self.misses = 0
        return self.next_cue()

    def next_cue(self) -> Any:
        self.cue = int(self.np_random.integers(2))
        self.blind = self.shown == "sensor" and self.np_random.random() < 1 / 50
        if self.shown == "price":
            return [30_000.0 + 500 * self.cue]
        if self.shown == "other units":
            return [100.0 + 2 * self.cue]
        if self.shown == "constants":
            return [self.cue, 9.8, 0.1, 0]
        if self.shown == "moved constants":
            return [self.cue, 9.81, 0.1, 1e-6]
        if self.shown == "spikes":  # a real reading on 3% of steps, and otherwise noise
            self.blind = self.np_random.random() > 0.03
            return [self.np_random.normal() if self.blind else 100.0 + 100 * self.cue]
        if self.shown == "only spikes":
            return [100.0 + 100 * self.cue]
        if self.shown == "market":  # 3 assets, 10 days, and 4 prices beside a volume
            table = self.np_random.normal(100, 1, (3, 10, 5))
            table[..., 4] = self.np_random.uniform(1e6, 5e6, (3, 10))
            table[1, -1, 3] = 95 + 10 * self.cue
            return table
        return [1e6 if self.blind else 1.0 + self.cue]

    def step(self, action: Any) -> Step:
        merit = 1 - abs(self.cue - self.lean(action))
        if self.blind and self.shown == "spikes":  # there is nothing to choose
            merit = 0.5
        self.misses += merit < 0.8 and not self.blind
        self.steps += 1
        reward, over = 2 * merit * self.scale - self.cost, self.steps == self.length
        terminated, truncated = over and self.length == 1, over and self.length > 1
        return self.next_cue(), reward, terminated, truncated, {"is_success": self.misses == 0}


class Corridor(Task):
    """Pays almost nothing, until a goal opens at its right end, at a time of `clock`."""

    def __init__(self, discrete: bool, clock: Iterator[int], opens: int = 8_000) -> None:
        super().__init__(discrete)
        self.clock, self.opens = clock, opens

    def start(self) -> Any:
        self.place = int(self.np_random.integers(3))
        return [float(self.place)]

    def step(self, action: Any) -> Step:
        self.place = int(np.clip(self.place + (1 if self.lean(action) > 0.5 else -1), 0, 3))
        self.steps += 1
        reached = next(self.clock) >= self.opens and self.place == 3
        reward = 1.0 if reached else 1e-6 * self.np_random.random()
        return [float(self.place)], reward, reached, self.steps == 20, {"is_success": reached}


class Gamble(Task):
    """On an episode's last step, leaning right wins `prize` one time in 20, and costs prize / 100.

    A negative prize is a crash, which a small bonus tempts the policy to risk.
    """

    def __init__(self, discrete: bool, prize: float, length: int = 5) -> None:
        super().__init__(discrete)
        self.prize, self.length = prize, length

    def step(self, action: Any) -> Step:
        self.steps += 1
        reward, lean = self.np_random.normal(0, 0.1), self.lean(action)
        if self.steps == self.length:
            reward += self.prize * ((self.np_random.random() < lean / 20) - lean / 100)
        info = {"is_success": (lean > 0.5) == (self.prize > 0)}
        return [float(self.steps)], reward, self.steps == self.length, False, info


class Bet(Task):
    """Left costs 2. Right costs 2,500 once in 500 times, which is 5 on average, and so is worse."""

    bets = 0

    def step(self, action: Any) -> Step:
        bet = self.lean(action) > 0.5
        self.bets += bet
        reward = -2_500.0 * (self.bets % 500 == 250) if bet else -2.0
        return [0.0], reward, True, False, {"is_success": not bet}


class Glitches(gym.Wrapper):
    """Any task, with a reading of 9,999 and a reward of -1,000,000 at some timesteps of `clock`."""

    def __init__(
        self, env_id: str, clock: Iterator[int], readings: tuple[int, ...], rewards: tuple[int, ...]
    ) -> None:
        super().__init__(gym.make(env_id))
        self.clock, self.readings, self.rewards = clock, readings, rewards

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        timestep = next(self.clock)
        if timestep in self.readings:
            observation = observation.copy()
            observation[2] = 9_999  # CartPole's angle, or Pendulum's speed
        if timestep in self.rewards:
            reward = -1e6
        return observation, reward, *rest


class Inventory(gym.Env):
    """Lost sales, a lead time of 4, Poisson demand of 5, a holding cost of 1 and a penalty of 9.

    It observes the stock on hand, and then the three orders on their way.
    """

    observation_space = spaces.Box(0, np.inf, (4,))
    action_space = spaces.Discrete(16)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.pipeline, self.steps = [5, 5, 5, 5], 0
        return self.pipeline, {}

    def step(self, order: Any) -> Step:
        stock, arriving, *later = self.pipeline
        demand = int(self.np_random.poisson(5))
        left, lost = max(stock - demand, 0), max(demand - stock, 0)
        self.pipeline = [left + arriving, *later, int(order)]
        self.steps += 1
        return self.pipeline, -float(left + 9 * lost), False, self.steps == 200, {}
