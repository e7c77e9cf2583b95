"""Environments whose info speaks of the action that was taken."""

import gymnasium as gym

from probes import Probe


class Overriding(Probe):
    """Gives `taken` as `info[key]`, whatever it was told to do."""

    def __init__(self, actions, taken, key="onefile_rl/action_taken"):
        super().__init__(actions, lengths=[3], pays_for_action=True)
        self.info = {key: taken}

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, self.info


gym.register("Overriding-v0", Overriding)
