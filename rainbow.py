# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.32", "gymnasium>=1.4", "numpy>=2.4", "tensorboard>=2.22", "torch>=2.13",
#     "tyro>=1.0.17",
# ]
# ///
"""Rainbow: DQN with six improvements. A diff against dqn.py shows what each one adds.

Hessel et al. 2018, https://arxiv.org/abs/1710.02298

    python rainbow.py --env-id ALE/RoadRunner-v5 --preset atari-100k --run-dir runs/a
    python rainbow.py --resume runs/a --total-timesteps 200_000
    python rainbow.py --evaluate runs/a

The six, and the flag that takes each one out:

           double Q-learning      next_actions, in Agent.learn           --no-double
           prioritised replay     Replay.sample, SumTree                 --no-prioritized
           dueling networks       dueling_logits                         --no-dueling
    Eq. 2  multi-step returns     Replay.extend_windows                  --n-step 1
    Eq. 3  distributional RL      project_distribution, kl_divergence    --no-distributional
    Eq. 4  noisy nets             NoisyLinear, QNetwork.forward          --no-noisy

Agent.learn is "The Integrated Agent". The projection is Eq. 7 of Bellemare et al. 2017, and
sampling and its weights are Eq. 1 and section 3.4 of Schaul et al. 2016. Unlike the paper:

- A time limit is no ending: a window that meets one bootstraps from the true last observation.
- Warm-up actions are random. In the game presets, as in dqn_zoo, the gradient's norm is clipped.
- Outside them, there are also random actions, as in dqn.py, each held for a while (after
  Dabney et al. 2021), since the noise alone does not find a distant goal. They slow all other
  learning, so they are few while episodes reach a terminal state, and not the time limit.
- Except on Atari, rewards are not clipped, and the support's ends move, ever more slowly, toward
  the lowest and highest returns that the replay's rewards could give. Each atom keeps its
  probability, so the best action stays the best. --v-min and --v-max fix the ends.
- Outside the game presets, observations are scaled, so that they may be in any units.
- Except on Atari, the rate falls to zero, and there is a LayerNorm (as in PQN, Gallici et al.
  2024), without which many units fall dormant. MinAtar's preset has weight decay.

--preset atari has the paper's values. The defaults suit small tasks.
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
from importlib.util import find_spec
from itertools import pairwise
from math import ceil, inf, sqrt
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
    Discrete,
    Tuple,
    flatdim,
    flatten,
)
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy import ndarray
from torch import Tensor, nn
from torch.nn.functional import huber_loss, kl_div, linear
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
    """Train Rainbow. A timestep is one action in one environment; counts sum over environments."""

    hidden_sizes: tuple[int, ...] = (128, 128)  # layer widths; the last is each noisy stream's
    layer_norm: bool = True  # LayerNorm before the last hidden ReLU, which keeps its units alive
    buffer_size: int = 100_000  # observations kept for replay (N)
    batch_size: int = 128  # transitions in an update
    learning_starts: int = 1_000  # timesteps of random actions before the first update
    train_frequency: int = 8  # timesteps between updates
    target_network_frequency: int = 300  # timesteps, not updates, between target copies (C)
    tau: float = 1.0  # how far the target network moves in a copy; the paper's is 1
    gamma: float = 0.99  # discount for each timestep (γ)
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    adam_eps: float = 1e-8  # Adam's ε
    weight_decay: float = 0.0  # a step shrinks every weight by this times the learning rate
    max_grad_norm: float | None = None  # longer gradients are scaled down to this norm
    huber_delta: float | None = None  # with --no-distributional, where the loss turns linear
    start_e: float = 1.0  # chance of a random action at the start (ε)
    end_e: float = 0.02  # and after annealing; at 0, what bad actions cost is forgotten
    noisy_e: float = 1.0
    """the share of ε that is kept beside noisy nets; the paper's is 0. Beside them, ε is at most
    0.2 whenever the latest episode reached a terminal state"""
    exploration_fraction: float = 0.5  # share of the budget over which ε falls; Taxi needs half
    max_hold: int = 10_000  # most timesteps that a random action is held for; 1 is plain ε-greedy
    double: bool = True  # double Q-learning: the online network picks the next action
    noisy: bool = True  # explore by noise in the weights; --no-noisy is ε-greedy
    noisy_std: float = 0.25  # the noise's scale at the start (σ0)
    dueling: bool = True  # separate streams for the state's value and the actions' advantages
    n_step: int = 3  # rewards summed before bootstrapping (n); 7 is too many for FrozenLake
    prioritized: bool = True  # replay transitions by their loss; --no-prioritized is uniform

    # At the paper's ω of 0.5 and β of 0.4, the loss meets a rare event too often, and learns those
    # odds. 0.2 is from Clark et al. 2024, https://arxiv.org/abs/2411.03820.

    priority_exponent: float = 0.2  # 0 is uniform, 1 in proportion to the loss (ω)
    start_beta: float = 1.0  # importance-sampling exponent, which if lower rises to 1 (β)
    distributional: bool = True  # learn the return's distribution, not only its mean
    n_atoms: int = 51  # points in the distribution's support (N_atoms)
    v_min: float | None = None  # the lowest discounted return in the support; None follows the task
    v_max: float | None = None  # and the highest
    norm_obs: bool = True  # standardise each observed number by its recent mean and spread
    clip_obs: float | None = None  # clip it at this many spreads; None only shrinks far readings
    norm_reward: bool = True  # with --no-distributional, learn values in units that fit
    bootstrap_timelimit: bool = True  # a time limit is no ending, unless the time left is observed
    preset: Literal["auto", "vector", "minatar", "atari", "atari-100k"] = "auto"  # auto: by the id

    env_id: str = "CartPole-v1"  # a gymnasium id; module:Name-v0 finds module.py in this folder
    total_timesteps: int = 100_000  # the budget
    num_envs: int = 1  # environments stepped together
    env_kwargs: dict = field(default_factory=dict)  # a JSON object passed to gym.make
    seed: int = 1  # the same seed on the CPU gives the same weights
    native_envs: bool = False  # build them all through the id's vector_entry_point
    frame_stack: int = 1  # the policy sees this many of the latest observations
    convolutions: Literal["auto", "small", "nature", "data-efficient", "none"] = "auto"
    """the layers that read an image: auto is nature from 36 pixels a side, and small below"""
    pad_images: bool = True  # pad with zeros where a stride would skip the last rows or columns
    action_masks: bool = False  # take only the actions for which info["action_mask"] is nonzero
    clip_rewards: bool = False  # learn from rewards clipped to ±1; logged returns stay raw
    terminal_on_life_loss: bool = False  # a drop in info["lives"] counts as a terminal state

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
    bfloat16: bool = False  # learn with hidden layers in bfloat16, if the CPU has it


ALGORITHM = "rainbow"
HAS_BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)  # emulated, it is slower
GAMES = dict(
    norm_obs=False,
    norm_reward=False,
    max_grad_norm=10.0,
    huber_delta=1.0,
    max_hold=1,
    noisy_e=0.0,
)
PRESETS: dict = {  # defaults, which any flag overrides
    "vector": {},
    "minatar": dict(
        GAMES,
        total_timesteps=1_000_000,
        num_envs=16,
        learning_starts=5_000,
        train_frequency=16,
        end_e=0.05,
        exploration_fraction=0.1,
        hidden_sizes=(64,),  # dqn.py's 128 units, split between the two streams
        target_network_frequency=500,
        adam_eps=1e-6,
        weight_decay=0.3,  # without it, the weights and their noise only grow
        noisy_std=0.1,
        v_min=0.0,  # no MinAtar reward is negative
    ),
    "atari": dict(
        GAMES,
        total_timesteps=50_000_000,
        hidden_sizes=(512,),
        layer_norm=False,
        buffer_size=1_000_000,
        batch_size=32,
        learning_starts=20_000,
        target_network_frequency=8_000,
        learning_rate=6.25e-5,
        anneal_lr=False,
        adam_eps=1.5e-4,
        end_e=0.01,
        exploration_fraction=0.00125,
        train_frequency=4,
        noisy_std=0.5,  # dqn_zoo and Kaixhin/Rainbow use 0.1
        priority_exponent=0.5,
        start_beta=0.4,
        v_min=-10.0,
        v_max=10.0,
        frame_stack=4,
        clip_rewards=True,
        terminal_on_life_loss=True,
        eval_max_steps=27_000,
    ),
}
PRESETS["atari-100k"] = dict(  # data-efficient Rainbow, van Hasselt et al. 2019
    PRESETS["atari"],
    total_timesteps=100_000,
    convolutions="data-efficient",
    pad_images=False,
    hidden_sizes=(256,),
    buffer_size=110_000,  # room for the whole run, each episode's last frame included
    learning_starts=1_600,
    train_frequency=1,
    target_network_frequency=2_000,
    learning_rate=1e-4,
    exploration_fraction=0.1,
    noisy_std=0.1,
    n_step=20,
)

# ---- Equations -----------------------------------------------------------------------------------


def project_distribution(
    rewards: Tensor,  # [B], n-step returns
    discounts: Tensor,  # [B], γ ** n, or 0 after a terminal state
    next_probs: Tensor,  # [B, Z]
    support: Tensor,  # [Z], evenly spaced
) -> tuple:  # [B, Z], []
    """The target Φ_z(r + γ z), and the share of its mass that fell outside the support."""
    last = len(support) - 1
    returns = rewards[:, None] + discounts[:, None] * support
    positions = (returns - support[0]) * (last / (support[-1] - support[0]))  # in atoms
    inside = positions.clamp(0, last)
    # Split between `lower` and the atom above. With floor and ceil, which coincide when a return
    # lands on an atom, both shares would be 0 and its mass would vanish.
    lower = inside.long().clamp(0, last - 1)  # a NaN too is an index, and so reaches the loss
    upper_mass = next_probs * (inside - lower)
    target = torch.zeros_like(next_probs)
    target.scatter_add_(1, lower, next_probs - upper_mass)
    target.scatter_add_(1, lower + 1, upper_mass)
    clipped = (next_probs * ((positions - inside).abs() > 1e-3)).sum(1).mean()
    return target, clipped


def kl_divergence(target: Tensor, logits: Tensor) -> Tensor:  # [B, Z], [B, Z] -> [B]
    """From logits: clamping a probability before its log would cut the gradient at tiny ones."""
    return kl_div(logits.log_softmax(1), target, reduction="none").sum(1)


def dueling_logits(values: Tensor, advantages: Tensor) -> Tensor:  # [B, Z], [B, A, Z] -> [B, A, Z]
    """Combined for each atom, before the softmax: the mean is over actions only."""
    return advantages + (values - advantages.mean(1))[:, None]


def at_actions(outputs: Tensor, actions: Tensor) -> Tensor:  # [B, A, Z], [B] -> [B, Z]
    return outputs.take_along_dim(actions[:, None, None], 1).squeeze(1)


def greedy_actions(qs: Tensor, masks: Any) -> Tensor:  # [B, A], [B, A] or None -> [B]
    """argmax over the actions, or over those that a mask allows."""
    if masks is not None:
        qs = qs.where(torch.as_tensor(masks, device=qs.device), -inf)
    return qs.argmax(1)


def epsilon_at(args: Args, timesteps: int, terminated: bool) -> float:
    if timesteps < args.learning_starts:  # an untrained network has nothing to exploit
        return 1.0
    progress = min(1, timesteps / max(1, args.exploration_fraction * args.total_timesteps))
    epsilon = args.start_e + progress * (args.end_e - args.start_e)
    if args.noisy:  # search widely only if the latest episode ran out of time
        epsilon = args.noisy_e * (min(epsilon, 0.2) if terminated else epsilon)
    return epsilon


# ---- Networks ------------------------------------------------------------------------------------


class NoisyLinear(nn.Linear):
    """y = (W + σ_W ⊙ ε_out ε_inᵀ) x + b + σ_b ⊙ ε_out. Without noise, a plain linear layer."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__(inputs, outputs)  # uniform in ±1/√inputs, as the noisy nets paper has it
        self.initial_std = args.noisy_std / sqrt(inputs)
        if args.noisy:
            self.weight_std = nn.Parameter(torch.full_like(self.weight, self.initial_std))
            self.bias_std = nn.Parameter(torch.full_like(self.bias, self.initial_std))

    def forward(self, x: Tensor, noise: Sequence = ()) -> Tensor:
        if not noise:
            return super().forward(x)
        noise_in, noise_out = noise  # one draw for the batch, so one matrix product serves it all
        if len(x) <= 32:  # for a few rows, scaling x and y costs less than building the weights
            spread = linear(x * noise_in, self.weight_std, self.bias_std)
            return super().forward(x) + noise_out * spread
        weight = self.weight.addcmul(self.weight_std, noise_out.outer(noise_in))
        return linear(x, weight, self.bias.addcmul(self.bias_std, noise_out))


