"""Every script learns values that differ from state to state."""

import pytest
import torch

import ppo_recurrent
from harness import FIT_VALUES, actions_for, value


def values_of_both(agent):
    if not isinstance(agent, ppo_recurrent.Agent):
        return [value(agent, [0]), value(agent, [1])]
    # Some way into the episode: it never ends, so a blank memory was met only once.
    memories, _ = agent.lstm(agent.features(torch.tensor([[0.0], [1]] * 10)))
    scale = agent.value_scale
    return (scale.mean + scale.unit * agent.critic(memories[-2:])).flatten().tolist()


@pytest.mark.parametrize("scaled", [False, True])
def test_values_of_two_states_that_lead_to_each_other(script, train, scaled):
    settings = FIT_VALUES[script.ALGORITHM] | dict(env_id="probes:TwoStates-v0", gamma=0.5)
    settings["total_timesteps"] //= 2  # values settle sooner at so small a γ
    if script.ALGORITHM == "rainbow":  # a longer window leaves too little to the bootstrap
        settings["n_step"] = 1
    settings["norm_reward"] = scaled
    agent = train(env_kwargs={"actions": actions_for(script)}, **settings).agent
    # V(0) = γ V(1) and V(1) = 3 + γ V(0). Bootstrapping from the current state gives 0 and 6.
    assert values_of_both(agent) == pytest.approx([2, 4], abs=0.3)
