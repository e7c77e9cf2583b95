"""An environment may say that it took another action than the agent's."""

import pytest
import torch

import dqn
import rainbow
import sac
from harness import PPOS, is_discrete, only, stored, weights
from overriding import Overriding
from untidy import habit


@pytest.mark.parametrize(
    "script, actions, taken, kept",
    [(sac, "offset", [0.25, 20], [-0.5, 1]), (dqn, "from -1", 1, 2), (rainbow, "from -1", 1, 2)],
    ids=["sac", "dqn", "rainbow"],
)
def test_action_taken_is_stored_in_the_agents_units(script, train, actions, taken, kept):
    run = train(**habit(script, Overriding, actions=actions, taken=taken), num_envs=2)
    learned_from = stored(run)[1].tolist()
    assert len(learned_from) == 48 and learned_from == [kept] * 48


@only(sac, dqn, rainbow)
def test_action_taken_that_is_not_in_the_space_is_refused(script, train):
    with pytest.raises(script.RunError, match="logged action"):
        train(**habit(script, Overriding, taken=2 if is_discrete(script) else [2.0]))


@only(*PPOS)
def test_ppo_refuses_any_action_taken(script, train):
    with pytest.raises(script.RunError, match="PPO cannot learn from logged actions"):
        train(**habit(script, Overriding, taken=0 if is_discrete(script) else [0.0]))


def test_environments_own_action_taken_means_nothing(script, train):
    plain = train({"lengths": [3], "pays_for_action": True})
    for taken in ("left", 1):
        run = train(**habit(script, Overriding, key="action_taken", taken=taken))
        assert torch.equal(weights(run.folder), weights(plain.folder)), taken