class Stream(nn.Module):
    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        hidden = args.hidden_sizes[-1]
        self.hidden = NoisyLinear(inputs, hidden, args)
        self.norm = nn.LayerNorm(hidden) if args.layer_norm else nn.Identity()
        self.output = NoisyLinear(hidden, outputs, args)
        self.noise_sizes = [inputs, hidden, hidden, outputs]  # ε_in and ε_out, of each layer

    def forward(self, features: Tensor, noise: Sequence) -> Tensor:
        hidden = self.norm(self.hidden(features, noise[:2])).relu()
        with torch.autocast("cpu", enabled=False):  # bfloat16 cannot tell close values apart
            return self.output(hidden.float(), noise[2:])


class QNetwork(nn.Module):
    """Observations to each action's logits over the Z atoms, [B, A, Z]."""

    def __init__(self, args: Args, task: "Task") -> None:
        super().__init__()
        encoder = Encoder(args, task)  # standardises, and convolves any image
        layers: list = [encoder]
        sizes = (encoder.size, *args.hidden_sizes[:-1])
        for inputs, outputs in pairwise(sizes):  # not noisy, as if they were convolutions
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        self.torso: Any = nn.Sequential(*layers)
        self.atoms = args.n_atoms if args.distributional else 1
        self.advantage = Stream(sizes[-1], task.actions.size * self.atoms, args)
        self.value = Stream(sizes[-1], self.atoms, args) if args.dueling else None
        self.noise_sizes = self.advantage.noise_sizes + getattr(self.value, "noise_sizes", [])

    def forward(self, observations: Tensor, noisy: bool = False) -> Tensor:
        noise: Sequence = ()
        if noisy:  # new at every pass, and factorised: a number for each input and each output
            normal = torch.randn(sum(self.noise_sizes), device=observations.device)
            # f(x) = sgn(x) √|x|, in four pieces for each stream: ε_in and ε_out of its two layers
            noise = (normal.sign() * normal.abs().sqrt()).split_with_sizes(self.noise_sizes)
        features = self.torso(observations)
        advantages = self.advantage(features, noise[:4]).unflatten(1, (-1, self.atoms))
        if not self.value:
            return advantages
        return dueling_logits(self.value(features, noise[4:]), advantages)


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
        self.online = QNetwork(args, task)
        self.target = deepcopy(self.online).requires_grad_(False)
        self.target.torso[0].normalizers = self.online.torso[0].normalizers  # the same statistics
        self.support = Support(args)  # its `atoms` are z, evenly spaced from v_min to v_max
        # With --no-distributional, these layers are rescaled when the values' scale moves.
        outputs = [x.output for x in self.modules() if isinstance(x, Stream)]
        self.value_scale = ValueScale([] if args.distributional else outputs)
        self.to(args.device).eval()  # except for the pass that it learns from
        adam: dict = dict(eps=args.adam_eps, weight_decay=args.weight_decay, fused=True)
        self.optimizer = torch.optim.AdamW(self.online.parameters(), args.learning_rate, **adam)
        self.timesteps = self.updates = 0
        self.charts: dict = {}  # a number put here is charted

    def forward(self, observations: Tensor, noisy: bool = False) -> Tensor:
        return self.online(observations, noisy)

    @torch.autocast("cpu", enabled=False)
    def q_values(self, outputs: Tensor) -> Tensor:  # [..., Z] -> [...]
        if not self.args.distributional:
            return outputs[..., 0]
        atoms = self.support.atoms  # measured from the first, or a large offset would blur them
        return atoms[0] + outputs.softmax(-1) @ (atoms - atoms[0])

    @torch.inference_mode()
    def act(
        self,
        observations: ndarray,
        masks: Any = None,
        deterministic: bool = False,
        holds: Any = (),
        terminated: bool = False,
    ) -> Tensor:
        """The best action under fresh noise or, with chance ε, the best by random values.

        Those are held for a while, as a list for each environment in `holds`.
        """
        args = self.args
        inputs = torch.as_tensor(observations, device=args.device)
        qs = self.q_values(self(inputs, args.noisy and not deterministic)).cpu()
        epsilon = 0 if deterministic else epsilon_at(args, self.timesteps, terminated)
        for env, hold in enumerate(holds or [[] for _ in qs]):
            if not hold and torch.rand(()).item() < epsilon:
                # P(length ≥ n) = n^(-1/ε), so long holds fade as ε does. They hinder fine control.
                length = int(min(torch.rand(()) ** -epsilon, args.max_hold))  # type: ignore
                hold += [torch.rand_like(qs[env])] * length
            if hold:
                qs[env] = hold.pop()
        return greedy_actions(qs, masks)

    def update(self, replay: "Replay", progress: float) -> None:
        """Learn from one batch. `progress` is the share of the budget spent."""
        args = self.args
        if args.anneal_lr:
            self.optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress)
        if self.updates % 200 == 0:
            measure_scales(self, replay)
        beta = args.start_beta + progress * (1 - args.start_beta)
        slots, weights = replay.sample(args.batch_size, beta)
        batch = replay.transitions(slots) | {"weights": weights}
        if not args.distributional:
            batch["rewards"] = self.value_scale(batch["rewards"], batch["discounts"])
        tensors = {name: torch.as_tensor(x, device=args.device) for name, x in batch.items()}
        with torch.autocast("cpu", enabled=args.bfloat16 and HAS_BFLOAT16, cache_enabled=False):
            charts, errors = self.learn(**tensors)
        replay.update_priorities(slots, errors.numpy(force=True))
        self.charts |= charts
        self.updates += 1

    def learn(
        self,
        observations: Tensor,
        actions: Tensor,
        rewards: Tensor,
        discounts: Tensor,
        next_observations: Tensor,
        weights: Tensor,
        next_masks: Any = None,
    ) -> tuple:
        """One gradient step. It gives the numbers to chart, and each transition's new priority."""
        args = self.args
        with torch.no_grad():
            next_outputs = self.target(next_observations, args.noisy)  # [B, A, Z]
            chooser = self.online(next_observations, args.noisy) if args.double else next_outputs
            next_actions = greedy_actions(self.q_values(chooser), next_masks)
            next_logits = at_actions(next_outputs, next_actions)  # [B, Z]
        self.online.train()
        logits = at_actions(self.online(observations, args.noisy), actions)
        self.online.eval()
        if args.distributional:
            next_probs = next_logits.softmax(1)
            target, clipped = project_distribution(
                rewards, discounts, next_probs, self.support.atoms
            )
            losses = errors = kl_divergence(target, logits)
            charts = dict(q_values=self.q_values(logits).mean(), clipped_mass=clipped)
        else:  # one output for each action, which is its Q value, as in Eq. 1
            qs = logits[:, 0]
            targets = rewards + discounts * next_logits[:, 0]
            losses = huber_loss(qs, targets, reduction="none", delta=args.huber_delta or inf)
            errors = (qs - targets).abs()
            charts = dict(q_values=self.value_scale.unscaled(qs.mean()))
        loss = (weights * losses).mean()
        charts["td_loss"] = loss
        self.optimizer.zero_grad()
        loss.backward()
        if args.max_grad_norm:
            clip_grad_norm_(self.optimizer.param_groups[0]["params"], args.max_grad_norm)
        self.optimizer.step()
        return {f"losses/{name}": x.detach() for name, x in charts.items()}, errors.detach()


