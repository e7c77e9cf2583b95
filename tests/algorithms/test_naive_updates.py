"""From the same weights, batches and noise, each agent ends where its twin in naive.py does."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import dqn
import naive
import ppo_continuous
import ppo_discrete
import ppo_recurrent
import rainbow
import sac
from bare_agents import agent_of, replay_of, rollout_of, transition
from harness import only

BATCH, FEATURES, ACTIONS = 12, 4, 3
# Adam hides a gradient's scale. A large ε shows it, and so does a clip that only some steps reach.
Q_LEARNING = dict(learning_rate=0.03, adam_eps=0.02, huber_delta=0.7, gamma=0.83)
PPO = dict(learning_rate=0.013, clip_coef=0.11, vf_coef=0.8, ent_coef=0.07, max_grad_norm=2.3)
PPO |= dict(gamma=0.83, gae_lambda=0.6, update_epochs=3)
MEMORY = dict(initial_std=0.7, memory_size=5, sequence_length=3)
SUPPORT = dict(n_atoms=7, v_min=-1.5, v_max=2.5)
CHOICES = naive.DiscretePPO.CHOICES
TWINS = {
    dqn: (naive.DQN, Q_LEARNING | dict(max_grad_norm=0.25, weight_decay=0.4)),
    rainbow: (
        naive.Rainbow,
        Q_LEARNING | dict(max_grad_norm=0.9, noisy_std=0.8, weight_decay=0.4) | SUPPORT,
    ),
    sac: (naive.SAC, dict(policy_lr=0.004, q_lr=0.011, alpha=0.45, tau=0.15, gamma=0.83)),
    ppo_continuous: (naive.PPO, PPO | dict(initial_std=0.7, initial_horizon=0.4)),
    ppo_discrete: (naive.DiscretePPO, PPO),
    ppo_recurrent: (naive.RecurrentPPO, PPO | MEMORY),
}
BOX, DIALS = spaces.Box(-1, 1, (ACTIONS,)), spaces.MultiDiscrete(CHOICES)
SPACES = {sac: BOX, ppo_continuous: BOX, ppo_discrete: DIALS}
SPACES |= {ppo_recurrent: spaces.Tuple([BOX, DIALS])}
SCALES = (0.3, 3.0, 1.0, 0.1, 2.0)  # of each step's rewards, so that the gradient's norm varies


def twins(script, **changes):
    torch.manual_seed(0)
    kind, settings = TWINS[script]
    kind = naive.CrossQ if changes.get("crossq") else kind
    args = script.Args(hidden_sizes=(9, 6), device="cpu", num_envs=1, **settings | changes)
    agent = agent_of(script, args, SPACES.get(script, spaces.Discrete(ACTIONS)), FEATURES)
    with torch.no_grad():
        for name, weight in agent.named_parameters():
            if name != "log_alpha":
                weight += 0.2 * torch.randn_like(weight)  # so that no target equals its source
        if script is sac:  # an entropy between -ACTIONS and -1, so that the target sets α's course
            agent.actor[-1].bias[ACTIONS:] -= 2
    return agent, kind(args, agent)


def each_off(*switches):
    cases = {"all on": {}} | {f"no {switch}": {switch: False} for switch in switches}
    all_on = dict.fromkeys(switches, True)
    return pytest.mark.parametrize("switches", [all_on | x for x in cases.values()], ids=cases)


def transitions(script, scale):
    """Observations, actions, rewards, discounts and next observations."""
    observations, after = torch.randn(2, BATCH, FEATURES)
    numbers = torch.randn(BATCH, ACTIONS).tanh()
    indices = torch.stack([torch.randint(n, (BATCH,)) for n in CHOICES], 1)
    kinds = {sac: numbers, ppo_continuous: numbers, ppo_discrete: indices}
    kinds[ppo_recurrent] = torch.cat([numbers, indices], 1)
    actions = kinds.get(script, torch.randint(ACTIONS, (BATCH,)))
    discounts = torch.rand(BATCH) * (torch.arange(BATCH) % 4 > 0)
    return observations, actions, scale * torch.randn(BATCH), discounts, after


def random_masks(args, actions, choices):
    """With --action-masks, one batch of them, which allows these actions and half of the rest."""
    if not getattr(args, "action_masks", False):
        return []
    columns = actions.view(BATCH, -1).T[-len(choices) :].long()
    taken = torch.cat([torch.eye(n)[x] for n, x in zip(choices, columns, strict=True)], 1)
    return [taken + torch.rand_like(taken) > 0.5]


def store(
    script, rollout, observations, actions, rewards, after, terminated, ended, *masks, **more
):
    """Consecutive steps of one environment, with a reset after each ending."""
    columns = dict(action=actions, reward=rewards, terminated=terminated, done=ended, **more)
    columns["mask"] = masks[0] if masks else torch.ones(BATCH, sum(CHOICES), dtype=torch.bool)
    for t in range(BATCH):
        row = {name: np.asarray(column[t]) for name, column in columns.items()}
        rollout.add(transition(script, observations[t].numpy(), after[t].numpy(), **row))
        if ended[t]:
            row |= dict(valid=False, terminated=False, done=False, state=row.get("next_state"))
            rollout.add(transition(script, after[t].numpy(), observations[t + 1].numpy(), **row))


def states_of(agent, state, observations, ended):
    """The recurrent states before and after each step, as acting would have them."""
    states = dict(state=[], next_state=[])
    everything = np.ones((1, sum(CHOICES)), bool)
    for observation, end in zip(observations, ended, strict=True):
        states["state"].append(state)
        _, (state,) = agent.act(observation[None], state[None], everything)
        states["next_state"].append(state)
        state = 0 * state if end else state
    return states


def assert_same_weights(agent, twin, tolerance=2e-5):
    found = {name: naive.weights_of(getattr(agent, name)) for name in twin.NETWORKS}
    expected = {name: getattr(twin, name) for name in twin.NETWORKS}
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def learn_together(agent, twin, *batch):
    with torch.random.fork_rng([]):  # so that the agent draws the same noise
        twin.learn(*batch)
    agent.learn(*batch)
    assert_same_weights(agent, twin)


@each_off("double", "action_masks", "layer_norm")
def test_dqn_learns_as_the_naive_one(switches):
    agent, twin = twins(dqn, **switches)
    for scale in SCALES:
        batch = transitions(dqn, scale)
        learn_together(agent, twin, *batch, *random_masks(twin.args, batch[1], [ACTIONS]))


# Priorities and n steps reach `learn` only as weights and discounts, which vary in every case.
@each_off("double", "noisy", "dueling", "distributional", "action_masks", "layer_norm")
def test_rainbow_learns_as_the_naive_one(switches):
    agent, twin = twins(rainbow, **switches)
    for scale in SCALES:
        batch = transitions(rainbow, scale)
        masks = random_masks(twin.args, batch[1], [ACTIONS])
        learn_together(agent, twin, *batch, torch.rand(BATCH), *masks)


@each_off("anneal_lr")
@only(dqn, rainbow)
def test_replay_step_equals_the_naive_one(script, switches):
    plain = dict(noisy=False, prioritized=False, n_step=1) if script is rainbow else {}
    agent, twin = twins(
        script, batch_size=5, norm_obs=False, norm_reward=False, **plain, **switches
    )
    for progress in (0.2, 0.7):
        # With one transition to draw, the batch is known whatever the random numbers.
        observation, action, reward, _, after = (x[:1] for x in transitions(script, 1.0))
        replay = replay_of(script, twin.args, FEATURES)
        step = dict(action=action.item(), reward=reward.item(), done=True)
        replay.add(transition(script, observation[0].numpy(), after[0].numpy(), **step))
        agent.update(replay, progress)
        naive.anneal(twin.adam, twin.args, progress)
        weights = [torch.ones(1)] if plain else []
        discount = torch.tensor([twin.args.gamma])
        twin.learn(observation, action, reward, discount, after, *weights)
        assert_same_weights(agent, twin)


@each_off("autotune", "crossq")
@pytest.mark.parametrize("beta1, entropy", [(0.9, -1), (0.4, 0.68)])
def test_sac_learns_as_the_naive_one(switches, beta1, entropy):
    agent, twin = twins(sac, adam_beta1=beta1, entropy_per_dimension=entropy, **switches)
    for scale in SCALES:
        learn_together(agent, twin, *transitions(sac, scale))


@only(ppo_continuous, ppo_discrete)
def test_ppo_learns_as_the_naive_one(script):
    agent, twin = twins(script)
    for scale in SCALES:
        observations, actions, returns, _, _ = transitions(script, scale)
        # Ratios inside the clip and on both sides of it.
        old_log_probs = twin.log_probs(observations, actions).detach() + 0.2 * torch.randn(BATCH)
        advantages = scale * torch.randn(BATCH)
        no_masks = [None] if script is ppo_discrete else []
        agent.learn(observations, actions, *no_masks, old_log_probs, advantages, returns)
        twin.learn(advantages, observations, actions, old_log_probs, returns)
        assert_same_weights(agent, twin)


@each_off("anneal_lr", "recompute_advantages", "norm_adv", "norm_obs", "norm_reward")
@only(ppo_continuous, ppo_discrete)
def test_ppo_rollout_update_equals_the_naive_one(script, switches):
    update_together(script, switches)


@each_off("anneal_clip", "action_masks")
def test_masked_ppo_with_a_falling_clip_equals_the_naive_one(switches):
    update_together(ppo_discrete, switches)


@each_off("anneal_lr", "norm_adv", "norm_obs", "norm_reward", "action_masks")
def test_recurrent_ppo_rollout_update_equals_the_naive_one(switches):
    update_together(ppo_recurrent, switches)


def update_together(script, switches):
    # In a single minibatch, the shuffle changes nothing.
    agent, twin = twins(script, num_steps=BATCH, num_minibatches=1, **switches)
    rollout = rollout_of(script, twin.args)
    state = np.zeros(2 * MEMORY["memory_size"], np.float32)
    terminated, cut_short = torch.arange(BATCH) == 3, torch.arange(BATCH) == 8
    for progress in (0.1, 0.4, 0.7):
        observations, actions, rewards, _, after = transitions(script, 2.0)
        observations, after = 2 * observations + 1, 2 * after + 1  # so that normalising matters
        going_on = (~(terminated | cut_short))[:-1]
        after[:-1][going_on] = observations[1:][going_on]
        steps = (observations, actions, rewards, after, terminated, terminated | cut_short)
        masks = random_masks(twin.args, actions, CHOICES)
        states = {}
        if script is ppo_recurrent:
            states = states_of(agent, state, observations, terminated | cut_short)
            state = states["next_state"][-1]
        store(script, rollout, *steps, *masks, **states)
        agent.update(rollout.take(), progress)
        twin.update(*steps, progress, *masks)
        assert_same_weights(agent, twin, 5e-4)  # the script's refit is less exact than the twin's
