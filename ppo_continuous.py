# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.32", "gymnasium>=1.4", "numpy>=2.4", "tensorboard>=2.22", "torch>=2.13",
#     "tyro>=1.0.17",
# ]
# ///
"""Proximal Policy Optimization for continuous actions.

Schulman et al. 2017, https://arxiv.org/abs/1707.06347

    python ppo_continuous.py --env-id HalfCheetah-v5 --total-timesteps 1_000_000 --run-dir runs/a
    python ppo_continuous.py --resume runs/a --total-timesteps 2_000_000
    python ppo_continuous.py --evaluate runs/a

    Eq. 7        clipped surrogate objective L^CLIP     clipped_policy_loss
    Eq. 9        the whole objective L^(CLIP+VF+S)      Agent.learn
    Eq. 11, 12   advantage estimate Â_t, from δ_t       generalized_advantages
    Algorithm 1  the loop, and its K epochs             train, Agent.update

As in the authors' code, linear layers start orthogonal, advantages are standardised, the gradient
is clipped and the rate falls. There is no KL penalty (section 4). Unlike the paper:

- A time limit is no ending: it bootstraps from the episode's true last observation.
- Observations and values are scaled, so that a task may be in any units (the second part).
- The critic starts optimistic, so that a task with a constant cost is searched for its goal.
- Advantages are recomputed before each epoch, and the epochs end past --target-kl. With the clip
  alone, a policy with many inputs moves too far on one rollout.
- γ is 0.995, and starts lower while episodes terminate early: a far-sighted hopper just stands.

--preset paper turns the last two off, and has the values of Table 3. Unlike baselines' ppo2, it
does not clip the value loss, and it standardises advantages over the rollout, not the minibatch.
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
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

# ---- Settings ------------------------------------------------------------------------------------


class Layered(type):
    def __call__(cls, **given: Any) -> Any:  # Args(...) fills in its preset, or its saved run
        return super().__call__(**settings_for(cls, given))


@dataclass(frozen=True, kw_only=True)
class Args(metaclass=Layered):
    """Train PPO. A timestep is one action in one environment; counts sum over environments."""

    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths, of the actor and of the critic
    initial_std: float = 0.5  # the policy's spread at the start, where the bounds are ±1
    num_steps: int = 2048  # timesteps in a rollout, over all environments (NT)
    num_minibatches: int = 32  # minibatches in an epoch (NT / M)
    update_epochs: int = 10  # passes over each rollout (K)
    learning_rate: float = 3e-4  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    gamma: float = 0.995  # discount for each timestep (γ)
    initial_horizon: float = 0.25  # share of γ's horizon at first, if episodes terminate early
    gae_lambda: float = 0.95  # decay of the advantage trace (λ)
    clip_coef: float = 0.2  # how far the probability ratio may move from 1 (ε)
    vf_coef: float = 0.5  # weight of the value loss (c1)
    ent_coef: float = 0.0  # weight of the entropy bonus (c2)
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this norm
    target_kl: float | None = 0.03  # skip the remaining epochs past this KL, in nats; or None
    recompute_advantages: bool = True  # before each epoch, not only the first
    norm_adv: bool = True  # standardise the advantages of each rollout
    norm_obs: bool = True  # standardise each observed number by its recent mean and spread
    clip_obs: float | None = None  # clip it at this many spreads; None only shrinks far readings
    norm_reward: bool = True  # learn values in units that fit the returns; logged ones stay raw
    bootstrap_timelimit: bool = True  # a time limit is no ending, unless the time left is observed
    preset: Literal["standard", "paper"] = "standard"  # a set of defaults

    env_id: str = "Pendulum-v1"  # a gymnasium id; module:Name-v0 finds module.py in this folder
    total_timesteps: int = 150_000  # the budget, rounded up to whole rollouts
    num_envs: int = 8  # environments stepped together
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


ALGORITHM = "ppo_continuous"
PRESETS: dict = {  # defaults, which any flag overrides
    "standard": {},
    "paper": dict(  # Table 3, with the one environment and first spread of the authors' code
        total_timesteps=1_000_000,
        num_envs=1,
        gamma=0.99,
        initial_std=1.0,
        initial_horizon=1.0,
        recompute_advantages=False,
        target_kl=None,
        vf_coef=0.25,  # that code's 0.5, on half the squared error
        clip_obs=10.0,
    ),
}

# ---- Equations -----------------------------------------------------------------------------------


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip_coef: Any) -> Tensor:
    """-L^CLIP: no gain from moving a ratio out of 1 ± ε, but any harm counts in full."""
    clipped = ratios.clamp(1 - clip_coef, 1 + clip_coef)  # [B]
    return -torch.minimum(ratios * advantages, clipped * advantages).mean()


def generalized_advantages(
    rewards: ndarray,  # [T, N]
    valid: ndarray,  # [T, N], false for a step that is no transition, such as a reset
    values: ndarray,  # [T + 1, N], V(s_t)
    terminals: ndarray,  # [T + 1, N], s_t is a terminal state
    dones: ndarray,  # [T + 1, N], s_t is its episode's last: terminal, or at the time limit
    gamma: float,
    gae_lambda: float,
) -> ndarray:  # [T, N]
    """Step t is masked with dones[t + 1], because a flag arrives with an observation:

        s_t, dones[t]  ->  a_t  ->  r_t, s_{t+1}, dones[t + 1]

    dones[t] is about the action before. A time limit ends the trace, but is not terminal, so its δ
    keeps the value of the episode's last observation, which the reset's row holds.
    """
    advantages = valid * (rewards + gamma * values[1:] * ~terminals[1:] - values[:-1])  # δ, Eq. 12
    decays = np.where(valid, gamma * gae_lambda, 1)  # it passes over a simulator's wait
    decays[dones[1:]] = 0
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decays[t] * advantages[t + 1]  # Eq. 11
    return advantages


def discount_at(progress: float, lifetime: float, args: Args) -> float:
    """Grows the horizon, about 1 / (1 - γ), until a fifth of the budget or a lifetime of 1,000."""
    grown = min(1, max(5 * progress, lifetime / 1000))
    # A share s of γ's horizon is that of γ ** (1 / s).
    return args.gamma ** (1 / (args.initial_horizon * (1 - grown) + grown))


def gaussian_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:  # [B, A] -> [B]
    z = (actions - mean) / log_std.exp()
    return -(0.5 * z.square() + (log_std + 0.5 * log(2 * pi))).sum(-1)


def gaussian_entropy(log_std: Tensor) -> Tensor:  # [A] -> []
    return (log_std + 0.5 * (1 + log(2 * pi))).sum()


# ---- Agent ---------------------------------------------------------------------------------------


def mlp(sizes: Sequence, activation: Any = nn.Tanh) -> nn.Sequential:
    layers = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


class Agent(nn.Module):
    """A policy and a critic. Its modules, optimisers, tensors and numbers are saved with a run."""

    def __init__(self, args: Args, task: "Task") -> None:
        super().__init__()
        self.args = args
        encoder: Any = Encoder(args, task)  # standardises, and convolves any image
        self.features: Any = nn.Sequential(encoder)
        sizes = (encoder.size, *args.hidden_sizes)
        if encoder.has_images:  # then the actor and the critic share their hidden layers
            self.features.extend([*mlp(sizes, nn.ReLU), nn.ReLU()])
            sizes = sizes[-1:]
        self.actor: Any = mlp((*sizes, task.actions.size))
        self.critic = mlp((*sizes, 1))
        self.log_std = nn.Parameter(torch.full([task.actions.size], log(args.initial_std)))
        value_layer: Any = self.critic[-1]
        gains = {self.actor[-1]: 0.01, value_layer: 1.0}  # so that early actions are unbiased
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.orthogonal_(layer.weight, gains.get(layer, sqrt(2)))
                nn.init.zeros_(layer.bias)  # type: ignore
        # Values start two spreads high, which draws the policy to new states. Not with images: the
        # layers that the actor shares would be spent on undoing it.
        if args.norm_reward and not encoder.has_images:
            nn.init.constant_(value_layer.bias, 2)
        # When the observations' or the values' scale moves, the layers that read the one and give
        # the other are rescaled, so that the policy and the values stay as they were (Pop-Art).
        encoder.readers = (
            [self.features[1]] if encoder.has_images else [self.actor[0], self.critic[0]]
        )
        self.value_scale = ValueScale([value_layer])
        self.recent = torch.zeros(0, 2)  # rewards and terminations, to measure the values by
        self.to(args.device).eval()  # except while it learns
        self.optimizer = torch.optim.Adam(
            self.parameters(), args.learning_rate, eps=1e-5, fused=True
        )
        self.timesteps = self.updates = 0
        self.charts: dict = {}  # a number put here is charted

    def forward(self, observations: Tensor) -> Tensor:
        return self.actor(self.features(observations))

    @torch.inference_mode()
    def act(self, observations: ndarray, deterministic: bool = False) -> Tensor:
        """The bounds are ±1. `envs.step` clips to them, and log π is of the unclipped sample."""
        mean = self(torch.as_tensor(observations, device=self.args.device))
        return mean if deterministic else mean + self.log_std.exp() * torch.randn_like(mean)

    def update(self, steps: "Step", progress: float) -> None:
        """K epochs of minibatch steps on one rollout. `progress` is the share of budget spent."""
        args = self.args
        if args.anneal_lr:
            self.optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        lifetime = 1 / max(steps.terminated[steps.valid].mean(), 1e-9)  # in timesteps
        gamma = self.charts["charts/gamma"] = discount_at(progress, lifetime, args)
        steps = with_scaled_rewards(self, steps, gamma)  # in the units of the critic's values

        observations = torch.as_tensor(steps.observations[steps.valid], device=args.device)
        actions = torch.as_tensor(steps.actions[steps.valid], device=args.device)
        with torch.no_grad():  # nothing has changed since acting, so this is π_old
            mean = self.actor(features_of(self, observations))
            old_log_probs = gaussian_log_prob(actions, mean, self.log_std)
        for epoch in range(args.update_epochs):
            if epoch == 0 or args.recompute_advantages:
                advantages, returns = self.estimate_advantages(steps, gamma)
            batch = (observations, actions, old_log_probs, advantages, returns)
            order = torch.randperm(len(actions), device=args.device)
            self.train()
            charts = []
            for rows in order.tensor_split(args.num_minibatches):
                charts.append(self.learn(*(x.index_select(0, rows) for x in batch)))
            self.eval()
            self.updates += len(charts)
            for name in charts[0]:
                self.charts[f"losses/{name}"] = torch.stack([x[name] for x in charts]).mean()
            if args.target_kl and self.charts["losses/approx_kl"] > args.target_kl:
                break
        if args.norm_obs:  # only now: acting and learning must see the same statistics
            measure_observations(self, observations)

    def estimate_advantages(self, steps: "Step", gamma: float) -> Tensor:
        """The transitions' advantages, and the critic's targets."""
        observations = torch.as_tensor(steps.observations, device=self.args.device).flatten(0, 1)
        outputs = self.critic(features_of(self, observations))
        values = outputs.numpy(force=True).reshape(steps.valid.shape)
        # Each flag moves on one row, to the observation that it arrived with. Row 0 is never read.
        terminals = np.roll(steps.terminated, 1, axis=0)
        dones = np.roll(steps.dones, 1, axis=0)
        valid = steps.valid[:-1]
        advantages = generalized_advantages(
            steps.rewards[:-1], valid, values, terminals, dones, gamma, self.args.gae_lambda
        )[valid]
        returns = values[steps.valid] + advantages
        self.charts["losses/explained_variance"] = 1 - advantages.var() / (returns.var() + 1e-12)
        if self.args.norm_adv:  # over the rollout: over a minibatch, it would mute a rare reward
            advantages = (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)
        return outputs.new_tensor(np.stack([advantages, returns]))  # [2, B]

    def learn(
        self,
        observations: Tensor,
        actions: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> dict:
        """One gradient step on one minibatch. It gives the numbers to chart."""
        args = self.args
        features = self.features(observations)
        log_ratios = gaussian_log_prob(actions, self.actor(features), self.log_std) - old_log_probs
        policy_loss = clipped_policy_loss(log_ratios.exp(), advantages, args.clip_coef)
        value_loss = mse_loss(self.critic(features).flatten(), returns)
        entropy = gaussian_entropy(self.log_std)
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy  # Eq. 9
        self.optimizer.zero_grad()
        loss.backward()
        # One clip covers both networks, so c1 matters even if they share no weight.
        clip_grad_norm_(self.optimizer.param_groups[0]["params"], args.max_grad_norm)
        self.optimizer.step()
        kl = (log_ratios.expm1() - log_ratios).mean()
        charts = dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, approx_kl=kl)
        return {name: x.detach() for name, x in charts.items()}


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


class Rollout:
    """The steps since the last update."""

    def __init__(self, args: Args, envs: "Environments") -> None:
        require(args.num_steps >= 2 * args.num_minibatches, "A minibatch needs 2 timesteps.")
        self.envs = envs.count
        self.steps: list = []
        self.transitions = 0

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.transitions += int(step.valid.sum())

    def stacked(self) -> Step:
        """[T + 1, N, ...]. The last row is no transition: it only holds what was observed last."""
        last = self.steps[-1]
        none = np.zeros_like(last.valid)  # all are done there, so no trace crosses a resume
        end = last._replace(observations=last.next_observations, valid=none, dones=~none)
        return Step(*map(np.stack, zip(*self.steps, end)))

    def take(self) -> Step:
        steps = self.stacked()._replace(next_observations=None)  # type: ignore  # saves memory
        self.steps = []
        self.transitions = 0
        return steps

    def state_dict(self) -> list:
        return list(map(torch.from_numpy, self.stacked())) if self.steps else []

    def load_state_dict(self, columns: list) -> None:
        for row in zip(*(x.numpy().copy() for x in columns)):
            require(len(row[0]) == self.envs, "It stopped in a rollout: keep its --num-envs.")
            self.add(Step(*row))


# ---- Training ------------------------------------------------------------------------------------


def make_env(args: Args) -> Any:
    """The task, as it is scored and as load_policy's caller sees it. Add its wrappers here."""
    return gym_make(args)


