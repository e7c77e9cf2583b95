"""An environment that gives a test the time to send a signal."""

import time
from pathlib import Path

import gymnasium as gym

from probes import Probe


class Slowing(Probe):
    """At its 40th step it makes the file `slow`. Then each takes 2 s, unless `hurry` exists."""

    def step(self, action):
        outcome = super().step(action)
        if len(self.seen) == 40:
            Path("slow").touch()
        if len(self.seen) >= 40 and not Path("hurry").exists():
            time.sleep(2)
        return outcome


gym.register("Slowing-v0", Slowing)
