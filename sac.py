# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.32", "gymnasium>=1.4", "numpy>=2.4", "tensorboard>=2.22", "torch>=2.13",
#     "tyro>=1.0.17",
# ]
# ///
"""Soft Actor-Critic, with a learned temperature.

Haarnoja et al. 2018, https://arxiv.org/abs/1812.05905

    python sac.py --env-id HalfCheetah-v5 --preset short-budget --run-dir runs/a
    python sac.py --resume runs/a --total-timesteps 200_000
    python sac.py --evaluate runs/a

    Eq. 3, 5     soft value, and the critics' objective J_Q     soft_target, critic_loss
    Eq. 8, 26    reparameterised action, and its log π          squashed_sample
    Eq. 9        policy objective J_π                           policy_loss
    Eq. 18       temperature objective J(α)                     temperature_loss
    Algorithm 1  the loop, and one gradient step                train, Agent.learn

Unlike the paper:

- A time limit is no ending: the transition keeps its discount and its true next observation
  (Replay.add).
- Observations and values are scaled, so that a task may be in any units (the second part).
- The warm-up's random actions are correlated in time. Independent ones miss a distant goal.
- The rates and τ are higher, and α starts lower, for quicker progress on short budgets.

--preset paper turns the last three off, and has the values of Table 1. As in the authors' code,
it keeps a warm-up of uniform actions. --preset short-budget is for about 100,000 timesteps. It is
CrossQ (Bhatt et al. 2024, https://arxiv.org/abs/1902.05605) with narrow critics, torch's plain
batch norm in those alone, and no delay of the actor.
"""

import json
import random
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from itertools import pairwise
from math import ceil, log, pi, sqrt
from numbers import Integral
from os import fsync
from pathlib import Path
from shlex import quote
from signal import SIG_IGN, getsignal, raise_signal
from statistics import fmean
from time import monotonic, time_ns
from traceback import format_stack
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from filelock import FileLock, Timeout
from gymnasium import spaces
from gymnasium.error import UnregisteredEnv
from gymnasium.spaces import (
    Box,
    Dict,
    Tuple,
    flatdim,
    flatten,
    flatten_space,
    unflatten,
)
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy import ndarray
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

# ---- Settings ------------------------------------------------------------------------------------


class Layered(type):
    def __call__(cls, **given: Any) -> Any:  # Args(...) fills in its preset, or its saved run
        return super().__call__(**settings_for(cls, given))


@dataclass(frozen=True, kw_only=True)
class Args(metaclass=Layered):
    """Train SAC. A timestep is one action in one environment; counts sum over environments."""

    hidden_sizes: tuple[int, ...] = (256, 256)  # layer widths, of the actor and of each critic
    buffer_size: int = 1_000_000  # transitions kept for replay
    batch_size: int = 256  # transitions in an update
    learning_starts: int | None = None  # timesteps of random actions; None goes by the budget
    pink_noise: bool = True  # correlate those random actions in time, to reach distant goals
    updates_per_timestep: float = 1.0  # may be a fraction: 0.25 is one update in 4 timesteps
    gamma: float = 0.99  # discount for each timestep (γ)
    tau: float = 0.02  # how far the target critics move toward the critics in an update (τ)
    policy_lr: float = 1e-3  # Adam's step size for the actor (λ_π)
    q_lr: float = 1e-3  # Adam's step size for the critics and the temperature (λ_Q, λ)
    anneal_lr: bool = False  # lower both rates linearly to 0 over the budget
    adam_beta1: float = 0.9  # Adam's momentum (β1)
    alpha: float = 0.2  # the temperature (α), in the values' units; with --autotune, at the start
    autotune: bool = True  # learn the temperature; --no-autotune holds it at --alpha
    entropy_per_dimension: float = -1.0  # the entropy that α aims for, for each action dimension
    crossq: bool = False  # batch norm in the critics, in place of target critics and τ
    norm_obs: bool = True  # standardise each observed number by its recent mean and spread
    clip_obs: float | None = None  # clip it at this many spreads; None only shrinks far readings
    norm_reward: bool = True  # learn values in units that fit; off with --no-autotune
    bootstrap_timelimit: bool = True  # a time limit is no ending, unless the time left is observed
    preset: Literal["standard", "short-budget", "paper"] = "standard"  # a set of defaults

    env_id: str = "Pendulum-v1"  # a gymnasium id; module:Name-v0 finds module.py in this folder
    total_timesteps: int = 10_000  # the budget
    num_envs: int = 1  # environments stepped together
    env_kwargs: dict = field(default_factory=dict)  # a JSON object passed to gym.make
    seed: int = 1  # the same seed on the CPU gives the same weights
    native_envs: bool = False  # build them all through the id's vector_entry_point
    frame_stack: int = 1  # the policy sees this many of the latest observations
    convolutions: Literal["auto", "small", "nature", "data-efficient", "none"] = "auto"
    """the layers that read an image: auto is nature from 36 pixels a side, and small below"""
    pad_images: bool = True  # pad with zeros where a stride would skip the last rows or columns

    run_dir: str | None = None  # default: runs/{env}__{script}__{seed}__{time}
    resume: str | None = None  # carry on the run in this folder; flags given beside it win
    same_task: bool = False  # with --resume: a new --env-id or --env-kwargs is still the same task
    init_from: str | None = None  # start a new run from this folder's policy, and its settings
    evaluate: str | None = None  # score the policy in this folder
    eval_episodes: int = 10  # episodes of each kind in an evaluation; 0 for no evaluation
    eval_frequency: int = 0  # also evaluate this often, in timesteps, and keep RUN_DIR/best
    eval_max_steps: int = 10_000  # with no time limit, cut here, or at twice training's longest
    device: str = "auto"  # auto (CUDA if there is any), cpu, cuda, cuda:1, ...
    threads: int = 1  # torch's CPU threads
    bfloat16: bool = True  # learn with hidden layers in bfloat16, if the CPU has it


ALGORITHM = "sac"
HAS_BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)  # emulated, it is slower
PRESETS: dict = {  # defaults, which any flag overrides
    "standard": {},
    "paper": dict(
        total_timesteps=1_000_000,
        policy_lr=3e-4,
        q_lr=3e-4,
        tau=0.005,
        alpha=1.0,  # as in the authors' code
        pink_noise=False,
        norm_obs=False,
        norm_reward=False,
        bfloat16=False,
    ),
    "short-budget": dict(
        total_timesteps=100_000,
        batch_size=128,
        crossq=True,
        adam_beta1=0.5,  # momentum lags behind targets that move at every update
        anneal_lr=True,
        entropy_per_dimension=-0.25,  # at -1, α can collapse, and Hopper learns only to stand
    ),
}

# ---- Equations -----------------------------------------------------------------------------------


def squashed_sample(outputs: Tensor, deterministic: bool = False) -> tuple:
    """The action tanh(u) and its log π, for u = mean + std * noise. [B, 2A] -> [B, A], [B]"""
    mean, log_std = outputs.chunk(2, dim=-1)
    log_std = log_std.clamp(-20, 2)  # so that the spread can neither vanish nor explode
    noise = torch.zeros_like(mean) if deterministic else torch.randn_like(mean)
    u = mean + log_std.exp() * noise
    log_gaussian = -0.5 * (noise.square() + log(2 * pi)) - log_std
    # log(1 - tanh(u)²), in a form that stays finite where tanh(u) rounds to ±1
    log_slope = 2 * (log(2) - u - softplus(-2 * u))
    return u.tanh(), (log_gaussian - log_slope).sum(-1)


