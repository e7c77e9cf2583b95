"""The task of the run folders in released_runs/format-4 that are named ALGORITHM-WHAT.

This file is frozen. Those folders cannot be made again, so a new need gets a new file.

Its id is "archived:Archived-v0". Episodes have 5 steps. Each is numbered one more than the last,
starting from the seed, and the odd ones end by a time limit. Observations and masks go by the
episode's number and the step, and never by the actions. The folder dqn-make-env was given
`make_env=Archived`. The two Atari folders played ALE/Pong-v5.

Each folder's behaviour.json is an object, recorded by the scripts of format 4:

"episodes": two lists of steps, from reset(seed=0) and then reset(), with `policy.reset()` at each.
    "action": what `load_policy` gave, deterministically, with the mask where the run has masks.
        It is nested as the space is, with lists for tuples and arrays.
    "outputs": the network's, flat and before any mask. DQN's and Rainbow's are Q values, with no
        noise. SAC's are the mean before tanh. PPO's are any means, and then any logits.
    "values": PPO's critic's one, or each of SAC's two at that action. DQN and Rainbow have none.
    "frame": only for Atari, the digest of the newest 84 x 84 frame that the policy saw.
"best": the same as "episodes", for best/policy.pt, where there is one.
"value_scale": a Q value or a critic's value above is worth "mean" + "unit" x itself in the task's
    units. Distributional Q values are in those units already, and have 0 and 1 here.
"transitions": all the whole ones in the replay, by slot, or in the unfinished rollout, by time and
    then by environment. A PPO that finished has none.
    "observation", "next_observation": float32 in gymnasium's flatten order, frame after frame, the
        oldest first. For Atari, each is the digest of that array.
    "action": in the agent's units, which are any numbers (1 at a bound) and then any indices.
    "reward": before the value scale. Rainbow's is the discounted sum over its n steps.
    A replay's also have "discount", any "next_mask", and Rainbow's "priority", raised to its power.
    A rollout's also have "env", "first" (of its episode), "terminated", any "mask", and the LSTM's
    "state" before the step, as h and then c. One that ended by a time limit is not "terminated",
    and that environment's next one is "first".

A digest is `sha256(np.float32(array).tobytes()).hexdigest()`.
"""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

VECTOR = Box(-4, 12, (3,), np.float32)
IMAGE = Box(0, 255, (4, 5, 3), np.uint8)
GRID = Box(0, 9, (4, 5), np.uint8)
FLOAT_IMAGE = Box(0, 4, (4, 5, 2), np.float32)
OBSERVATIONS = {
    "vector": VECTOR,
    "grid": GRID,
    "float image": FLOAT_IMAGE,
    "vector, image": Dict(arm=VECTOR, camera=IMAGE),
    "vector, image, vector": Dict(arm=VECTOR, camera=IMAGE, wheels=Box(-64, 0, (2,), np.float64)),
    "float image, discrete, grid": Dict(depth=FLOAT_IMAGE, gear=Discrete(3, start=1), map=GRID),
}
ACTIONS = {
    "box": Box(-2, 2, (2,)),
    "discrete": Discrete(4, start=-1),
    "multidiscrete": MultiDiscrete([3, 4]),
    "nested boxes": Dict(arm=Tuple([Box(0, 10, (1,)), Box(-1, 3, (2, 2))]), grip=Box(-5, -4, (1,))),
    "nested choices": Dict(
        gear=Discrete(3, start=1), panel=Tuple([MultiBinary(2), MultiDiscrete([2, 3])])
    ),
    "mixed": Dict(
        gear=Discrete(3, start=1),
        pedals=Tuple([Box(0, 10, (2,)), MultiDiscrete([2, 3])]),
        wheel=Box(-2, 2, (1,)),
    ),
}
CHOICES = {"discrete": [4], "multidiscrete": [3, 4], "mixed": [3, 2, 3]}


def scrambled(count, size):
    """Whole numbers from 0 to 256. No float is rounded, so every machine gives the same."""
    places = np.arange(1, size + 1, dtype=np.int64)
    return (count * count * places + 31 * count + 17 * places**3) % 8191 % 257


def observation_at(space, count):
    if isinstance(space, Dict):
        parts = enumerate(space.items())
        return {key: observation_at(part, count + 1000 * i) for i, (key, part) in parts}
    if isinstance(space, Discrete):
        return int(space.start + scrambled(count, 1)[0] % space.n)
    numbers = scrambled(count, space.low.size).reshape(space.shape)
    if space.dtype == np.uint8:
        return (numbers % (int(space.high.max()) + 1)).astype(np.uint8)
    return (space.low + (space.high - space.low) * (numbers % 33) / 32).astype(space.dtype)


class Archived(gym.Env):
    def __init__(self, observations="vector", actions="discrete", masks=False):
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]
        self.choices = CHOICES[actions] if masks else []
        self.episode = self.steps = 0

    @property
    def count(self):
        return 6 * self.episode + self.steps

    def info(self):
        if not self.choices:
            return {}
        # One choice of each part is forbidden.
        parts = zip(self.choices, scrambled(self.count, len(self.choices)), strict=True)
        allowed = np.concatenate([np.arange(n) != number % n for n, number in parts])
        return {"action_mask": allowed.astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode = self.episode + 1 if seed is None else seed % 1000
        self.steps = 0
        return observation_at(self.observation_space, self.count), self.info()

    def step(self, action):
        numbers = gym.spaces.flatten(self.action_space, action).astype(float)
        effort = float(numbers @ np.arange(1, len(numbers) + 1)) / len(numbers)
        self.steps += 1
        reward = 3 + self.count % 7 + effort
        ended, odd = self.steps == 5, self.episode % 2 == 1
        info = self.info() | {"effort": effort}
        if ended:
            info["is_success"] = not odd
        observation = observation_at(self.observation_space, self.count)
        return observation, reward, ended and not odd, ended and odd, info


gym.register("Archived-v0", Archived)
