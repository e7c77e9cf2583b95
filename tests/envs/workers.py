"""Environments that do what is hard in a worker process."""

import multiprocessing
import os
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from probes import Probe


class Launcher(Probe):
    """Starts a child process at each reset, as a simulator's client may."""

    def reset(self, *, seed=None, options=None):
        child = multiprocessing.Process(target=os.getpid)
        child.start()
        child.join()
        return super().reset(seed=seed)


class Rendered(Probe):
    """Draws with torch, on an image so large that torch would share it out among threads."""

    def __init__(self, actions):
        super().__init__(actions)
        self.observation_space = spaces.Box(0, 255, (128, 128, 3), np.uint8)
        self.observe = lambda env: (torch.rand(128, 128, 3) * 255).byte().numpy()


class Locking(Probe):
    """Has a file in the working folder, named *.open until it is closed and then *.closed."""

    def __init__(self, actions):
        super().__init__(actions, lengths=[3])
        with tempfile.NamedTemporaryFile(suffix=".open", dir=".", delete=False) as file:
            self.lock = Path(file.name)

    def close(self):
        self.lock.rename(self.lock.with_suffix(".closed"))


for kind in (Launcher, Rendered, Locking):
    gym.register(f"{kind.__name__}-v0", kind)
