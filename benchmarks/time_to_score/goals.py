"""The returns that each library is timed to, and the settings that it gets there with."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Goal:
    script: str
    env_id: str
    score: float
    frequency: int  # timesteps between evaluations
    episodes: int  # in each
    budget: int  # of both libraries, and the only setting that ours is given
    algorithm: str  # Stable-Baselines3's
    zoo: dict[str, Any]  # its settings, from the hyperparams folder of RL Baselines3 Zoo 2.9.2
    minutes: int = 30  # of training, after which a run of either library is given up


def ppo(env_id: str, score: float, **zoo: Any) -> Goal:
    settings = dict(normalize=True, n_steps=512) | zoo
    return Goal("ppo_continuous", env_id, score, 8192, 5, 1_000_000, "PPO", settings)


def sac(env_id: str, score: float) -> Goal:
    return Goal("sac", env_id, score, 2000, 5, 1_000_000, "SAC", dict(learning_starts=10_000))


def rainbow(env_id: str, score: float) -> Goal:
    zoo = dict(
        learning_rate=6.3e-4,
        batch_size=128,
        buffer_size=50_000,
        learning_starts=0,
        target_update_interval=250,
        train_freq=4,
        gradient_steps=-1,
        exploration_fraction=0.12,
        exploration_final_eps=0.1,
        policy_kwargs=dict(net_arch=[256, 256]),
    )
    return Goal("rainbow", env_id, score, 2000, 10, 100_000, "DQN", zoo)


WIDE = dict(net_arch=[256, 256], activation_fn=nn.ReLU, ortho_init=False, log_std_init=-2)
GOALS = {
    "ppo-halfcheetah": ppo(
        *("HalfCheetah-v5", 3000),
        batch_size=64,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.92,
        learning_rate=2.0633e-5,
        clip_range=0.1,
        ent_coef=0.000401762,
        vf_coef=0.58096,
        max_grad_norm=0.8,
        policy_kwargs=WIDE,
    ),
    "ppo-hopper": ppo(
        *("Hopper-v5", 1500),  # standing still pays about 1,000, here and on Walker2d
        batch_size=32,
        n_epochs=5,
        gamma=0.999,
        gae_lambda=0.99,
        learning_rate=9.80828e-5,
        clip_range=0.2,
        ent_coef=0.00229519,
        vf_coef=0.835671,
        max_grad_norm=0.7,
        policy_kwargs=WIDE,
    ),
    "ppo-walker2d": ppo(
        *("Walker2d-v5", 1500),
        batch_size=32,
        n_epochs=20,
        gamma=0.99,
        gae_lambda=0.95,
        learning_rate=5.05041e-5,
        clip_range=0.1,
        ent_coef=0.000585045,
        vf_coef=0.871923,
        max_grad_norm=1,
    ),
    "ppo-lunarlander": Goal(
        *("ppo_discrete", "LunarLander-v3", 200, 16_384, 10, 1_000_000, "PPO"),
        zoo=dict(
            n_envs=16,
            n_steps=1024,
            batch_size=64,
            n_epochs=4,
            gamma=0.999,
            gae_lambda=0.98,
            ent_coef=0.01,
        ),
    ),
    "sac-halfcheetah": sac("HalfCheetah-v5", 2000),
    "sac-hopper": sac("Hopper-v5", 500),
    "rainbow-acrobot": rainbow("Acrobot-v1", -100),
    "rainbow-lunarlander": rainbow("LunarLander-v3", 100),
}
