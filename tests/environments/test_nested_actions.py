"""Actions may be a Dict or a Tuple of parts."""

import numpy as np
import pytest
import torch

import dqn
import ppo_continuous
import ppo_discrete
import ppo_recurrent
import rainbow
import sac
from controls import BOXES, DISCRETES, MIXES, Controls
from harness import only
from onefile_rl.export.deployed import Deployed

PPO = dict(total_timesteps=384, learning_rate=2e-2)
LEARNERS = {
    "sac": (sac, BOXES, dict(total_timesteps=160, policy_lr=1e-2, q_lr=2e-2, batch_size=32)),
    "ppo_continuous": (ppo_continuous, BOXES, PPO),
    "ppo_discrete": (ppo_discrete, DISCRETES, PPO),
    "ppo_recurrent": (ppo_recurrent, MIXES, PPO),
}


@pytest.mark.parametrize("nesting", ["Dict", "Tuple"])
@pytest.mark.parametrize("script, tasks, budget", LEARNERS.values(), ids=LEARNERS)
def test_each_part_of_a_nested_action_is_learned(script, train, tasks, budget, nesting):
    env = Controls(*tasks[nesting])
    policy = script.load_policy(train(make_env=lambda: env, eval_episodes=1, **budget).folder)
    action, module = policy([1]), Deployed(script, policy)
    assert env.action_space.contains(action) and env.misses(action).max() < 0.3
    end_to_end = np.hstack([np.ravel(x) for x in script.leaves(env.action_space, action)])
    exported, _ = module(torch.ones(1, 1), state=torch.zeros(1, module.state_size))
    assert exported[0].tolist() == pytest.approx(end_to_end, abs=1e-5)


@only(sac, ppo_continuous, ppo_discrete, dqn, rainbow)
def test_mix_of_boxes_and_discretes_names_the_script_that_takes_it(script, train):
    with pytest.raises(script.RunError, match="ppo_recurrent.py"):
        train(make_env=lambda: Controls(*MIXES["Dict"]))
