"""The worked edits of sac.py: TD3, DroQ and hindsight replay."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from goals import Reach
from harness import checkpoint, transitions_in

SMALL = dict(hidden_sizes=(32, 32), batch_size=64, learning_starts=100, eval_episodes=0)


def test_td3_delays_its_actor_follows_it_with_a_target_and_resumes(patched):
    td3 = patched("td3")
    td3.train(td3.Args(total_timesteps=200, run_dir="whole", **SMALL | {"tau": 1.0}))
    td3.train(td3.Args(resume="whole", total_timesteps=301))
    saved = checkpoint("whole")
    steps = {
        name: int(x["state"][0]["step"])
        for name, x in saved["attributes"].items()
        if "optim" in name
    }
    assert steps == {"critic_optimizer": 201, "actor_optimizer": 100}
    actor, target = (saved["weights"][f"{x}.1.weight"] for x in ("actor", "target_actor"))
    torch.testing.assert_close(actor, target)
    policy = td3.load_policy("whole")
    noisy = [policy([1, 0, 0], deterministic=False) - policy([1, 0, 0]) for _ in range(200)]
    assert 0.1 < np.std(noisy) < 0.25  # σ is 0.1, and Pendulum's bounds are ±2


def test_td3s_target_is_the_lower_critic_at_the_smoothed_target_action(patched, spy, monkeypatch):
    td3 = patched("td3")
    td3.train(td3.Args(total_timesteps=120, run_dir="run", **SMALL))
    agent, targets = td3.load_policy("run").agent, spy(td3, "critic_loss", lambda x, _: x[1])
    monkeypatch.setattr(torch, "randn_like", lambda _: torch.tensor([[1.0], [-9.0]]))
    after = torch.randn(2, 3)
    actions = agent.target_actor(after) + torch.tensor([[0.2], [-0.5]])
    expected = 1 + 0.5 * agent.target_critics(after, actions.clamp(-1, 1)).amin(1)
    agent.learn(-after, actions, torch.ones(2), torch.full((2,), 0.5), after)
    torch.testing.assert_close(targets[0], expected)


def test_droq_has_dropout_in_every_pass_through_the_critics_across_a_resume(patched, spy):
    droq = patched("droq")
    modes = spy(droq.TwinCritics, "forward", lambda x, _: [y.training for y in x[0].modules()][-1])
    droq.train(droq.Args(total_timesteps=101, run_dir="run", **SMALL))
    droq.train(droq.Args(resume="run", total_timesteps=102))
    assert modes == [True] * 2 * (20 + 20 + 1)  # their own, the target's, and the actor's one
    optimizers = checkpoint("run")["attributes"]
    steps = [optimizers[f"{x}_optimizer"]["state"][0]["step"] for x in ("critic", "actor")]
    assert steps == [40, 2]


def test_hindsight_replays_each_step_with_later_goals_and_resumes(patched, spy):
    her = patched("hindsight")
    batches = spy(her.Replay, "add", lambda arguments, _: list(transitions_in(arguments[1])))
    her.train(her.Args(total_timesteps=100, run_dir="run", **SMALL), make_env=Reach)
    assert her.train(her.Args(resume="run", total_timesteps=120), make_env=Reach)["updates"] == 20
    added = sum(batches, [])
    real, again = added[:5], added[5:25]
    assert real[-1].done and checkpoint("run")["experience"]["added"] == len(added) > 4 * 120
    for index, step in enumerate(again):
        own, goal = real[index // 4], step.observation[2:].tolist()
        assert goal in [x.next_observation[:2].tolist() for x in real[index // 4 :]]
        assert step.next_observation.tolist() == [*own.next_observation[:2], *goal]
        assert step.action == pytest.approx(own.action)
        assert step.observation[:2] == pytest.approx(own.observation[:2])
        reached = np.linalg.norm(own.next_observation[:2] - goal) < 0.1
        assert (step.reward, step.terminated) == (reached - 1, reached)
    assert {step.reward for step in again} == {0, -1}


def test_hindsight_gives_compute_reward_each_environments_own_info(patched):
    own = [{"force": 2.0, "arm": {"bent": True}}, {"arm": {"bent": False}}]
    envs = [Reach(), Reach()]
    for env, info in zip(envs, own):
        env.info = info
    _, infos = gym.vector.SyncVectorEnv([partial(gym.Wrapper, env) for env in envs]).reset()
    her = patched("hindsight")
    assert [her.info_of(env, infos) for env in range(2)] == own


def test_hindsight_refuses_a_task_without_goals(patched):
    her = patched("hindsight")
    with pytest.raises(her.RunError, match="goals"):
        her.train(her.Args())
