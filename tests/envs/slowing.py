"""An environment that gives a test the time to send a signal."""

import time
from pathlib import Path

import gymnasium as gym

from probes import Probe


class Slowing(Probe):
    """At its 40th step it makes the file `slow`, and from then on each step takes 2 seconds."""

    def step(self, action):
        outcome = super().step(action)
        if len(self.seen) == 40:
            Path("slow").touch()
        if len(self.seen) >= 40:
            time.sleep(2)
        return outcome


gym.register("Slowing-v0", Slowing)