def train(args: Args, on_evaluation: Any = None, make_env: Any = None) -> dict:
    """Algorithm 1. `make_env()` replaces --env-id. It gives what results.json holds."""
    with started(args, Rollout, on_evaluation, make_env) as (envs, agent, rollout, run):
        while agent.timesteps < args.total_timesteps or rollout.transitions:
            step = envs.step(agent.act(envs.observations))  # run π_old
            rollout.add(step)
            agent.timesteps += int(step.valid.sum())
            if rollout.transitions >= args.num_steps:
                progress = (agent.timesteps - rollout.transitions) / args.total_timesteps
                agent.update(rollout.take(), progress)
            run.tick(step)  # charts, checkpoints and evaluations
    return agent.results


# ==================================================================================================
# The paper ends here. Next is what lets it take any task: scales that no one number can move far,
# convolutions for images, and exploration.
# ==================================================================================================

# The networks or the rollout are built on them.
FIXED_ON_RESUME = """preset init_from hidden_sizes convolutions pad_images frame_stack norm_obs
    clip_obs norm_reward initial_std""".split()


def preset_for(settings: dict) -> dict:
    return PRESETS[settings["preset"]]


# ---- Scales --------------------------------------------------------------------------------------

KNEE = 5.0  # in spreads: beyond it, a reading grows only as its logarithm does
FAR = 10.0  # in spreads: the furthest that one reward can stand out from those that recur
OUTPUT_STD = 1.0  # the spread of the returns, in the units that a network gives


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


