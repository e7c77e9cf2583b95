"""A task that is given as a table of moves."""

import signal

import probes


class Machine(probes.Probe):
    """Observes its state. `moves[state][action]` is the reward and the next state, or None to end.

    Episodes start at each of `starts` in turn. Step number `stop_at` sends Ctrl-C.
    """

    def __init__(self, moves, starts=(0,), limit=None, length=None, stop_at=None):
        super().__init__("discrete", lengths=[length])
        self.moves, self.starts, self.limit, self.stop_at = moves, starts, limit, stop_at

    def reset(self, *, seed=None, options=None):
        self.state = self.starts[len(self.draws) % len(self.starts)]
        super().reset(seed=seed)
        return [self.state], {}

    def step(self, action):
        reward, self.state = self.moves[self.state][action]
        terminated = super().step(action)[2] or self.state is None
        if len(self.seen) == self.stop_at:
            signal.raise_signal(signal.SIGINT)
        return [self.state or 0], reward, terminated, self.count == self.limit, {}
