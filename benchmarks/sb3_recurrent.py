"""Trains sb3-contrib's RecurrentPPO, and leaves a run folder that reads like a script's.

python -m benchmarks.sb3_recurrent --env-id ID --total-timesteps 100000 --seed 1 \\
    --run-dir "runs/memory/TASK/SB3 RecurrentPPO/seed=1"
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
import tyro
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization
from torch.utils.tensorboard import SummaryWriter

from onefile_rl.compare.runs import MODES

# From hyperparams/ppo_lstm.yml in RL Baselines3 Zoo 2.9.2: CartPoleNoVel-v1 and PendulumNoVel-v1.
# The Zoo has no POPGym task, so any task with discrete actions gets CartPole's.
CARTPOLE: dict[str, Any] = dict(
    n_envs=8,
    n_steps=32,
    batch_size=256,
    n_epochs=20,
    gamma=0.98,
    gae_lambda=0.8,
    learning_rate=LinearSchedule(1e-3, 0, 1),
    clip_range=LinearSchedule(0.2, 0, 1),
)
PENDULUM: dict[str, Any] = dict(
    n_envs=4, n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4
)
NETWORK = dict(lstm_hidden_size=64, net_arch=[64], activation_fn=torch.nn.ReLU, ortho_init=False)
EVALUATION_SEED = 10_000


def normalized(env_id: str, count: int, seed: int, **options: Any) -> VecNormalize:
    envs = make_vec_env(lambda: gym.make(env_id), count, seed)
    numeric = isinstance(envs.observation_space, gym.spaces.Box)
    return VecNormalize(envs, norm_obs=numeric, **options)


def main(
    env_id: str,
    total_timesteps: int,
    run_dir: Path,
    seed: int = 1,
    eval_episodes: int = 10,
) -> None:
    """Train and evaluate. Nothing is saved until the end, so a stopped run starts again.

    Args:
        env_id: a gymnasium id
        total_timesteps: the budget, which is rounded up to whole rollouts
        run_dir: gets args.json, results.json and the training episodes' charts
        seed: of the networks and the training environments
        eval_episodes: episodes of each kind in the evaluation
    """
    if (run_dir / "results.json").exists():
        sys.exit(f"error: {run_dir} already holds a run. Give another --run-dir.")
    torch.set_num_threads(1)
    with gym.make(env_id) as env:
        zoo = dict(PENDULUM if isinstance(env.action_space, gym.spaces.Box) else CARTPOLE)
    envs = normalized(env_id, zoo.pop("n_envs"), seed, gamma=zoo["gamma"])
    model = RecurrentPPO(
        "MlpLstmPolicy", envs, policy_kwargs=dict(NETWORK), seed=seed, device="cpu", **zoo
    )
    episodes: list[tuple[int, dict[str, float]]] = []

    def note_episodes(scope: dict[str, Any], _: Any) -> bool:
        episodes.extend(
            (model.num_timesteps, x["episode"]) for x in scope["infos"] if "episode" in x
        )
        return True

    start = time.perf_counter()
    model.learn(total_timesteps, note_episodes)
    seconds = time.perf_counter() - start

    returns: dict[str, Any] = {}
    for mode in MODES:
        frozen = normalized(env_id, 1, EVALUATION_SEED, training=False)
        sync_envs_normalization(envs, frozen)
        # This carries the LSTM's state through each episode, and gives raw returns.
        returns[mode], _ = evaluate_policy(
            model, frozen, eval_episodes, mode == "deterministic", return_episode_rewards=True
        )

    with SummaryWriter(str(run_dir)) as writer:
        for step, episode in episodes:
            writer.add_scalar("charts/episodic_return", episode["r"], step)
            writer.add_scalar("charts/episodic_length", episode["l"], step)
    settings = dict(algorithm="RecurrentPPO", env_id=env_id, total_timesteps=total_timesteps)
    settings |= dict(seed=seed, num_envs=envs.num_envs)
    updates = int(next(iter(model.policy.optimizer.state.values()))["step"])
    results = dict(global_step=model.num_timesteps, updates=updates, train_seconds=seconds)
    (run_dir / "args.json").write_text(json.dumps(settings))
    (run_dir / "results.json").write_text(json.dumps(results | {"eval": returns}))


if __name__ == "__main__":
    tyro.cli(main)