def soft_target(
    rewards: Tensor,  # [B]
    discounts: Tensor,  # [B], 0 at a terminal state, and otherwise γ: at a time limit too
    next_qs: Tensor,  # [B, 2], from the target critics, at a fresh action
    next_log_probs: Tensor,  # [B], of that action
    alpha: Tensor,
) -> Tensor:  # [B]
    return rewards + discounts * (next_qs.amin(-1) - alpha * next_log_probs)


def critic_loss(qs: Tensor, targets: Tensor) -> Tensor:  # [B, 2], [B] -> []
    """J_Q, summed over the two critics."""
    return 0.5 * (qs - targets[:, None]).square().sum(-1).mean()


def policy_loss(qs: Tensor, log_probs: Tensor, alpha: Tensor) -> Tensor:  # [B, 2], [B]
    """J_π, by the lower critic, which offsets the bias of maximising a noisy estimate."""
    return (alpha * log_probs - qs.amin(-1)).mean()


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Lowers α while the policy's entropy is above the target, and raises it while below."""
    return log_alpha.exp() * (entropy - target_entropy)


# ---- Networks ------------------------------------------------------------------------------------


class Float32Linear(nn.Linear):
    @torch.autocast("cpu", enabled=False)  # bfloat16's 3 digits cannot tell close values apart
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def mlp(sizes: Sequence, batch_norm: bool = False) -> nn.Sequential:
    layers: list = []
    for inputs, outputs in pairwise(sizes[:-1]):
        linear = nn.Linear if layers else Float32Linear  # the first reads the task's own numbers
        layers += [linear(inputs, outputs), nn.ReLU()]
        if batch_norm:  # with a smaller ε, a unit that seldom fires is magnified 300-fold
            layers.append(nn.BatchNorm1d(outputs, eps=1e-3, momentum=0.01))
    return nn.Sequential(*layers, Float32Linear(*sizes[-2:]))


class TwinCritics(nn.Module):
    def __init__(self, args: Args, task: "Task") -> None:
        super().__init__()
        self.encoder = Encoder(args, task)
        sizes = (self.encoder.size + task.actions.size, *args.hidden_sizes, 1)
        self.twins: Any = nn.ModuleList(mlp(sizes, args.crossq) for _ in range(2))

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:  # [B, 2]
        inputs = torch.cat([self.encoder(observations), actions], dim=-1)
        return torch.cat([critic(inputs) for critic in self.twins], dim=-1)


@torch.no_grad()
def polyak_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    for slow, fast in zip(target.parameters(), online.parameters()):
        slow.lerp_(fast, tau)  # τ of the way
    for old, new in zip(target.buffers(), online.buffers()):
        old.copy_(new)


# ---- Agent ---------------------------------------------------------------------------------------


