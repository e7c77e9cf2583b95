"""What a policy remembers: ppo_recurrent's state, and the other scripts' stack of frames."""

import copy
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import ppo_recurrent
from harness import PPOS, ROOT, charts, is_discrete, only

recurrent = only(ppo_recurrent)
MIXED = spaces.Dict(gear=spaces.Discrete(3, start=-1), throttle=spaces.Box(0, 4, (1,)))


class Recall(gym.Env):
    """Shows a cue on the first step only, and pays up to 1 for the matching action five later."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = int(self.np_random.integers(2)), 0
        return [2 * self.cue - 1, 0], {}

    def step(self, action):
        self.count += 1
        if isinstance(action, dict):
            right = action["gear"] == 2 * self.cue - 1 and (action["throttle"][0] < 2) == self.cue
        else:
            right = (np.sum(action) > 0) == self.cue
        return [0, self.count / 6], float(right and self.count == 6), self.count == 6, False, {}


def assert_recalls(script, train, action_space, **changes):
    def make():
        return Recall(action_space)

    run = train(make_env=make, eval_episodes=20, hidden_sizes=(32,), gamma=0.9, **changes)
    assert np.mean(charts(run.dir)["charts/episodic_return"][-20:]) > 0.7  # 0.5 is a guess
    assert run.results["eval"]["deterministic"] == [1] * 20
    policy, env = script.load_policy(run.dir), make()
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
    memory = dict(memory_size=16, sequence_length=8, total_timesteps=5760 if envs > 1 else 2880)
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
    first, valid = torch.tensor(rows).split(2, 1)  # of two environments
    steps, real = ppo_recurrent.sequences(first, valid, length)
    in_order = torch.arange(valid.numel()).view_as(valid).T[valid.T]
    assert torch.equal(steps[real], in_order) and steps.shape[1] <= length
    pieces = [row[keep] for row, keep in zip(steps, real, strict=True)]
    for piece in pieces:
        assert not first.flatten()[piece[1:]].any() and len(set((piece % 2).tolist())) == 1
    for piece, following in pairwise(pieces):  # none is cut sooner than it must be
        assert (
            len(piece) == length or first.flatten()[following[0]] or (following[0] - piece[0]) % 2
        )


def test_log_probability_and_entropy_are_sums_over_both_kinds_of_part():
    mean, log_std = torch.tensor([[1.0]]), torch.tensor([2.0]).log()
    parts = [torch.tensor([[0.25, 0.75]]).log(), torch.tensor([[0.5, 0.5]]).log()]
    log_prob = ppo_recurrent.log_prob(torch.tensor([[3.0, 1, 0]]), mean, log_std, parts)
    assert log_prob.item() == pytest.approx(-2.1121 - 0.2877 - 0.6931, abs=1e-3)
    entropy = ppo_recurrent.mean_entropy(log_std, parts)
    assert entropy.item() == pytest.approx(2.1121 + 0.5623 + 0.6931, abs=1e-3)


@pytest.fixture
def updates(script, train, monkeypatch, spy):
    """Three rollouts on two environments, whose episodes end in and between rollouts, some by a
    time limit. For each: the networks that acted, the steps, and what the update made of them."""
    seen, update = [], script.Agent.update
    estimates = spy(script, "generalized_advantages")
    losses = spy(script, "clipped_policy_loss", lambda arguments, _: arguments[0].detach())

    def watched(agent, rollout, progress):
        networks = copy.deepcopy((agent.memory, agent.critic))
        rows = {name.removesuffix("s"): np.concatenate(x) for name, x in rollout.columns.items()}
        rows["env"] = [0, 1] * 12
        losses.clear()
        update(agent, rollout, progress)
        seen.append((*networks, rows, estimates[-1], losses[0]))

    monkeypatch.setattr(script.Agent, "update", watched)
    probe = {"lengths": [5, None], "max_episode_steps": 9, "observations": "random"}
    train(probe, num_envs=2, total_timesteps=72, learning_rate=0.05, norm_reward=False)
    return seen


@torch.no_grad()
def replayed(updates):
    """One step at a time, with each episode's own state: that state, V(s) and V(s') of each."""
    states = {}
    for memory, critic, rows, *_ in updates:
        steps = []
        for i, env in enumerate(rows["env"]):
            state = torch.zeros(1, 16) if rows["first"][i] else states[env]
            now, after = (
                torch.tensor(rows[x][i][None]) for x in ("observation", "next_observation")
            )
            features, states[env] = memory.step(now, state)
            values = critic(features), critic(memory.step(after, states[env])[0])
            steps.append((env, state[0], *(value.item() for value in values)))
        yield steps


@recurrent
def test_state_is_zero_at_a_start_and_carries_on_between_rollouts(updates):
    for (_, _, rows, *_), steps in zip(updates, replayed(updates), strict=True):
        assert any(rows["first"][2:])
        np.testing.assert_allclose(rows["state"], [x[1] for x in steps], atol=1e-6)
    assert np.abs(updates[1][2]["state"][:2]).min() > 0


@recurrent
def test_time_limit_bootstraps_with_the_episodes_own_state(updates):
    for (*_, estimate, _), steps in zip(updates, replayed(updates), strict=True):
        _, values, next_values, terminated, dones, *_ = estimate
        assert (dones[1:-1] & ~terminated[:-1]).any()
        found = torch.stack([values.flatten(), next_values.flatten()], 1)
        np.testing.assert_allclose(found, [x[2:] for x in steps], atol=1e-5)


@recurrent
def test_first_ratios_of_each_rollout_are_one(updates):
    for *_, ratios in updates:
        assert len(ratios) > 4
        torch.testing.assert_close(ratios, torch.ones_like(ratios), atol=2e-6, rtol=0)


def test_gradient_goes_back_through_a_sequence_and_never_across_a_start():
    args = ppo_recurrent.Args()
    encoder = ppo_recurrent.Encoder(ppo_recurrent.Layout(Recall.observation_space, args), args)
    observations = torch.linspace(-1, 1, 10).view(5, 2).requires_grad_()
    first = torch.tensor([1, 0, 1, 0, 0]).bool()[:, None]
    steps, real = ppo_recurrent.sequences(first, torch.ones_like(first), 4)
    memory = ppo_recurrent.Memory(encoder, 4)
    memory.unroll(observations[steps[real]], torch.zeros(2, 8), real)[4].sum().backward()
    assert (observations.grad.abs().sum(1) > 0).tolist() == [False, False, True, True, True]


@recurrent
def test_evaluation_and_a_loaded_policy_start_each_episode_from_nothing(script, train, spy):
    acts = spy(script.Agent, "act", lambda arguments, result: (arguments[2].clone(), result[1]))
    run = train({"lengths": [3]}, total_timesteps=24, eval_episodes=2)
    policy = script.load_policy(run.dir)
    for count in (0, 1, 2, 0, 1, 2):
        if count == 0:
            policy.reset()
        policy([count])
    assert len(acts) == 24 + 2 * 6 + 6
    for i, (state, _) in enumerate(acts):
        assert (state == acts[i - 1][1]).all() if i % 3 else not state.any()


@recurrent
def test_default_task_hides_its_velocities(script):
    with script.make_env(script.Args()) as env:
        env.reset(seed=0)
        assert (env.step(1)[0] != 0).tolist() == [True, False, True, False]


def test_memory_is_an_edit_above_the_divider():
    """The plumbing differs only in the kinds of action, of which ppo_recurrent takes more."""
    plumbings = set()
    for name in ("discrete", "recurrent"):
        plumbing = (ROOT / f"ppo_{name}.py").read_text("utf-8").partition("\n# ====")[2]
        actions = plumbing[plumbing.index("\nWHICH_SCRIPT") : plumbing.index("\ndef read_mask")]
        plumbings.add(plumbing.replace(actions, ""))
    assert len(plumbings) == 1
