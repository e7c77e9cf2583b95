"""What `train` learns from, against the environments' own record of what happened.

Three environments end, reset, wait and lose outcomes out of step with each other, and the run is
stopped and resumed in mid-episode.
"""

import math
from functools import partial
from itertools import groupby

import numpy as np
import pytest
import torch
from gymnasium import spaces

import dqn
import ppo_continuous
import ppo_recurrent
import rainbow
import sac
from eventful import Eventful
from harness import PPOS, checkpoint, is_discrete, only, stored

GAMMA, LAMBDA = 0.9, 0.8


@pytest.fixture
def episodes_of(script, train):
    """Trains in the folder "a", and gives each episode as a list of its transitions."""

    def call(**settings):
        episodes, games = [], is_discrete(script)
        actions = spaces.Discrete(3) if games else spaces.Box(-1, 1, (1,))
        settings |= dict(action_masks=True, terminal_on_life_loss=True) if games else {}
        settings |= dict(num_envs=3, total_timesteps=240, gamma=GAMMA, run_dir="a")
        with pytest.raises(KeyboardInterrupt):
            train(make_env=partial(Eventful, episodes, actions, stop_at=58), **settings)
        assert len(checkpoint("a")["experience"])
        train(make_env=partial(Eventful, episodes, actions), resume="a")
        steps = [step for episode in episodes for step in episode]
        assert len(steps) == checkpoint("a")["attributes"]["timesteps"]
        for step in steps:
            assert not games or step.mask[step.action]
            step.terminal = step.event == "terminated" or games and step.event == "life lost"
        return list(filter(None, episodes))

    return call


@torch.no_grad()
def values_along(agent, episode):
    """Of each observation, the last included. Any memory starts blank, and is never cut."""
    observations = [step.observation for step in episode] + [episode[-1].next_observation]
    features = agent.features(torch.from_numpy(np.array(observations)))
    if isinstance(agent, ppo_recurrent.Agent):
        features = agent.lstm(features)[0]
    return agent.critic(features).flatten().tolist()


def naive_advantage(steps):
    """Of the first of these steps."""
    total = 0
    for t, step in enumerate(steps):
        total += (GAMMA * LAMBDA) ** t * step.delta
        if step.terminal:
            break
    return total


@only(*PPOS)
def test_rollout_equals_a_naive_sum_over_each_episode(script, episodes_of, spy):
    batches, ratios = spy(script.Agent, "learn"), spy(script, "clipped_policy_loss")
    raw = dict(norm_adv=False, norm_obs=False, norm_reward=False, gae_lambda=LAMBDA)
    raw |= dict(initial_horizon=1.0) if script is ppo_continuous else {}
    frozen = dict(learning_rate=1e-20, update_epochs=1, num_minibatches=1)
    episodes = episodes_of(num_steps=16, **raw, **frozen)

    learned = {}  # by its observation, each transition's rollout and what `learn` was given
    for rollout, (_, *batch) in enumerate(batches):
        observations, actions, *masks, _, advantages, returns = batch[3 * (len(batch) > 6) :]
        assert 16 <= len(observations) < 16 + 3
        for observation, *rest in zip(observations, advantages, returns, actions, *masks):
            learned[observation.item()] = rollout, *rest
    assert len(learned) == sum(map(len, episodes))
    assert torch.cat([x[0] for x in ratios]).sub(1).abs().max() < 1e-5

    for episode in episodes:
        values = values_along(batches[0][0], episode)
        for step, value, next_value in zip(episode, values, values[1:]):
            step.rollout, *step.learned = learned[step.observation.item()]
            step.value = value
            step.delta = step.reward + (0 if step.terminal else GAMMA * next_value) - value
        for _, stretch in groupby(episode, lambda step: step.rollout):
            stretch = list(stretch)
            for t, step in enumerate(stretch):
                advantage, target, action, *mask = step.learned
                expected = naive_advantage(stretch[t:])
                found = [advantage.item(), target.item(), action.clamp(-1, 2 if mask else 1).item()]
                wanted = [expected, step.value + expected, step.action.item()]
                assert found == pytest.approx(wanted, abs=1e-4)
                assert not mask or mask[0].tolist() == step.mask.tolist()


@pytest.mark.parametrize(
    "script, n", [(sac, 1), (dqn, 1), (rainbow, 3)], ids=["sac", "dqn", "rainbow"]
)
def test_replay_holds_each_transition_that_happened(script, episodes_of, train, n):
    episodes = episodes_of(frame_stack=2, learning_starts=200)
    expected = {}
    for episode in episodes:
        frames = [episode[0].observation.item()] * 2 + [x.next_observation.item() for x in episode]
        for t, step in enumerate(episode):
            window = episode[t : t + n]
            discounts = [0 if x.terminal else GAMMA for x in window]
            total = sum(x.reward * math.prod(discounts[:i]) for i, x in enumerate(window))
            end = t + len(window)
            row = [step.action.item(), total, math.prod(discounts), *frames[end : end + 2]]
            expected[tuple(frames[t : t + 2])] = row, window[-1].next_mask

    # Opening the run again ends its episodes, and so the last of Rainbow's windows.
    space = spaces.Discrete(3) if is_discrete(script) else spaces.Box(-1, 1, (1,))
    observations, *columns = stored(train(make_env=partial(Eventful, [], space), resume="a"))
    assert sorted(map(tuple, observations.tolist())) == sorted(expected)
    for observation, action, total, discount, after, *mask in zip(observations.tolist(), *columns):
        row, next_mask = expected[tuple(observation)]
        assert [action.item(), total, discount, *after] == pytest.approx(row, abs=1e-5)
        if mask and discount:  # a terminal state's is never used
            assert mask[0].tolist() == next_mask.tolist()