class Agent(nn.Module):
    """Its modules, optimisers, tensors and numbers are saved with a run."""

    def __init__(self, args: Args, task: "Task") -> None:
        super().__init__()
        self.args = args
        encoder = Encoder(args, task)  # standardises, and convolves any image
        sizes = (encoder.size, *args.hidden_sizes, 2 * task.actions.size)
        self.actor: Any = nn.Sequential(encoder, *mlp(sizes))  # a Gaussian's mean and log spread
        self.critics = TwinCritics(args, task)
        self.target_critics = deepcopy(self.critics).requires_grad_(False)
        for critics in (self.critics, self.target_critics):  # one set of statistics for all
            critics.encoder.normalizers = encoder.normalizers
        # Its log is learned, which keeps α positive. 0 has none.
        self.log_alpha = nn.Parameter(torch.tensor(log(args.alpha or 1e-30)))
        # When the values' scale moves, these layers are rescaled to keep them (Pop-Art).
        outputs = [twin[-1] for twin in (*self.critics.twins, *self.target_critics.twins)]
        self.value_scale = ValueScale(outputs)
        self.to(args.device).eval()  # except for the passes that a network learns from
        adam = partial(torch.optim.Adam, betas=(args.adam_beta1, 0.999), fused=True)
        self.actor_optimizer = adam(self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = adam(self.critics.parameters(), args.q_lr)
        self.temperature_optimizer = adam([self.log_alpha], args.q_lr)
        self.timesteps = self.updates = 0
        self.charts: dict = {}  # a number put here is charted

    def forward(self, observations: Tensor, deterministic: bool = True) -> Tensor:
        """Actions in [-1, 1], so that the entropy target means the same on every task."""
        return squashed_sample(self.actor(observations), deterministic)[0]

    @torch.inference_mode()
    def act(self, observations: ndarray, deterministic: bool = False) -> Tensor:
        return self(torch.as_tensor(observations, device=self.args.device), deterministic)

    def update(self, replay: "Replay", progress: float) -> None:
        """Learn from one batch. `progress` is the share of the budget spent."""
        args = self.args
        if args.anneal_lr:
            for adam in (self.actor_optimizer, self.critic_optimizer, self.temperature_optimizer):
                adam.param_groups[0]["lr"] = adam.defaults["lr"] * (1 - progress)
        if self.updates % 200 == 0:
            measure_scales(self, replay)
        batch = replay.sample(args.batch_size)
        # Values are learned less their mean, which takes (1 - discount) × mean from each reward.
        batch["rewards"] = self.value_scale(batch["rewards"], batch["discounts"])
        tensors = {name: torch.as_tensor(x, device=args.device) for name, x in batch.items()}
        with torch.autocast("cpu", enabled=args.bfloat16 and HAS_BFLOAT16, cache_enabled=False):
            self.charts |= self.learn(**tensors)
        self.updates += 1

    def learn(
        self,
        observations: Tensor,
        actions: Tensor,
        rewards: Tensor,
        discounts: Tensor,
        next_observations: Tensor,
    ) -> dict:
        """One gradient step each for the critics, the actor and α. It gives numbers to chart."""
        args = self.args
        with torch.no_grad():
            alpha = self.log_alpha.exp() if args.autotune else rewards.new_tensor(args.alpha)
            next_actions, next_log_probs = squashed_sample(self.actor(next_observations))
        self.critics.train()
        if args.crossq:  # one batch, so that batch norm treats both halves alike
            both = torch.cat([observations, next_observations])
            qs, next_qs = self.critics(both, torch.cat([actions, next_actions])).chunk(2)
        else:
            qs = self.critics(observations, actions)
            next_qs = self.target_critics(next_observations, next_actions)
        self.critics.eval()
        targets = soft_target(rewards, discounts, next_qs.detach(), next_log_probs, alpha)
        q_loss = critic_loss(qs, targets)
        self.critic_optimizer.zero_grad()
        q_loss.backward()
        self.critic_optimizer.step()

        self.actor.train()
        new_actions, log_probs = squashed_sample(self.actor(observations))
        self.actor.eval()
        actor_loss = policy_loss(self.critics(observations, new_actions), log_probs, alpha)
        self.actor_optimizer.zero_grad()
        actor_loss.backward(inputs=list(self.actor.parameters()))  # and not the critics' weights
        self.actor_optimizer.step()

        entropy = -log_probs.detach().mean()
        if args.autotune:
            target_entropy = args.entropy_per_dimension * actions.shape[1]
            self.temperature_optimizer.zero_grad()
            temperature_loss(self.log_alpha, entropy, target_entropy).backward()
            self.temperature_optimizer.step()
        if not args.crossq:
            polyak_update(self.target_critics, self.critics, args.tau)
        charts = dict(qf_loss=q_loss, actor_loss=actor_loss, alpha=alpha, entropy=entropy)
        charts["q_values"] = self.value_scale.unscaled(qs.mean())
        return {f"losses/{name}": x.detach() for name, x in charts.items()}


# ---- Experience ----------------------------------------------------------------------------------


class Step(NamedTuple):
    """One step of N environments, with a row for each. Their `info` is in `envs.infos`."""

    valid: ndarray  # the row is a transition, and not the reset that follows an ending
    observations: ndarray  # flat; in a reset's row, the last one of the episode that ended
    actions: ndarray  # in the agent's units
    rewards: ndarray
    next_observations: ndarray  # at an episode's end, its true last observation
    # No bootstrap. With --no-bootstrap-timelimit, `envs.step` sets it at a time limit too.
    terminated: ndarray  # the action reached a terminal state
    dones: ndarray  # the episode is over, at a terminal state or at a time limit


class Replay:
    """The latest transitions, in a ring, sampled uniformly."""

    def __init__(self, args: Args, envs: "Environments") -> None:
        self.gamma = args.gamma
        self.size = int(args.buffer_size)
        self.added = 0
        self.columns = dict(
            observations=np.zeros((self.size, envs.size), envs.dtype),
            actions=np.zeros((self.size, envs.actions.size), np.float32),
            rewards=np.zeros(self.size, np.float32),
            discounts=np.zeros(self.size, np.float32),
            next_observations=np.zeros((self.size, envs.size), envs.dtype),
        )

    def add(self, step: Step) -> None:
        # Only a terminal state zeroes the discount. At a time limit the future is unseen, not void.
        values = step._asdict() | {"discounts": self.gamma * ~step.terminated}
        for row in step.valid.nonzero()[0]:
            for name, column in self.columns.items():
                column[self.added % self.size] = values[name][row]
            self.added += 1

    def at(self, rows: Any) -> dict:  # of the filled rows; `...` is all of them
        return {name: column[: self.added][rows] for name, column in self.columns.items()}

    def sample(self, batch_size: int) -> dict:
        return self.at(torch.randint(min(self.added, self.size), [batch_size]).numpy())

    def state_dict(self) -> dict:
        return {"added": self.added} | {k: torch.from_numpy(x) for k, x in self.at(...).items()}

    def load_state_dict(self, state: dict) -> None:
        self.added = state["added"]
        for name, column in self.at(...).items():
            column[:] = state[name].numpy()


# ---- Training ------------------------------------------------------------------------------------


def make_env(args: Args) -> Any:
    """The task, as it is scored and as load_policy's caller sees it. Add its wrappers here."""
    return gym_make(args)


def train(args: Args, on_evaluation: Any = None, make_env: Any = None) -> dict:
    """Algorithm 1. `make_env()` replaces --env-id. It gives what results.json holds."""
    if args.learning_starts is None:  # after only 2,000, HalfCheetah often runs on its back
        args = replace(args, learning_starts=10_000 if args.total_timesteps >= 20_000 else 2_000)
    with started(args, Replay, on_evaluation, make_env) as (envs, agent, replay, run):
        warm_up = random_actions(envs)
        owed = 0.0  # updates, by the timestep, so that --num-envs changes no schedule
        while agent.timesteps < args.total_timesteps:
            progress = agent.timesteps / args.total_timesteps
            if agent.timesteps < args.learning_starts:
                step = envs.step(next(warm_up))
            else:
                step = envs.step(agent.act(envs.observations))
            replay.add(step)
            for _ in step.valid.nonzero()[0]:
                agent.timesteps += 1
                if agent.timesteps > args.learning_starts:
                    owed += args.updates_per_timestep
            while owed >= 1:
                agent.update(replay, progress)
                owed -= 1
            run.tick(step)  # charts, checkpoints and evaluations
    return agent.results


# ==================================================================================================
# The paper ends here. Next is what lets it take any task: scales that no one number can move far,
# convolutions for images, and exploration.
# ==================================================================================================

# The networks or the replay are built on them.
FIXED_ON_RESUME = """preset init_from hidden_sizes crossq convolutions pad_images frame_stack
    norm_obs clip_obs norm_reward buffer_size gamma bootstrap_timelimit""".split()


def preset_for(settings: dict) -> dict:
    if settings["autotune"]:
        return PRESETS[settings["preset"]]
    return PRESETS[settings["preset"]] | {"norm_reward": False}  # a fixed α is in the task's units


# ---- Scales --------------------------------------------------------------------------------------

KNEE = 5.0  # in spreads: beyond it, a reading grows only as its logarithm does
FAR = 10.0  # in spreads: the furthest that one reward can stand out from those that recur
OUTPUT_STD = 10.0  # the spread of the returns, in the units that a network gives


def winsorized(values: ndarray) -> ndarray:  # [B] -> [B]
    # The highest and lowest values become the next ones in, so a size counts once it recurs.
    ordered = np.sort(values)
    return values.clip(ordered[1], ordered[-2]) if len(values) > 2 else values


def without_outliers(readings: ndarray) -> ndarray:  # [B] -> [B]
    # Also pulls in what is far from the other readings, such as a code for "nothing in range".
    readings = winsorized(readings.astype(float))
    distinct = np.unique(readings)  # so that a code is one value, however common
    middle = np.median(distinct)
    reach = 3 * np.quantile(abs(distinct - middle), 0.95, method="lower")
    return readings.clip(middle - reach, middle + reach)


# A mean and a spread that follow recent experience, and settle as a run goes on.
class Scale(nn.Module):
    def __init__(self, shape: Sequence, std: float) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))  # of measurements
        self.mean = nn.Buffer(torch.zeros(shape))
        self.std = nn.Buffer(torch.full(shape, std))

    def blend(self, mean: Any, variance: Any) -> None:
        share = 4 / (4 + self.count)  # the earlier half of a run ends up with 1/16 in all
        shift = self.mean.new_tensor(mean) - self.mean
        variance = (self.std**2 + share * shift**2).lerp(shift.new_tensor(variance), share)
        self.mean += share * shift  # type: ignore[misc]
        self.std.copy_(variance.sqrt().maximum(1e-6 * abs(self.mean) + 1e-8))  # above rounding
        self.count += 1  # type: ignore[misc]


