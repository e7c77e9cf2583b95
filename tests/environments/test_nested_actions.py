"""Actions may be a Dict or a Tuple of parts."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import dqn
import ppo_continuous
import ppo_discrete
import ppo_recurrent
import probes
import rainbow
import sac
from harness import only
from onefile_rl.export.deployed import Deployed

WHEEL, PEDALS = spaces.Box(10, 20, (1,), np.float64), spaces.Box(-0.1, 0.1, (1, 2))
GEAR, HORN = spaces.Discrete(3, start=-1), spaces.Discrete(2)
BOXES = {  # a space, and its best action
    "Dict": (
        spaces.Dict([("wheel", WHEEL), ("feet", spaces.Tuple([PEDALS]))]),
        {"wheel": [20], "feet": ([[-0.1, 0.1]],)},
    ),
    "Tuple": (spaces.Tuple([PEDALS, WHEEL]), ([[0.1, -0.1]], [10])),
}
DISCRETES = {
    "Dict": (spaces.Dict([("horn", HORN), ("gear", GEAR)]), {"horn": 1, "gear": -1}),
    "Tuple": (spaces.Tuple([spaces.Discrete(3), HORN]), (2, 0)),
}
MIXES = {
    "Dict": (spaces.Dict(wheel=WHEEL, gear=GEAR), {"wheel": [10], "gear": 1}),
    "Tuple": (spaces.Tuple([HORN, PEDALS, GEAR]), (1, [[0.1, -0.1]], -1)),
}
PPO = dict(total_timesteps=384, learning_rate=2e-2)
LEARNERS = {
    "sac": (sac, BOXES, dict(total_timesteps=160, policy_lr=1e-2, q_lr=2e-2, batch_size=32)),
    "ppo_continuous": (ppo_continuous, BOXES, PPO),
    "ppo_discrete": (ppo_discrete, DISCRETES, PPO),
    "ppo_recurrent": (ppo_recurrent, MIXES, PPO),
}


class Controls(probes.Probe):
    """One-step episodes, in which each number of the action pays for being near its best."""

    def __init__(self, space, best):
        super().__init__(observations="constant", lengths=[1])
        self.action_space, self.best = space, best

    def misses(self, action):
        """For each number, from 0 at its best to 1 at the other end of its range."""
        flat = spaces.flatten_space(self.action_space)
        taken, best = (spaces.flatten(self.action_space, x) for x in (action, self.best))
        return np.abs(taken - best) / (flat.high - flat.low)

    def step(self, action):
        assert type(action) is type(self.best)
        observation, _, *rest = super().step(action)  # which checks that it is in the space
        return observation, -5 * self.misses(action).sum(), *rest


@pytest.mark.parametrize("nesting", ["Dict", "Tuple"])
@pytest.mark.parametrize("script, tasks, budget", LEARNERS.values(), ids=LEARNERS)
def test_each_part_of_a_nested_action_is_learned(script, train, tasks, budget, nesting):
    env = Controls(*tasks[nesting])
    policy = script.load_policy(train(make_env=lambda: env, eval_episodes=1, **budget).dir)
    action, module = policy([1]), Deployed(script, policy)
    assert env.action_space.contains(action) and env.misses(action).max() < 0.3
    end_to_end = np.hstack([np.ravel(x) for x in script.leaves(env.action_space, action)])
    exported, _ = module(torch.ones(1, 1), state=torch.zeros(1, module.state_size))
    assert exported[0].tolist() == pytest.approx(end_to_end, abs=1e-5)


@only(sac, ppo_continuous, ppo_discrete, dqn, rainbow)
def test_mix_of_boxes_and_discretes_names_the_script_that_takes_it(script, train):
    with pytest.raises(script.RunError, match="ppo_recurrent.py"):
        train(make_env=lambda: Controls(*MIXES["Dict"]))
