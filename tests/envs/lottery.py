"""A task whose score is all luck, so that a return tells which episode was played."""

import gymnasium as gym

from probes import Probe


class Lottery(Probe):
    """Each step pays the number that was drawn at the episode's reset, whatever the action."""

    def step(self, action):
        self.reward = self.draws[-1]
        return super().step(action)


gym.register("Lottery-v0", Lottery)