# The units in which values are learned: a network gives (value - mean) / unit.
class ValueScale(Scale):
    def __init__(self, output_layers: list) -> None:
        super().__init__((), OUTPUT_STD)
        self.output_layers = output_layers
        self.limits = nn.Buffer(torch.tensor([-3e38, 3e38]))  # of a TD error

    @property
    def unit(self) -> float:
        return self.std.item() / OUTPUT_STD

    def forward(self, rewards: ndarray, discounts: ndarray) -> ndarray:
        # The rewards that make V = r + discount × V' hold in the network's units.
        td_errors = rewards - (1 - discounts) * self.mean.item()  # if V were the mean everywhere
        return (td_errors.clip(*self.limits.tolist()) / self.unit).astype(np.float32)

    def unscaled(self, values: Tensor) -> Tensor:
        return self.mean + self.std / OUTPUT_STD * values

    @torch.no_grad()
    def measure(self, rewards: ndarray, discounts: ndarray) -> None:
        # Pop-Art (van Hasselt et al. 2016): as the units move, learned values stay the same.
        old_mean = self.mean.item()
        old_unit = self.unit
        weights = np.maximum(1 - discounts, 1e-4, dtype=float)  # γ may be 1
        rewards = weights * winsorized(rewards / weights)
        mean = rewards.sum() / weights.sum()
        td_errors = rewards - (1 - discounts) * mean
        # The variance of a return, if its steps were independent: Σ δ² / Σ (1 - d²).
        self.blend(mean, td_errors @ td_errors / (weights @ (1 + discounts)))
        self.limits[0] = td_errors.min() - FAR * self.std
        self.limits[1] = td_errors.max() + FAR * self.std
        if self.count > 1:  # before that, nothing was learned
            for layer in self.output_layers:
                for weight in layer.parameters():
                    weight *= old_unit / self.unit
                layer.bias += (old_mean - self.mean) / self.unit


# Standardises each number on its own, or each channel of an image of bytes.
class Normalizer(Scale):
    clip: Any  # --clip-obs

    def forward(self, x: Tensor) -> Tensor:
        if self.std.ndim == 0:  # --no-norm-obs
            return x / self.std
        z = (x - self.mean) / self.std
        if self.clip:
            return z.clamp(-self.clip, self.clip)
        near = z.clamp(-KNEE, KNEE)
        return near + (z - near).abs().log1p() * z.sign()  # far readings stay small, and differ

    def measure(self, batch: Tensor) -> None:
        readings = batch.numpy(force=True)
        if readings.shape[1:] == self.mean.shape:
            readings = np.apply_along_axis(without_outliers, 0, readings)
        else:  # each pixel is a reading of its channel, and no byte can be far from the rest
            readings = np.moveaxis(readings, 1, 3).reshape(-1, *self.mean.shape)
        mean = readings.mean(0)
        # What does not vary keeps its spread, or the least change would later seem huge.
        kept = self.std.numpy(force=True) ** 2
        if self.count == 0:
            kept += mean**2  # it starts at about its own size, or 1
        constant = np.isclose(readings, mean, rtol=1e-6).all(0)  # but for rounding
        self.blend(mean, np.where(constant, kept, readings.var(0)))


# ---- Images --------------------------------------------------------------------------------------

CONVOLUTIONS = {  # filters, kernel and stride of each layer
    "small": [(16, 3, 1)],
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "data-efficient": [(32, 5, 5), (64, 5, 5)],
}


def is_bytes(space: Any) -> bool:
    return space.dtype in (np.uint8, bool)


def is_image(space: Any) -> bool:
    # A 3-D Box, or a 2-D one of bytes, with 3 pixels a side or more.
    ranks = (2, 3) if is_bytes(space) else (3,)
    return isinstance(space, Box) and len(space.shape) in ranks and sorted(space.shape)[-2] > 2


def as_images(frames: Tensor, box: Any) -> Tensor:  # [B, frames, size] -> [B, frames × C, H, W]
    first, middle, last = shape = (1, *box.shape)[-3:]
    images = frames.unflatten(2, shape)
    # Two equal neighbours are the height and width. Otherwise, the shorter end is the channels.
    if first == middle or (middle != last and first >= last):
        images = images.movedim(4, 2)
    return images.flatten(1, 2).contiguous(memory_format=torch.channels_last)  # faster


def convolutions(args: Args, images: Tensor) -> nn.Sequential:
    name = args.convolutions.replace("auto", "nature" if min(images.shape[2:]) >= 36 else "small")
    layers = nn.Sequential()
    for filters, kernel, stride in CONVOLUTIONS[name]:
        _, channels, *sides = layers(images).shape
        # Enough padding that the last stride reaches the last pixel.
        padding = [ceil((kernel - n) % stride / 2) * args.pad_images for n in sides]
        layers.extend([nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU()])  # type: ignore
    return layers.append(nn.Flatten())


# A flat observation to features: it is standardised, and any image in it is convolved.
class Encoder(nn.Module):
    def __init__(self, args: Args, task: "Task") -> None:
        super().__init__()
        self.spaces = task.parts
        self.widths = task.widths
        self.rows_at_once = min(1000, 16 + 2_000_000 // task.size)  # that fit as floats
        self.has_images = args.convolutions != "none" and any(map(is_image, task.parts))
        self.normalizers: Any = nn.ModuleList()
        self.towers = nn.ModuleList()
        blank = torch.zeros(1, task.size)
        for space, x in zip(task.parts, self.split(blank)):
            shape = x.shape[1:]
            brightest = 1.0
            if x.ndim == 4 and is_bytes(space):  # floats may be a table, of prices and volumes
                shape = (shape[0], 1, 1)
                brightest = float(space.high.max())
            self.normalizers.append(Normalizer(shape if args.norm_obs else (), brightest))
            self.normalizers[-1].clip = args.clip_obs  # type: ignore[assignment]
            self.towers.append(convolutions(args, x) if x.ndim == 4 else nn.Identity())
        self.size = self(blank).shape[1]

    def split(self, observations: Tensor) -> list:
        if not self.has_images:
            return [observations]
        frames = observations.unflatten(1, (-1, sum(self.widths)))
        parts = zip(frames.split(self.widths, 2), self.spaces)
        return [as_images(x, space) if is_image(space) else x.flatten(1) for x, space in parts]

    def forward(self, observations: Tensor) -> Tensor:
        if not self.has_images:
            (normalizer,) = self.normalizers
            return normalizer(observations)
        parts = zip(self.split(observations), self.normalizers, self.towers)
        return torch.cat([tower(normalizer(x)) for x, normalizer, tower in parts], 1)

    def measure(self, sample: Tensor) -> None:
        for normalizer, part in zip(self.normalizers, self.split(sample)):
            normalizer.measure(part)


# ---- Following the scales ------------------------------------------------------------------------


def measure_scales(agent: Agent, replay: Replay) -> None:
    # Bring the scales up to date with the replay.
    held = replay.at(...)
    if agent.args.norm_obs:  # no row is drawn twice, or its readings would seem to have recurred
        encoder = agent.actor[0]
        rows = torch.randperm(len(held["rewards"]))[: encoder.rows_at_once]
        sample = torch.from_numpy(held["observations"])[rows].to(agent.args.device)
        encoder.measure(sample)
    if agent.args.norm_reward:
        agent.value_scale.measure(held["rewards"], held["discounts"])
        agent.charts["charts/reward_scale"] = agent.value_scale.unit


# ---- Exploration ---------------------------------------------------------------------------------


def random_actions(envs: "Environments") -> Iterator:
    """Uniform on [-1, 1]. A slow part makes them a coarse pink noise (Eberhard et al. 2023)."""
    # Less of the variance is slow with more joints, or HalfCheetah topples and runs on its back.
    share = 1 / (1 + envs.actions.size) if envs.args.pink_noise else 0
    slow = torch.zeros(envs.count, envs.actions.size)
    while True:
        renewed = envs.lengths % 32 == 0  # which includes an episode's start
        slow[renewed] = torch.randn_like(slow)[renewed]
        noise = torch.normal(sqrt(share) * slow, sqrt(1 - share))
        yield (noise / sqrt(2)).erf()  # which makes a normal draw uniform


# ---- Starting from another run's policy ----------------------------------------------------------


def start_anew(agent: Agent) -> None:
    # After --init-from, the task may be in other units: a scale's next measurement stands alone.
    for module in agent.modules():
        if isinstance(module, Scale):
            module.count.zero_()
    # α is what it is at any start.
    nn.init.constant_(agent.log_alpha, log(agent.args.alpha or 1e-30))


# ==================================================================================================
# Running it: settings, environments, evaluation, the run's folder and the command line. It is the
# same in every script but for the section on actions, and none of it changes what is learned.
# ==================================================================================================


class RunError(Exception):
    """A problem that the user can put right. The command line shows it with no traceback."""


def require(holds: Any, message: str) -> None:
    if not holds:
        raise RunError(message)


def say(*words: Any) -> None:
    with suppress(OSError):  # the reader may be gone, as after `| head`
        print(*words, flush=True)


# ---- Filling and checking the settings -----------------------------------------------------------

NOT_SAVED = "run_dir resume same_task evaluate device".split()
RANGES = {  # by the ends of the settings' names
    r"(gamma|lambda|tau|beta1?|_e|fraction|exponent)$": (0, 1),
    r"(size|steps|n_step|envs|batches|epochs|stack|length|threads|[nk]_frequency)$": (1, 1e30),
    r"(lr|rate|std|_norm|delta|horizon|clip_coef|per_timestep)$": (1e-30, 1e30),
    r"entropy_per_dimension$": (-1e30, 0.69),  # no policy on [-1, 1] has more than ln 2
    r"(coef|decay|eps|alpha|_kl|starts|episodes|frequency)$": (0, 1e30),
}


def plain(value: Any) -> Any:  # as a checkpoint can hold it
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, Path) else value


