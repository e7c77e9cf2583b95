"""What a policy remembers: ppo_recurrent's state, and the other scripts' stack of frames."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import ppo_recurrent
from bare_agents import agent_of, rollout_of, transition
from harness import PPOS, charts, is_discrete, only, weights
from recall import Recall

recurrent = only(ppo_recurrent)
MIXED = spaces.Dict(gear=spaces.Discrete(3, start=-1), throttle=spaces.Box(0, 4, (1,)))


def assert_recalls(script, train, action_space, **changes):
    def make():
        return Recall(action_space)

    run = train(make_env=make, eval_episodes=20, hidden_sizes=(32,), gamma=0.9, **changes)
    assert np.mean(charts(run.folder)["charts/episodic_return"][-20:]) > 0.7  # 0.5 is a guess
    assert run.results["eval"]["deterministic"] == [1] * 20
    policy, env = script.load_policy(run.folder), make()
    for seed in range(8):
        observation, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(6):
            observation, reward, *_ = env.step(policy(observation))
        assert reward == 1


PPO = dict(total_timesteps=2880, num_steps=192, update_epochs=4, learning_rate=1e-2)


@recurrent
@pytest.mark.parametrize(
    ("actions", "envs"), [(spaces.Discrete(2), 1), (spaces.Box(-1, 1, (1,)), 4), (MIXED, 4)]
)
def test_recall_is_learned_with_memory(script, train, actions, envs):
    memory = dict(memory_size=16, sequence_length=8, total_timesteps=7680 if envs > 1 else 2880)
    assert_recalls(script, train, actions, num_envs=envs, **PPO | memory)


@pytest.mark.parametrize("envs", [1, 4])
def test_recall_is_learned_from_stacked_frames(script, train, envs):
    replay = dict(total_timesteps=1200, learning_starts=300, batch_size=32)
    own = {"sac": dict(updates_per_timestep=0.3, q_lr=1e-2, policy_lr=3e-3, alpha=0.02, tau=0.1)}
    changes = PPO if script in PPOS else replay | own.get(script.ALGORITHM, {"learning_rate": 5e-3})
    actions = spaces.Discrete(2) if is_discrete(script) else spaces.Box(-1, 1, (1,))
    assert_recalls(script, train, actions, frame_stack=6, num_envs=envs, **changes)


ROWS = st.lists(st.tuples(*[st.booleans()] * 4), min_size=1, max_size=30)


@given(ROWS.filter(lambda rows: np.any(np.array(rows)[:, 2:])), st.integers(1, 5))
def test_sequences_hold_each_step_once_and_never_cross_a_start(rows, length):
    closing = (True, True, False, False)
    dones, valid = np.hsplit(np.array([*rows, closing]), 2)  # of two environments
    envs = valid.nonzero()[1]
    episodes = (dones.cumsum(0) - dones)[valid] + 100 * envs
    places = ppo_recurrent.sequences(valid, dones, length).numpy()
    assert places[places >= 0].tolist() == np.argsort(envs, kind="stable").tolist()
    assert places.shape[1] <= length
    pieces = [episodes[row[row >= 0]] for row in places]
    assert all(len(set(piece)) == 1 for piece in pieces)
    for piece, following in pairwise(pieces):  # none is cut sooner than it must be
        assert len(piece) == length or piece[0] != following[0]


def agent_with(actions, features=1, **settings):
    return agent_of(ppo_recurrent, ppo_recurrent.Args(device="cpu", **settings), actions, features)


def test_log_probability_is_the_sum_over_both_kinds_of_part():
    space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 2])])
    agent = agent_with(space, initial_std=2)
    parts = [torch.tensor([[0.25, 0.75]]).log(), torch.tensor([[0.5, 0.5]]).log()]
    log_prob = agent.log_prob(torch.tensor([[3.0, 1, 0]]), torch.tensor([[1.0]]), parts)
    assert log_prob.item() == pytest.approx(-2.1121 - 0.2877 - 0.6931, abs=1e-3)


@recurrent
def test_first_ratios_of_each_rollout_are_one(script, train, spy):
    """Episodes end in and between rollouts, some by a time limit, while the networks move far."""
    ratios = spy(script, "clipped_policy_loss", lambda arguments, _: arguments[0].detach())
    probe = {"lengths": [5, None], "max_episode_steps": 9, "observations": "near 1000"}
    train(probe, num_envs=2, total_timesteps=72, learning_rate=0.05)
    assert len(ratios) == 3 * 4 and (ratios[1] - 1).abs().max() > 1e-3
    for first in ratios[::4]:
        torch.testing.assert_close(first, torch.ones_like(first), atol=2e-6, rtol=0)


def test_gradient_goes_back_through_a_sequence_and_never_across_a_start(spy):
    once = dict(num_steps=5, num_minibatches=1, update_epochs=1, num_envs=1, norm_obs=False)
    agent = agent_with(spaces.Discrete(2), memory_size=4, **once)
    rollout, blank = rollout_of(ppo_recurrent, agent.args), np.zeros(8, np.float32)
    for t in range(5):
        rest = dict(action=np.float32([0]), mask=[True] * 2, state=blank, next_state=blank)
        rollout.add(transition(ppo_recurrent, [t / 5], [(t + 1) / 5], done=t == 1, **rest))
    minibatches = spy(agent, "learn")
    agent.update(rollout.take(), 0)
    first_states, length, real, observations, *rest = minibatches[0]
    last, reached = observations.argmax(), []

    def trace(critic, inputs, values):
        (gradient,) = torch.autograd.grad(values[last], observations, retain_graph=True)
        reached.extend((5 * observations[gradient != 0]).round().tolist())

    agent.critic.register_forward_hook(trace)
    agent.learn(first_states, length, real, observations.requires_grad_(), *rest)
    assert reached == [2, 3, 4]


@recurrent
def test_evaluation_and_a_loaded_policy_start_each_episode_from_nothing(script, train, spy):
    def states(arguments, result):
        return arguments[2].copy(), result[1].copy()

    acts = spy(script.Agent, "act", states)
    run = train({"lengths": [3]}, total_timesteps=24, eval_episodes=2)
    policy = script.load_policy(run.folder)
    for count in (0, 1, 2, 0, 1, 2):
        if count == 0:
            policy.reset()
        policy([count])
    acts = acts[-(2 * 6 + 6) :]  # two episodes of each kind of evaluation, and then the policy's
    for i, (state, _) in enumerate(acts):
        assert state.any() == bool(i % 3)
        assert i % 3 == 0 or (state == acts[i - 1][1]).all()


@recurrent
def test_periodic_evaluation_leaves_the_state_and_the_stack_alone(train):
    probe = {"lengths": [7], "observations": "random"}
    runs = [train(probe, frame_stack=3, eval_episodes=1, eval_frequency=n) for n in (0, 5)]
    assert len(runs[1].results["evaluations"]) > 5
    assert torch.equal(*(weights(run.folder) for run in runs))


@recurrent
def test_default_task_hides_its_velocities(script):
    with script.make_env(script.Args()) as env:
        env.reset(seed=0)
        assert (env.step(1)[0] != 0).tolist() == [True, False, True, False]