@torch.no_grad()
def features_of(agent: Agent, observations: Tensor) -> Tensor:
    # For a whole rollout, a few rows at a time, as its images may not fit in memory as floats.
    pieces = observations.split(agent.features[0].rows_at_once)
    return torch.cat(list(map(agent.features, pieces)))


# ---- Following the scales ------------------------------------------------------------------------


def with_scaled_rewards(agent: Agent, steps: Step, gamma: float) -> Step:
    if not agent.args.norm_reward:
        return steps
    scale = agent.value_scale
    outcomes = np.stack([steps.rewards, steps.terminated], 2)[steps.valid]
    # From long enough ago for a rare reward to have recurred.
    agent.recent = torch.cat([agent.recent, Tensor(outcomes)])[-100_000:]
    rewards, terminated = agent.recent.numpy().T
    scale.measure(rewards, gamma * (1 - terminated))
    agent.charts["charts/reward_scale"] = scale.unit
    return steps._replace(rewards=scale(steps.rewards, gamma * ~steps.terminated))


@torch.no_grad()
def measure_observations(agent: Agent, observations: Tensor) -> None:
    # The layers that read them are refitted: PPO could not relearn states that it seldom meets.
    encoder = agent.features[0]
    sample = observations[torch.randperm(len(observations))[: encoder.rows_at_once]]
    before = encoder(sample)
    encoder.measure(sample)
    after = encoder(sample)
    covariances = (before * (after - after.mean(0))).mean(0)
    slopes = (covariances + 1e-4) / (after.var(0, correction=0) + 1e-4)  # 1 for a constant input
    if encoder.normalizers[0].count > 1:  # the first units were only a guess
        for layer in encoder.readers:
            layer.bias += layer.weight @ (before - slopes * after).mean(0)
            layer.weight *= slopes