def merged(old: Any, new: Any) -> Any:
    # `new`, with whichever keys of `old` it does not name, at every depth.
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), new[key]) for key in new}
    return new


def settings_for(kind: Any, given: dict) -> dict:
    # What is given wins, then the settings of a run being opened, and then the preset.
    if folder := given.get("resume") or given.get("evaluate") or given.get("init_from"):
        saved = load(folder, "checkpoint.pt" if given.get("resume") else "policy.pt")["args"]
        if given.get("env_id") not in (None, saved["env_id"]) and not given.get("same_task"):
            saved["env_kwargs"] = {}  # they were another task's
        given = merged(saved, given)
    return preset_for(vars(Args) | vars(kind) | given) | given


def settings_of(args: Args) -> dict:
    return {name: state_of(name, x) for name, x in vars(args).items() if name not in NOT_SAVED}


def checked(args: Args, make: Any) -> Args:
    for name, value in settings_of(args).items():
        for pattern, (low, high) in RANGES.items():
            if re.search(pattern, name) and type(value) in (int, float):
                require(low <= value <= high, f"{name} must be from {low} to {high}.")
    require(all(args.hidden_sizes), "Each of hidden_sizes must be 1 or more.")
    require(
        len({args.run_dir, args.resume, args.evaluate} - {None}) < 2,
        "Give one of --run-dir, --resume and --evaluate. To branch, copy.",
    )
    if make:  # then the id is only a name
        args = replace(args, env_id="make_env:" + args.env_id.removeprefix("make_env:"))
    device = args.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")
    return replace(args, device=device)


def seed_process(*stream: int) -> int:
    # It gives a seed below 2³⁰. With seed + i, neighbouring runs would share environments.
    seed = random.Random(str(stream)).getrandbits(30)
    for seeder in (torch.manual_seed, np.random.seed, random.seed):
        seeder(seed)
    return seed


# ---- Environments --------------------------------------------------------------------------------

ACTION_TAKEN = "onefile_rl/action_taken"  # in `info`, if the action was not the agent's
OTHER_AUTORESET = "Autoreset must be next-step. Wrap the task in onefile_rl.wrappers.NextStep."
SIGNALS: list = []  # the one that has asked the run to stop, if any


class Stop(Exception):
    """A signal, or on_evaluation, has ended the run."""


def leaves(space: Any, value: Any) -> list:
    # The innermost parts of a nested value. `leaves(space, space)` gives a space's own.
    if not isinstance(space, Dict | Tuple):
        return [value]
    keys: Any = space if isinstance(space, Dict) else range(len(space))
    return [leaf for key in keys for leaf in leaves(space[key], value[key])]


def batched(space: Any, rows: list) -> Any:  # a wrong shape or kind of number is an error here
    return concatenate(space, rows, create_empty_array(space, len(rows)))  # type: ignore


class Task:  # between an environment's spaces and the agent's flat arrays
    def __init__(self, args: Args, observation_space: Any, action_space: Any) -> None:
        self.args = args
        self.spaces = [observation_space, action_space]
        self.actions = Actions(action_space)
        self.parts = leaves(observation_space, observation_space)
        try:
            self.widths = list(map(flatdim, self.parts))
        except Exception as error:
            raise RunError("A part has no fixed size: pad it, or use FilterObservation.") from error
        self.size = args.frame_stack * sum(self.widths)
        self.dtype = np.uint8 if all(map(is_bytes, self.parts)) else np.float32

    def forget(self, count: int = 1) -> None:
        self.playing = np.zeros(count, bool)  # the rows with an episode in progress
        self.lengths = np.zeros(count, int)  # of those episodes
        self.observations = np.zeros((count, self.size), self.dtype)
        self.infos: dict = {}
        self.pending: dict = {}  # by row, the actions whose outcomes are still to come

    def observe(self, batch: Any) -> Any:
        # Push observations onto their rows' stacks. An episode's first one fills its stack.
        columns = []
        for part, values in zip(self.parts, leaves(self.spaces[0], batch)):
            if not isinstance(part, Box):  # whose bounds may be overshot
                require(all(map(part.contains, values)), "An observation is not in its space.")
                values = np.array([flatten(part, x) for x in values])
            columns.append(values.reshape(len(values), -1))
        frames = np.concatenate(columns, 1, dtype=self.dtype)
        stacks = frames.repeat(self.args.frame_stack, 0).reshape(-1, self.size)
        if kept := self.size - frames.shape[1]:
            stacks[self.playing, :kept] = self.observations[self.playing, -kept:]
        missing = np.bool_(self.infos.get("discard_step"))  # the rows to which nothing has come
        np.copyto(stacks.T, self.observations.T, where=missing)
        require(np.isfinite(stacks).all(), "Non-finite observation.")
        self.observations = stacks
        return missing


def gym_make(args: Args, **kwargs: Any) -> Any:
    # Build --env-id: one environment, or the task's own vector environment.
    module, _, name = args.env_id.rpartition(":")
    require(
        "make_env:" not in args.env_id,
        "This run's task came from make_env=. Give that again, or an id.",
    )
    if module:
        sys.path.insert(0, "")  # the working folder
        import_module(module)
    kwargs |= args.env_kwargs
    # Simulators on one port cannot run as separate copies, and register so.
    if args.native_envs or "vectorization_mode" in str(gym.registry.get(name)):
        return gym.make_vec(name, args.num_envs, "vector_entry_point", **kwargs)
    return gym.make(name, **kwargs)