# ---- Experience ----------------------------------------------------------------------------------


class Step(NamedTuple):
    """One step of N environments, with a row for each. Their `info` is in `envs.infos`."""

    valid: ndarray  # the row is a transition, and not the reset that follows an ending
    observations: ndarray  # flat; in a reset's row, the last one of the episode that ended
    actions: ndarray  # in the agent's units
    rewards: ndarray
    next_observations: ndarray  # at an episode's end, its true last observation
    # No bootstrap. With --no-bootstrap-timelimit, `envs.step` sets it at a time limit too.
    terminated: ndarray  # the action reached a terminal state or, if that counts, lost a life
    dones: ndarray  # the episode is over, at a terminal state or at a time limit


class Replay:
    """The latest n-step transitions, sampled by priority, with each frame stored once.

    A slot holds a frame and the transition that starts at it. Of N environments, each has every
    Nth slot, as a ring, so its next frame is N slots ahead and its earlier ones are behind. An
    episode's last frame takes a slot too, but no transition starts there.
    """

    def __init__(self, args: Args, envs: "Environments") -> None:
        self.args = args
        self.envs = envs.count
        self.size = ceil(args.buffer_size / self.envs) * self.envs
        least = (args.frame_stack + args.n_step + 1) * self.envs
        require(self.size >= least, f"--buffer-size must be {least} or more.")
        self.frames = np.zeros((self.size, envs.size // args.frame_stack), envs.dtype)
        self.ages = np.zeros(self.size, np.int32)  # steps since the episode's first frame
        self.actions = np.zeros(self.size, np.int64)
        self.rewards = np.zeros(self.size, np.float32)
        self.discounts = np.zeros(self.size, np.float32)
        if args.action_masks:
            self.masks = np.zeros((self.size, envs.actions.size), bool)
        self.spans = np.zeros(self.size, np.int32)  # steps to the next observation: n, or a tail's
        self.tree = SumTree(self.size)  # priority ** ω, or 0 where there is no whole transition
        self.exponent = args.priority_exponent if args.prioritized else 0.0
        self.max_priority = 1.0
        self.filled = 0
        self.heads = list(range(-self.envs, 0))  # each environment's newest slot
        self.in_episode = [False] * self.envs

    def shift(self, slots: Any, steps: Any) -> Any:
        """The slots that are so many steps later, in the same environments."""
        return (slots + steps * self.envs) % self.size

    def add(self, step: Step, next_masks: Any = None) -> None:
        for env in step.valid.nonzero()[0].tolist():
            if not self.in_episode[env]:
                self.in_episode[env] = True
                self.write_frame(env, step.observations[env], age=0)
            slot = self.heads[env]
            self.write_frame(env, step.next_observations[env], age=self.ages[slot] + 1)
            if next_masks is not None:
                self.masks[self.heads[env]] = next_masks[env]
            self.actions[slot] = step.actions[env]
            # Only a terminal state zeroes it. At a time limit the future is unseen, not void.
            discount = 0 if step.terminated[env] else self.args.gamma
            self.extend_windows(slot, step.rewards[env], discount)
        for ended in step.dones.nonzero()[0]:
            self.end_episode(ended)  # type: ignore[arg-type]

    def extend_windows(self, slot: int, reward: float, discount: float) -> None:
        """Open a window at `slot`, and add its step to every open window of the episode."""
        self.rewards[slot] = 0
        self.discounts[slot] = 1
        self.spans[slot] = 0
        windows = self.shift(slot, -np.arange(min(self.args.n_step, self.ages[slot] + 1)))
        self.rewards[windows] += self.discounts[windows] * reward
        self.discounts[windows] *= discount
        self.spans[windows] += 1
        if len(windows) == self.args.n_step:
            self.admit(windows[-1])

    def end_episode(self, env: int) -> None:
        """An episode's last windows never reach n steps, and may hold its only reward."""
        if self.in_episode[env]:
            self.in_episode[env] = False
            head = self.heads[env]
            self.admit(self.shift(head, -np.arange(1, min(self.args.n_step, self.ages[head] + 1))))

    def admit(self, slots: Any) -> None:
        """New transitions enter at the highest priority so far, so that each is soon replayed."""
        self.tree.set(slots, self.max_priority**self.exponent)

    def write_frame(self, env: int, observation: ndarray, age: int) -> None:
        slot = self.heads[env] = self.shift(self.heads[env], 1)
        self.frames[slot] = observation[-self.frames.shape[1] :]
        self.ages[slot] = age
        self.filled = max(self.filled, slot + 1)
        for ahead in range(self.args.frame_stack):  # these were built on the frame overwritten
            stale = self.shift(slot, ahead)
            if self.tree.leaves[stale]:
                self.tree.set(stale, 0)

    def observations(self, slots: ndarray) -> ndarray:
        """The latest frames at each slot, stacked. An episode's first frame pads its start."""
        if self.args.frame_stack == 1:
            return self.frames.take(slots, axis=0)
        back = np.minimum(np.arange(self.args.frame_stack)[::-1], self.ages[slots, None])
        return self.frames.take(self.shift(slots[:, None], -back), axis=0).reshape(len(slots), -1)

    def transitions(self, slots: ndarray) -> dict:
        ends = self.shift(slots, self.spans[slots])
        batch = dict(
            observations=self.observations(slots),
            actions=self.actions[slots],
            rewards=self.rewards[slots],
            discounts=self.discounts[slots],
            next_observations=self.observations(ends),
        )
        if self.args.action_masks:
            batch["next_masks"] = self.masks[ends]
        return batch

    def sample(self, batch_size: int, beta: float) -> tuple:
        """Slots, one from each equal stretch of the total priority, and importance weights."""
        stretches = np.arange(batch_size) + torch.rand(batch_size, dtype=torch.float64).numpy()
        slots = self.tree.find(stretches * (self.tree.total() / batch_size))
        weights = self.tree.leaves[slots] ** -beta  # (size × probability) ** -β, but for a constant
        # By the batch's largest, not the buffer's, so that one tiny priority shrinks no other step.
        return slots, (weights / weights.max()).astype(np.float32)

    def update_priorities(self, slots: ndarray, errors: ndarray) -> None:
        require(np.isfinite(errors).all(), "Non-finite loss. Lower the learning rate.")
        priorities = np.maximum(errors, 1e-6, dtype=float)  # at 0 it would never be seen again
        self.max_priority = max(self.max_priority, float(priorities.max()))
        self.tree.set(slots, priorities**self.exponent)

    def columns(self) -> dict:
        """Views of the filled part of every array: saving them copies nothing."""
        return {k: x[: self.filled] for k, x in vars(self).items() if isinstance(x, ndarray)}

    def state_dict(self) -> dict:
        columns = {name: torch.from_numpy(column) for name, column in self.columns().items()}
        return dict(
            columns=columns,
            filled=self.filled,
            heads=self.heads,
            in_episode=self.in_episode,
            max_priority=self.max_priority,
            leaves=torch.from_numpy(self.tree.leaves[: self.filled]),
        )

    def load_state_dict(self, state: dict) -> None:
        require(len(state["heads"]) == self.envs, "The replay is laid out for another --num-envs.")
        self.filled = state["filled"]
        self.heads = state["heads"]
        for name, column in self.columns().items():
            column[:] = state["columns"][name].numpy()
        self.max_priority = state["max_priority"]
        self.tree.set(np.arange(self.filled), state["leaves"].numpy())
        self.in_episode = state["in_episode"]
        for env in range(self.envs):  # they start again
            self.end_episode(env)


class SumTree:
    """Draws leaves in proportion to their values, a batch at a time, in O(log n)."""

    WIDTH = 16  # children of a node: a shallow tree takes fewer NumPy calls than a binary one

    def __init__(self, size: int) -> None:
        self.levels: list = []  # from the leaves up, each as [parents, WIDTH]
        while size > 1:
            size = ceil(size / self.WIDTH)
            self.levels.append(np.zeros((size, self.WIDTH)))
        self.leaves = self.levels[0].ravel()

    def total(self) -> float:
        return self.levels[-1].sum()

    def set(self, nodes: Any, values: Any) -> None:
        self.leaves[nodes] = values
        for children, parents in pairwise(self.levels):
            nodes = nodes // self.WIDTH
            # Summed afresh: adding differences would let rounding errors pile up.
            parents.put(nodes, children.take(nodes, axis=0).sum(-1))

    def find(self, draws: ndarray) -> ndarray:
        """The leaf whose stretch of [0, total] holds each draw. Never a leaf of value 0."""
        nodes = np.zeros(len(draws), int)
        edges = np.zeros((len(draws), self.WIDTH + 1))
        for level in reversed(self.levels):
            level.take(nodes, axis=0).cumsum(1, out=edges[:, 1:])
            draws = np.minimum(draws, np.nextafter(edges[:, -1], 0))  # rounding may overshoot
            child = (edges > draws[:, None]).argmax(1) - 1
            nodes = nodes * self.WIDTH + child
            draws = draws - edges[np.arange(len(draws)), child]
        return nodes


# ---- Training ------------------------------------------------------------------------------------


def make_env(args: Args) -> Any:
    """The task, as it is scored and as load_policy's caller sees it. Add its wrappers here."""
    if family(args.env_id) == "atari":
        return make_atari(args)
    return gym_make(args)


def train(args: Args, on_evaluation: Any = None, make_env: Any = None) -> dict:
    """DQN's loop. `make_env()` replaces --env-id. It gives what results.json holds."""
    with started(args, Replay, on_evaluation, make_env) as (envs, agent, replay, run):
        holds: list = [[] for _ in range(envs.count)]
        terminated = False  # the latest episode to end did so at a terminal state
        while agent.timesteps < args.total_timesteps:
            progress = agent.timesteps / args.total_timesteps
            actions = agent.act(
                envs.observations,
                allowed_actions(envs, envs.playing),
                holds=holds,
                terminated=terminated,
            )
            step = game_step(envs, actions)  # `envs.step`, with any clipped rewards and lost lives
            for env in step.dones.nonzero()[0]:
                holds[env].clear()  # no random action outlasts its episode
                terminated = step.terminated[env]
            replay.add(step, allowed_actions(envs, step.valid & ~step.terminated))
            for _ in step.valid.nonzero()[0]:  # one by one, so that --num-envs changes no schedule
                agent.timesteps += 1
                if agent.timesteps > args.learning_starts:
                    if agent.timesteps % args.train_frequency == 0 and replay.tree.total():
                        agent.update(replay, progress)
                    if agent.timesteps % args.target_network_frequency == 0:
                        polyak_update(agent.target, agent.online, args.tau)  # at τ = 1, a copy
            run.tick(step)  # charts, checkpoints and evaluations
    return agent.results


# ==================================================================================================
# The paper ends here. Next is what lets it take any task: scales that no one number can move far,
# convolutions for images, and the conventions of games.
# ==================================================================================================

# The networks or the replay are built on them.
FIXED_ON_RESUME = """preset init_from hidden_sizes layer_norm convolutions pad_images frame_stack
    norm_obs clip_obs norm_reward buffer_size num_envs gamma bootstrap_timelimit action_masks
    clip_rewards terminal_on_life_loss noisy noisy_std dueling distributional n_atoms v_min v_max
    n_step prioritized priority_exponent""".split()


def preset_for(settings: dict) -> dict:
    name = settings["preset"]
    if name == "auto":
        name = family(settings["env_id"])
    return PRESETS[name] | {"preset": name}


# ---- Scales --------------------------------------------------------------------------------------

KNEE = 5.0  # in spreads: beyond it, a reading grows only as its logarithm does
FAR = 10.0  # in spreads: the furthest that one reward can stand out from those that recur
OUTPUT_STD = 30.0  # the spread of the returns, in the units that a network gives


def winsorized(values: ndarray, copies: int = 1) -> ndarray:  # [B] -> [B]
    # The highest and lowest values become the next ones in, so a size counts once it recurs.
    copies = min(copies, (len(values) - 1) // 2)  # one reward is in up to n windows
    ordered = np.sort(values)
    return values.clip(ordered[copies], ordered[-1 - copies])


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
    def measure(self, rewards: ndarray, discounts: ndarray, copies: int) -> ndarray:
        # Pop-Art (van Hasselt et al. 2016): as the units move, learned values stay the same.
        # It gives the return of each step, if all were like it. Any return is a mean of those.
        old_mean = self.mean.item()
        old_unit = self.unit
        weights = np.maximum(1 - discounts, 1e-4, dtype=float)  # γ may be 1
        rewards = weights * winsorized(rewards / weights, copies)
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
        return rewards / weights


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


# The atoms z. An end that no flag fixes follows the task's returns. That moves every Q value alike,
# so the best action stays the best. But the values must be learned again, so it moves ever slower.
class Support(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.follows = args.distributional and None in (args.v_min, args.v_max)
        low, high = self.ends(-1.0, 1.0)
        fits = args.n_atoms > 1 and -inf < low < high < inf
        require(fits, "The support needs --n-atoms of 2 or more, and --v-min below --v-max.")
        self.atoms = nn.Buffer(torch.linspace(low, high, args.n_atoms))

    def ends(self, low: float, high: float) -> tuple:
        # These ends, but for those that flags fix. A free one keeps clear of the other.
        v_min = self.args.v_min
        v_max = self.args.v_max
        width = high - low
        if v_min is not None:
            low = v_min
            if high <= low:
                high = low + max(width, abs(low))
        if v_max is not None:
            high = v_max
            if high <= low and v_min is None:
                low = high - max(width, abs(high))
        return low, high

    def fit(self, scale: ValueScale, returns: ndarray) -> None:
        # Move toward the returns that n-step windows can add up to, within the scale's limits.
        reach = (scale.mean + scale.limits).numpy(force=True)  # an extreme step, then mean ones
        low, high = reach.clip(returns.min(), returns.max()).tolist()
        # So that a reward seen only once is still the best or worst, and float32 tells atoms apart.
        margin = max(scale.std.item(), 1e-4 * abs(scale.mean.item()))
        wanted = self.atoms.new_tensor(self.ends(low - margin, high + margin))
        share = 4 / (3 + scale.count)  # as the scale has just moved
        low, high = self.atoms[[0, -1]].lerp(wanted, share).tolist()
        self.atoms.copy_(torch.linspace(low, high, self.args.n_atoms))


def measure_scales(agent: Agent, replay: Replay) -> None:
    # Bring the scales up to date with the replay.
    args = agent.args
    slots = np.flatnonzero(replay.tree.leaves)
    encoder = agent.online.torso[0]
    if args.norm_obs:  # no slot is drawn twice, or its readings would seem to have recurred
        chosen = torch.randperm(len(slots))[: encoder.rows_at_once].numpy()
        sample = torch.as_tensor(replay.observations(slots[chosen]), device=args.device)
        encoder.measure(sample)
    windows = replay.rewards[slots], replay.discounts[slots], replay.spans[slots].max()
    if agent.support.follows:
        agent.support.fit(agent.value_scale, agent.value_scale.measure(*windows))
    elif args.norm_reward and not args.distributional:
        agent.value_scale.measure(*windows)
        agent.charts["charts/reward_scale"] = agent.value_scale.unit
    if args.noisy:  # of the layer that the choice of action comes from
        agent.charts["losses/noise_scale"] = agent.online.advantage.output.weight_std.abs().mean()


# ---- Games ---------------------------------------------------------------------------------------


def family(env_id: str) -> str:
    # The preset that suits an id. A game has its id only once its package has registered it.
    name = env_id.rpartition(":")[2]
    if name.startswith("MinAtar/"):
        if name not in gym.registry and find_spec("minatar"):
            import_module("minatar.gym").register_envs()
        return "minatar"
    if name not in gym.registry and find_spec("ale_py"):
        import_module("ale_py")
    specs = [gym.registry.get(name + version) for version in ("", "-v4", "-v5")]
    return "atari" if "ale_py." in str(specs) else "vector"


def make_atari(args: Args) -> Any:
    # Grey 84 × 84 frames, one in 4, with no sticky actions, up to 30 no-ops and 30 minutes.
    require(args.env_kwargs.get("obs_type") != "ram", "For Atari's RAM, call train(make_env=...).")
    rules = dict(repeat_action_probability=0.0, max_num_frames_per_episode=108_000)
    if args.native_envs:  # ale-py does the preprocessing
        return gym_make(args, stack_num=1, reward_clipping=False, use_fire_reset=False, **rules)
    game = gym_make(args, frameskip=1, **rules)
    noops = 30 if "NOOP" in game.unwrapped.get_action_meanings() else 0
    env = gym.wrappers.AtariPreprocessing(game.unwrapped, noops)
    if limit := game.spec.max_episode_steps:  # outside the frame skip, so that it counts timesteps
        return gym.wrappers.TimeLimit(env, limit)
    return env


def game_step(envs: "Environments", actions: Tensor) -> Step:
    # `envs.step`, with --clip-rewards and --terminal-on-life-loss.
    lives = np.copy(envs.infos.get("lives", 0))
    step = envs.step(actions)
    if envs.args.clip_rewards:
        step = step._replace(rewards=step.rewards.clip(-1, 1))
    if envs.args.terminal_on_life_loss:  # the episode goes on: a reset would restart the game
        step.terminated[step.valid & (envs.infos.get("lives", 0) < lives)] = True
    return step


def allowed_actions(task: Any, rows: ndarray) -> Any:
    # With --action-masks, the actions that are open in these rows, [N, A]. Otherwise, None.
    if not task.args.action_masks:
        return None
    choices = task.actions.choices
    masks = np.ones((len(rows), sum(choices)), bool)
    for row in rows.nonzero()[0]:
        if row not in task.pending:
            require("action_mask" in task.infos, '--action-masks needs an "action_mask".')
            mask = np.concatenate(task.infos["action_mask"][row], None, dtype=float)  # of its parts
            require(len(mask) == sum(choices), f"An action_mask must be for {choices} choices.")
            *parts, _ = np.split(mask, np.cumsum(choices))
            require(all(map(np.any, parts)), "An action_mask allows nothing, and is not terminal.")
            masks[row] = mask
    return masks


# ---- Starting from another run's policy ----------------------------------------------------------


def start_anew(agent: Agent) -> None:
    # After --init-from, the task may be in other units: a scale's next measurement stands alone.
    for module in agent.modules():
        if isinstance(module, Scale):
            module.count.zero_()
        if isinstance(module, NoisyLinear) and agent.args.noisy:  # σ is what it is at any start
            nn.init.constant_(module.weight_std, module.initial_std)
            nn.init.constant_(module.bias_std, module.initial_std)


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


# Between the agent's actions, 0 to n - 1, and the environment's own.
class Actions:
    def __init__(self, space: Any) -> None:
        others = (
            "sac.py or ppo_continuous.py for Boxes, and else ppo_discrete.py or ppo_recurrent.py"
        )
        require(isinstance(space, Discrete), f"For {space} actions, use {others}.")
        self.space = space
        self.size = int(space.n)
        self.choices = [self.size]

    def to_env(self, actions: ndarray) -> Any:
        return (self.space.start + actions).astype(self.space.dtype)

    def put_logged(self, actions: ndarray, infos: dict) -> None:
        for row in np.flatnonzero(infos[f"_{ACTION_TAKEN}"]):
            taken = infos[ACTION_TAKEN][row] - self.space.start
            require(taken in range(self.size), f"A logged action is not in {self.space}.")
            actions[row] = taken


def choose(agent: Agent, task: Task, deterministic: bool) -> Tensor:
    return agent.act(task.observations, allowed_actions(task, task.playing), deterministic)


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

    def __call__(
        self, observation: Any, deterministic: bool = True, action_mask: Any = None
    ) -> Any:
        self.infos = {} if action_mask is None else {"action_mask": [action_mask]}
        require(self.args.action_masks or not self.infos, "It learned without --action-masks.")
        self.observe(batched(self.spaces[0], [observation]))
        self.playing[0] = True
        actions = choose(self.agent, self, deterministic).numpy(force=True)
        return self.actions.to_env(actions).item()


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