# ---- Starting from another run's policy ----------------------------------------------------------


def start_anew(agent: Agent) -> None:
    # After --init-from, the task may be in other units: a scale's next measurement stands alone.
    for module in agent.modules():
        if isinstance(module, Scale):
            module.count.zero_()
    # The spread is what it is at any start.
    nn.init.constant_(agent.log_std, log(agent.args.initial_std))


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
        closed = abs(self.bounds).max(0) < 1e30  # the largest float often stands for infinity
        # With an open end, they are not stretched, and start as near to 0 as they may.
        ends = np.where(closed, self.bounds, np.clip(0, *self.bounds) + [[-1], [1]])
        self.centre = ends.mean(0)
        self.radius = ends[1] - self.centre

    def stretched(self, actions: ndarray) -> ndarray:
        require(np.isfinite(actions).all(), "Non-finite action. Lower the learning rate.")
        actions = (self.centre + self.radius * actions).clip(*self.bounds)
        return np.where(self.whole, actions.round(), actions)

    def to_env(self, actions: ndarray) -> Any:
        space = self.space
        actions = self.stretched(actions)
        if isinstance(space, Box):  # the usual case, sooner
            return actions.astype(space.dtype).reshape(-1, *space.shape)
        return batched(space, [unflatten(space, x) for x in actions])

    def put_logged(self, actions: ndarray, infos: dict) -> None:
        raise RunError("PPO cannot learn from logged actions. Use dqn.py, rainbow.py or sac.py.")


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