class Single(gym.Wrapper):  # one of the environments that gymnasium batches
    def step(self, action: Any) -> tuple:
        observation, reward, *flags, info = self.env.step(action)
        # Batching takes a key's type from the first row: after an int 0, a 0.5 would become 0.
        info = {key: float(x) if isinstance(x, Integral) else x for key, x in info.items()}
        return observation, np.asarray(reward).item(), *flags, info


# Steps a gymnasium vector environment, which spends the step after an ending on a reset. With
# info["discard_step"], an outcome is lost if the episode ends, and otherwise still to come.
class Environments(Task):
    def __init__(self, args: Args, make: Any, stack: ExitStack) -> None:
        make = make or partial(make_env, args)
        vector = self.first = make()
        if not isinstance(vector, VectorEnv):
            makers = [partial(Single, vector)] + [lambda: Single(make())] * (args.num_envs - 1)
            try:
                vector = SyncVectorEnv(makers, copy=False)
            except Exception as error:
                error.add_note("If only one of this environment can exist, give --num-envs 1.")
                raise
            distinct = {env.unwrapped for env in vector.envs}
            require(len(distinct) == args.num_envs, "make_env must build a new one at each call.")
        stack.callback(vector.close)
        require("NormalizeObs" not in str(self.first), "A run cannot save NormalizeObservation.")
        require("Next" in repr(vector.metadata.get("autoreset_mode", "Next")), OTHER_AUTORESET)
        super().__init__(args, vector.single_observation_space, vector.single_action_space)
        self.vector = vector
        self.count = vector.num_envs

    def reset(self, seed: int) -> None:
        self.forget(self.count)
        batch, self.infos = self.vector.reset(seed=seed)
        self.playing |= ~self.observe(batch)
        self.returns: Any = 0

    def step(self, chosen: Tensor) -> Step:
        if SIGNALS:  # here, no update is half made
            raise Stop
        actions = chosen.numpy(force=True)
        for row, action in self.pending.items():
            actions[row] = action
        batch, rewards, terminated, truncated, self.infos = self.vector.step(
            self.actions.to_env(actions)
        )
        require("final_obs" not in self.infos, OTHER_AUTORESET)
        if ACTION_TAKEN in self.infos:
            self.actions.put_logged(actions, self.infos)
        observations = self.observations
        missing = self.observe(batch)
        valid = self.playing & ~missing
        rewards = np.where(valid, rewards, 0.0)
        require(np.isfinite(rewards).all(), "Non-finite reward.")
        dones = np.logical_or(terminated, truncated)
        terminated = np.array(terminated if self.args.bootstrap_timelimit else dones, bool)
        self.returns = self.returns * self.playing + rewards  # a reset clears them
        self.lengths = self.lengths * self.playing + valid
        self.playing = (self.playing | ~missing) & ~dones
        self.pending = {row: actions[row] for row in (self.playing & missing).nonzero()[0]}
        return Step(valid, observations, actions, rewards, self.observations, terminated, dones)


# ---- Evaluation ----------------------------------------------------------------------------------

EVALUATION_SEED = 2**30  # for every --seed: above training's, and below ALE's limit


@contextmanager
def fixed_randomness(device: str) -> Iterator:
    # Draw the same numbers every time, and leave training's streams alone.
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    with torch.random.fork_rng([] if device == "cpu" else [device]):
        seed_process()
        yield
    np.random.set_state(numpy_state)
    random.setstate(python_state)


def play(agent: Any, envs: Environments, deterministic: bool) -> list:
    # Each episode's return, and if it was cut. A row gives one in a round, short or long.
    longest = max(envs.args.eval_max_steps, 2 * agent.results["longest_episode"])
    limit = getattr(envs.first.spec, "max_episode_steps", None) or longest
    episodes: dict = {}
    seed = EVALUATION_SEED
    while wanted := (envs.args.eval_episodes or 10) - len(episodes):
        seed_process(seed)  # for an environment that draws global numbers
        envs.reset(seed)
        while not envs.playing.any():  # until a simulator calls in
            envs.step(choose(agent, envs, deterministic))
        watched = set(envs.playing.nonzero()[0][:wanted])
        while watched:
            step = envs.step(choose(agent, envs, deterministic))
            for row in watched & set(np.flatnonzero(step.dones | (envs.lengths >= limit))):
                watched.remove(row)
                if step.valid[row]:
                    episodes[seed + row] = float(envs.returns[row]), not step.dones[row]
        seed += envs.count
    return [episodes[seed] for seed in sorted(episodes)]


def score(agent: Agent, envs: Environments) -> dict:
    returns = {}
    cut = {}
    for mode in ("deterministic", "stochastic"):
        with fixed_randomness(agent.args.device):
            episodes = play(agent, envs, mode == "deterministic")
        returns[mode], cut[mode] = map(list, zip(*episodes))
        say(f"{mode} return {fmean(returns[mode]):.2f}; episodes cut:", sum(cut[mode]))
    return dict(global_step=agent.timesteps, eval=returns, cut=cut)


def evaluate(args: Args, make_env: Any = None) -> dict:
    """Play the policy that is saved in `args.evaluate` both ways, and give the returns."""
    args = checked(replace(args, num_envs=1), make_env)
    saved = load(args.evaluate)
    with chdir("."), ExitStack() as stack:
        envs = Environments(args, make_env, stack)
        return score(saved_agent(envs, saved), envs)["eval"]


# ---- What is saved -------------------------------------------------------------------------------

FORMAT = 5  # of policy.pt and checkpoint.pt


def write(path: Path, content: dict) -> None:
    # Write beside `path` and then rename, so that a crash leaves the old file whole.
    draft = path.with_suffix(".partial")
    try:
        with draft.open("wb") as file:
            torch.save(content, file)
            file.flush()
            fsync(file)
        torch.load(draft, mmap=True)  # find out now if it would not open
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(folder: Any, name: str = "policy.pt") -> dict:
    path = Path(folder, name).expanduser()
    try:  # a checkpoint is mapped, so that its replay is not in memory twice
        saved = torch.load(path, "cpu", weights_only=True, mmap=name != "policy.pt")
    except Exception as error:
        raise RunError(f"{path} is missing or damaged.") from error
    require(saved["algorithm"] == ALGORITHM, f"That is a run of {saved['algorithm']}.py.")
    require(
        saved["format"] == FORMAT,
        f"In another format. Run: onefile-rl-upgrade {quote(str(folder))}",
    )
    return saved


def state_of(name: str, held: Any) -> Any:
    # What to save of a setting, or of an attribute of the agent.
    if hasattr(held, "state_dict"):
        return held.state_dict()
    try:
        if not isinstance(held, Tensor):  # in a list, it would come back as an untrained copy
            json.dumps(plain(held), skipkeys=True)
    except TypeError as error:
        raise RunError(
            f"{name} cannot be saved. Make it plain data, a tensor or a module."
        ) from error
    return plain(held)


def restore(agent: Agent, name: str, state: Any) -> None:
    held: Any = vars(agent).get(name)
    if isinstance(held, Optimizer) and "initial_lr" not in held.param_groups[0]:
        state["param_groups"] = held.state_dict()["param_groups"]  # with no scheduler, flags win
    if hasattr(held, "load_state_dict"):
        held.load_state_dict(state)
    elif isinstance(held, Tensor):  # in place, as an optimiser may hold it
        held.data = state.to(held.device)
    else:
        setattr(agent, name, state)


def snapshot(agent: Agent, envs: Environments) -> dict:
    weights = agent.state_dict()
    require(all(x.isfinite().all() for x in weights.values()), "Non-finite weights: not saved.")
    attributes = {}
    for name, held in vars(agent).items():
        if name not in (*vars(nn.Module()), "args", "charts"):
            attributes[name] = state_of(name, held)
    observations = torch.linspace(-1, 2, 7).outer(Tensor(envs.observations[0]))  # varied inputs
    return dict(
        format=FORMAT,
        algorithm=ALGORITHM,
        args=settings_of(agent.args),
        spaces=list(map(described, envs.spaces)),
        weights=weights,
        attributes=attributes,
        sample=(observations, outputs_for(agent, observations)),  # checked on loading
    )


def outputs_for(agent: Agent, observations: Tensor) -> Tensor:
    with fixed_randomness(agent.args.device):
        return agent(observations.to(agent.args.device)).detach().cpu()


def saved_agent(task: Task, saved: dict) -> Any:
    # It is refused unless this script's networks are the ones that it was saved from.
    old = outline(*map(built, saved["spaces"]))
    new = outline(*task.spaces)
    require(old == new, f"The run's spaces are {old},\nand this task's are {new}.")
    agent = Agent(task.args, task)
    agent.load_state_dict(saved["weights"])
    for name, state in saved["attributes"].items():
        restore(agent, name, deepcopy(state))  # so that nothing keeps the file mapped
    observations, outputs = saved["sample"]
    same = outputs.dist(outputs_for(agent, observations)) <= 0.01 * outputs.norm()
    require(same, "The policy acts otherwise here. Use the script and flags that made it.")
    return agent


def outline(observations: Any, actions: Any) -> str:
    # Without the observations' bounds, which may change. Unlike ==, it has a Dict's order.
    return re.sub(r"(Box\()[^(]*|(Text\()\d+", r"\1\2", f"{observations} and ") + str(actions)


def described(space: Any) -> tuple:
    # A space as plain data, so that a policy loads with no pickle and no environment.
    kind = next(x.__name__ for x in type(space).__mro__ if "gymnasium." in x.__module__)
    if kind == "Dict":
        return kind, [(key, described(part)) for key, part in space.items()]
    if kind in ("Tuple", "OneOf"):
        return kind, list(map(described, space.spaces))
    if kind == "Text":
        return kind, dict(max_length=space.max_length, charset=space.character_list)
    names = vars(space).keys() & "low high n nvec start".split()
    values = {name: np.array(vars(space)[name]).tolist() for name in names}
    return kind, values if kind == "MultiBinary" else dict(values, dtype=space.dtype.name)


def built(description: tuple) -> Any:
    kind, values = description
    if kind == "Dict":
        return Dict([(key, built(part)) for key, part in values])
    if kind in ("Tuple", "OneOf"):
        return getattr(spaces, kind)(map(built, values))
    if kind == "Box":
        low, high = np.array([values["low"], values["high"]], values["dtype"])
        return Box(low, high, low.shape, low.dtype)
    return getattr(spaces, kind)(**values)


# ---- A run ---------------------------------------------------------------------------------------


@dataclass
class Run:  # it charts, saves and evaluates whenever those fall due
    folder: Path
    envs: Environments
    eval_envs: Environments
    agent: Any
    experience: Any
    on_evaluation: Any
    chart: Callable
    clock: float = field(default_factory=monotonic)
    next_save: float = 0  # the first is at once, to show that saving works

    def tick(self, step: Step) -> None:
        # Do whatever falls due, once a step has been learned from.
        agent = self.agent
        envs = self.envs
        results = agent.results
        now = agent.timesteps
        before = results["global_step"]
        results.update(global_step=now, updates=agent.updates, eval={}, cut={})
        results["train_seconds"] += monotonic() - self.clock
        points = {}
        ended = step.dones & step.valid
        if lengths := envs.lengths[ended].tolist():  # a chart has one point to a timestep
            results["longest_episode"] = max(results["longest_episode"], *lengths)
            points["charts/episodic_return"] = fmean(envs.returns[ended])
            points["charts/episodic_length"] = fmean(lengths)
            for key, values in envs.infos.items():
                with suppress(Exception):  # it is no number, or these episodes lack it
                    points[f"info/{key}"] = fmean(values[ended & envs.infos[f"_{key}"]])
        if now // 1000 > before // 1000:
            points |= agent.charts
        for name, value in points.items():
            self.chart(name, value, now)
        if self.clock > self.next_save:
            self.save()
        period = agent.args.eval_frequency
        if period and now // period > before // period:
            self.evaluate()
        self.clock = monotonic()  # saving and evaluating are not training

    def evaluate(self) -> None:
        agent = self.agent
        scores = score(agent, self.eval_envs)
        agent.results |= scores
        evaluations = agent.results["evaluations"]
        evaluations.append(scores)
        for mode, returns in scores["eval"].items():
            self.chart(f"eval/{mode}_return", fmean(returns), agent.timesteps)
        best = max(evaluations, key=lambda x: fmean(x["eval"]["deterministic"]))
        if best is scores and agent.args.eval_frequency:
            self.publish(self.folder / "best")
            self.next_save = 0  # so that a resume knows of it
        self.publish(self.folder)
        if self.on_evaluation and self.on_evaluation(agent.timesteps, scores["eval"]):
            raise Stop

    def publish(self, folder: Path) -> None:
        # Write the policy, with its settings and its results.
        folder.mkdir(exist_ok=True)
        policy = snapshot(self.agent, self.envs)
        write(folder / "policy.pt", policy)
        about = dict(policy["args"], algorithm=ALGORITHM)
        for name, content in (("args.json", about), ("results.json", self.agent.results)):
            (folder / name).write_text(json.dumps(content, indent=2, skipkeys=True))

    def save(self) -> None:
        started = monotonic()
        rest = dict(experience=self.experience.state_dict(), random=torch.get_rng_state())
        write(self.folder / "checkpoint.pt", snapshot(self.agent, self.envs) | rest)
        self.publish(self.folder)
        say("Saved timestep", self.agent.timesteps, "in", self.folder)
        # Every 30 seconds, or less often if saving would take over a twentieth of the time.
        self.next_save = started + max(30, 20 * (monotonic() - started))


def note_signal(number: int, frame: Any) -> None:
    # A stop waits for the next step, but a second signal does not wait for a blocked environment.
    if SIGNALS and "self.vector." in str(format_stack(frame)):
        raise KeyboardInterrupt
    SIGNALS[:] = [number]


def pass_signal_on() -> None:
    # To the caller's own handler, once the run is saved. For Ctrl-C, that raises.
    if SIGNALS:
        number = SIGNALS.pop()
        raise_signal(number)
        sys.exit(128 + number)


@contextmanager
def started(args: Args, kind: Any, on_evaluation: Any, make: Any) -> Iterator:
    # Build the environments, the agent and its experience, and save them however the run ends.
    args = checked(args, make)
    say(args)
    name = re.sub(r"[^\w-]", "-", f"{args.env_id}__{ALGORITHM}__{args.seed}__{time_ns()}")
    folder = Path(args.resume or args.run_dir or f"runs/{name}").expanduser().absolute()
    with chdir("."), ExitStack() as stack, suppress(Stop):  # a simulator may change the folder
        stack.callback(pass_signal_on)
        stack.enter_context(FileLock(folder / ".lock", blocking=False))
        if args.resume:
            saved = load(folder, "checkpoint.pt")
            fixed = FIXED_ON_RESUME + ([] if args.same_task else ["env_id", "env_kwargs"])
            if saved["attributes"]["timesteps"] >= args.total_timesteps:
                fixed = saved["args"]  # or its results would pass for the new settings'
        else:
            require(not any(folder.glob("*.pt")), f"{folder} holds a run. Use --resume.")
            saved = load(args.init_from) | {"attributes": {}} if args.init_from else {"args": {}}
            fixed = ["preset"]
        for name, old in saved["args"].items():
            require(
                name not in fixed or vars(args)[name] == old,
                f"This run's {name} is {old}.\nFor a new task, use --init-from; for a moved port "
                "or path, --same-task; and if it has finished, a larger --total-timesteps.",
            )
        seed_process(args.seed)
        torch.set_num_threads(args.threads)
        single = replace(args, num_envs=1)  # it reads the run, so before any change of folder
        envs = eval_envs = Environments(args, make, stack)
        if args.eval_frequency:
            eval_envs = Environments(single, make, stack)
        agent: Any = saved_agent(envs, saved) if saved["args"] else Agent(args, envs)
        experience = kind(args, envs)
        now = agent.timesteps
        envs.reset(seed_process(args.seed, now))
        if args.resume:
            experience.load_state_dict(saved["experience"])
            torch.set_rng_state(saved["random"].clone())
        else:
            agent.results = dict(
                global_step=0, train_seconds=0, longest_episode=0, evaluations=[], history=[]
            )
            if args.init_from:
                start_anew(agent)
        if now < args.total_timesteps:  # the settings so far or, until 0, any parent's
            agent.results["history"].append(saved["args"] | {"until": now})
        del saved  # Windows cannot replace a file that is mapped
        source = Path(__file__).read_bytes()
        if source not in map(Path.read_bytes, folder.glob("script*.py")):
            say("This script is new to the run, so a copy is kept in its folder.")
            (folder / (f"script-{now}.py" if now else "script.py")).write_bytes(source)
        writer = stack.enter_context(SummaryWriter(folder, purge_step=now + 1))
        run = Run(folder, envs, eval_envs, agent, experience, on_evaluation, writer.add_scalar)
        for name in "SIGINT SIGTERM SIGHUP SIGUSR1 SIGUSR2 SIGBREAK".split():
            with suppress(AttributeError, ValueError):  # this system lacks it, or this is a thread
                number = getattr(signal, name)
                if getsignal(number) != SIG_IGN:  # as nohup leaves it
                    stack.callback(signal.signal, number, signal.signal(number, note_signal))
        try:
            yield envs, agent, experience, run
            if args.eval_episodes and not agent.results["eval"]:
                run.evaluate()
        finally:
            try:
                if agent.timesteps > now or now >= args.total_timesteps:  # not if it never began
                    run.save()
            except Exception:
                SIGNALS.clear()  # or the stop would hide it
                raise


# ---- Actions, and a trained policy ---------------------------------------------------------------


# Between the agent's flat actions, ±1 at the bounds, and the environment's own.
class Actions:
    def __init__(self, space: Any) -> None:
        parts = leaves(space, space)
        boxes = all(isinstance(part, Box) for part in parts)
        require(boxes, f"For {space} actions, use dqn.py, ppo_discrete.py or ppo_recurrent.py.")
        self.space = space
        self.whole = [part.dtype.kind != "f" for part in parts for _ in part.low.flat]
        self.size = len(self.whole)
        box: Any = flatten_space(space)
        self.bounds = np.array([box.low, box.high], float)
        closed = abs(self.bounds).max() < 1e30  # the largest float often stands for infinity
        require(closed, "SAC needs finite action bounds. Set some, or use ppo_continuous.py.")
        self.centre = self.bounds.mean(0)
        self.radius = box.high - self.centre

    def stretched(self, actions: ndarray) -> ndarray:
        require(np.isfinite(actions).all(), "Non-finite action. Lower the learning rate.")
        actions = (self.centre + self.radius * actions).clip(*self.bounds)
        return np.where(self.whole, actions.round(), actions)

    def to_env(self, actions: ndarray) -> Any:
        return batched(self.space, [unflatten(self.space, x) for x in self.stretched(actions)])

    def put_logged(self, actions: ndarray, infos: dict) -> None:
        for row in np.flatnonzero(infos[f"_{ACTION_TAKEN}"]):
            taken = flatten(self.space, infos[ACTION_TAKEN][row])
            actions[row] = (taken - self.centre) / self.radius.clip(1e-30)
        require(abs(actions).max() < 1.001, "A logged action is out of bounds.")


def choose(agent: Agent, task: Task, deterministic: bool) -> Tensor:
    return agent.act(task.observations, deterministic)


class Policy(Task):
    """A saved policy: the environment's own observation in, and its own action out."""

    reset = Task.forget  # at the start of each episode

    def __init__(self, run_dir: Any, device: str = "cpu") -> None:
        saved = load(run_dir)
        args = Args()
        vars(args).update(saved["args"], device=device)  # a subclass's fields too
        super().__init__(args, *map(built, saved["spaces"]))
        self.agent = saved_agent(self, saved)
        self.reset()

    def __call__(self, observation: Any, deterministic: bool = True) -> Any:
        self.observe(batched(self.spaces[0], [observation]))
        self.playing[0] = True
        actions = choose(self.agent, self, deterministic).numpy(force=True)
        return unflatten(self.spaces[1], self.actions.stretched(actions)[0])


load_policy = Policy

# ---- The command line ----------------------------------------------------------------------------


def whole_number(word: str) -> int:
    return int(f"{float(word):.17g}")  # as in 1e6, but not 1.5


def parser_for(flag: Any) -> Any:
    if parse := {int: whole_number, dict: json.loads}.get(flag.type):
        return PrimitiveConstructorSpec(
            nargs=1,
            metavar="VALUE",
            instance_from_str=lambda words: parse(*words),  # type: ignore[operator]
            is_instance=lambda value: True,
            str_from_instance=lambda value: [str(value)],
        )


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # Windows' cp1252 has no γ
    registry = ConstructorRegistry()
    registry.primitive_rule(parser_for)
    typed = {word.partition("=")[0].replace("-", "_") for word in sys.argv}
    try:
        # Args gets only the flags that were typed, so that a preset or a run can set the others.
        parsed = vars(tyro.cli(Args, registry=registry)).items()
        args = Args(**{name: x for name, x in parsed if typed & {f"__{name}", f"__no_{name}"}})
        if args.evaluate:
            evaluate(args)
        else:
            train(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except (RunError, Timeout, UnregisteredEnv) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
