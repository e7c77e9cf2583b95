# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium>=1.4", "numpy>=2.4", "tensorboard>=2.22", "torch>=2.13", "tqdm>=4.70",
#     "tyro>=1.0.17",
# ]
# ///
"""Soft Actor-Critic, with a learned temperature.

Haarnoja et al. 2018, https://arxiv.org/abs/1812.05905

    python sac.py --env-id HalfCheetah-v5 --total-timesteps 100_000 --run-dir runs/a
    python sac.py --resume runs/a --total-timesteps 200_000
    python sac.py --evaluate runs/a

From the paper to the code:

    reparameterised action and its log π     squashed_sample
    soft Bellman target, in J_Q              soft_target
    policy objective J_π                     policy_loss
    temperature objective J(α)               temperature_loss
    the algorithm                            train, Agent.learn

Differences from the paper, and why:

- A time limit is no ending: the transition keeps its discount and its true next observation.
- The first actions are uniformly random, so that learning starts from varied data.
- Learning rates are 1e-3, not 3e-4, and τ is 0.02, not 0.005, for quicker progress on short
  budgets. Neither has been tuned on long ones.
- The temperature is learned as log α, which keeps it positive. The policy's log spread is held in
  [-20, 2], so that it can neither vanish nor explode.
- Actions are in [-1, 1] whatever the environment's bounds, so that the entropy target, minus the
  number of action dimensions, means the same on every task.
"""

import copy
import importlib.metadata
import importlib.util
import json
import math
import os
import random
import shlex
import shutil
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, get_args

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium import spaces
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "sac"

# ---- Settings ------------------------------------------------------------------------------------

# Each kind of number carries its range, which check_args enforces.
Count = Annotated[int, ("1 or more", lambda x: x >= 1)]
Whole = Annotated[int, ("0 or more", lambda x: x >= 0)]
Positive = Annotated[float, ("finite and above 0", lambda x: 0 < x < math.inf)]
NotNegative = Annotated[float, ("finite and 0 or more", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, ("from 0 to 1", lambda x: 0 <= x <= 1)]
Share = Annotated[float, ("above 0 and at most 1", lambda x: 0 < x <= 1)]
Widths = Annotated[tuple[int, ...], ("widths of 1 or more", lambda x: min(x, default=0) >= 1)]
Json = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        1, "JSON", lambda words: words[0], lambda _: True, lambda value: [json.dumps(value)]
    ),
]


@dataclass(frozen=True, kw_only=True)
class Args:
    """Train SAC. A timestep is one action in one environment; counts sum over environments."""

    env_id: str = "Pendulum-v1"  # a gymnasium id; module:Name-v0 finds module.py in this folder
    env_kwargs: Json = field(default_factory=dict)  # a JSON object passed to gym.make
    total_timesteps: Count = 10_000  # the budget
    seed: Whole = 1  # the same seed on the CPU gives the same weights
    num_envs: Count = 1  # environments stepped together
    async_envs: bool = False  # step each environment in its own process
    bootstrap_timelimit: bool = True
    """a time limit is no ending; turn this off only when the limit is part of the task and the
    time left is in the observation"""

    hidden_sizes: Widths = (256, 256)  # layer widths, of the actor and of each critic
    buffer_size: Count = 1_000_000  # transitions kept for replay
    batch_size: Count = 256  # transitions in an update
    learning_starts: Whole = 2_000  # timesteps of random actions before the first update
    updates_per_timestep: Positive = 1.0  # may be a fraction: 0.25 is one update in 4 timesteps
    gamma: Fraction = 0.99  # discount for each timestep (γ)
    tau: Share = 0.02  # how far the target critics move toward the critics in an update (τ)
    policy_lr: Positive = 1e-3  # Adam's step size for the actor (λ_π)
    q_lr: Positive = 1e-3  # Adam's step size for the critics and the temperature (λ_Q, λ)
    alpha: NotNegative = 0.2  # the temperature (α); with --autotune, its starting value
    autotune: bool = True  # learn the temperature; --no-autotune holds it at --alpha

    run_dir: str | None = None  # default: runs/{env}__{script}__{seed}__{time}
    resume: str | None = None  # carry on the run in this folder; flags given beside it win
    evaluate: str | None = None  # score the policy in this folder, without training
    eval_episodes: Whole = 10  # episodes of each kind in an evaluation; 0 for no evaluation
    eval_frequency: Whole = 0  # timesteps between evaluations; 0 for only at the end
    eval_max_steps: Count = 10_000  # ends evaluation episodes where no time limit is registered
    capture_video: bool = False  # record evaluation episodes
    checkpoint_frequency: Whole = 10_000  # timesteps between checkpoints; 0 for only at the end
    device: str = "auto"  # auto (CUDA if there is any), cpu, cuda, cuda:1, ...
    threads: Count = 1  # torch's CPU threads
    compile: bool = False  # torch.compile the update; needs a C++ compiler

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["given"] = set(given)
        return args

    def __post_init__(self) -> None:
        inherit(self, saved_settings(self))


FIXED_ON_RESUME = ("hidden_sizes", "buffer_size", "gamma", "bootstrap_timelimit")


class RunError(Exception):
    """A problem that the user can put right. The command line shows it without a traceback."""


# ---- Environment ---------------------------------------------------------------------------------


def make_env(args: Args, render: bool = False) -> gym.Env:
    """One environment, as load_policy's caller would see it. Add your own wrappers here."""
    return gym_make(args, render)


class Units:
    """Converts between an environment's units and the agent's: flat float32, actions in [-1, 1]."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        if not isinstance(action_space, spaces.Box):
            raise RunError(
                f"{ALGORITHM}.py needs Box actions, not {action_space}. "
                "For Discrete actions, use dqn.py or rainbow.py."
            )
        if not observation_space.is_np_flattenable:
            raise RunError(f"{observation_space} has no fixed size. Pad it to one in a wrapper.")
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_size = spaces.flatdim(observation_space)
        self.action_size = spaces.flatdim(action_space)
        self.agent_observations = spaces.Box(-np.inf, np.inf, (self.observation_size,))
        self.agent_actions = spaces.Box(-1, 1, (self.action_size,))
        self.low = action_space.low.astype(np.float64).ravel()
        self.high = action_space.high.astype(np.float64).ravel()
        if np.maximum(-self.low, self.high).max() >= 1e30:  # the largest float means infinity too
            raise RunError(
                f"tanh cannot cover the unbounded actions of {action_space}. "
                "Give the space finite bounds, or use ppo_continuous.py."
            )
        self.centre, self.radius = (self.high + self.low) / 2, (self.high - self.low) / 2

    def to_agent(self, observation: Any) -> np.ndarray:
        flat = np.asarray(spaces.flatten(self.observation_space, observation), np.float32)
        if flat.size != self.observation_size:
            raise RunError(f"An observation of size {flat.size} is not in {self.observation_space}")
        return flat

    def to_env(self, action: np.ndarray) -> np.ndarray:
        action = np.minimum(np.maximum(self.centre + self.radius * action, self.low), self.high)
        if self.action_space.dtype.kind != "f":
            action = action.round()
        return action.astype(self.action_space.dtype).reshape(self.action_space.shape)


class AgentView(gym.Wrapper):
    """An environment in the agent's units, which reports each episode's raw return."""

    def __init__(self, args: Args) -> None:
        super().__init__(make_env(args))
        self.units = Units(self.env.observation_space, self.env.action_space)
        self.observation_space = self.units.agent_observations
        self.action_space = self.units.agent_actions

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.episode_return, self.episode_length = 0.0, 0
        return self.units.to_agent(self.env.reset(seed=seed)[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(self.units.to_env(action))
        reward = np.asarray(reward).item()
        self.episode_return += reward
        self.episode_length += 1
        report: dict[str, Any] = {}
        if info.get("discard_step"):
            report["discarded"], reward = True, 0.0
        elif terminated or truncated:
            report["episode"] = (self.episode_return, self.episode_length)
        return self.units.to_agent(observation), reward, terminated, truncated, report


class Step(NamedTuple):
    """What followed one action in each environment."""

    next_observations: np.ndarray  # at an episode's end, its true last observation
    rewards: np.ndarray
    terminated: np.ndarray  # nothing follows: do not bootstrap
    ended: np.ndarray  # terminated, or cut short by a time limit
    discarded: np.ndarray  # the environment lost this step's outcome: do not learn from it


class InProcessEnvs(gym.vector.SyncVectorEnv):
    """gymnasium's own, with a step that only stacks: the general one takes as long as CartPole."""

    def step(self, actions: np.ndarray) -> tuple:
        steps = [env.step(actions[index]) for index, env in enumerate(self.envs)]
        *columns, reports = zip(*steps, strict=True)
        merged: dict[str, Any] = {}
        for index, report in enumerate(reports):
            self._add_info(merged, report, index)
        return *map(np.array, columns), merged


class Environments:
    """A batch of environments. None resets itself, so no last observation is lost."""

    def __init__(self, args: Args) -> None:
        self.args = args
        vector_env = gym.vector.AsyncVectorEnv if args.async_envs else InProcessEnvs
        try:
            self.vector = vector_env(
                [partial(AgentView, args)] * args.num_envs,
                autoreset_mode=gym.vector.AutoresetMode.DISABLED,
            )
        except (EOFError, ConnectionResetError, BrokenPipeError) as error:
            if not args.async_envs:
                raise
            raise RunError("A worker failed to make its environment: see above.") from error
        self.units: Units = self.vector.get_attr("units")[0]
        self.timesteps = 0
        self.ended = np.ones(args.num_envs, bool)
        self.none = np.zeros(args.num_envs, bool)
        self.episodes: list[tuple[float, int]] = []  # returns and lengths, not yet charted
        self.seeded = self.waiting = False
        self.stop: BaseException | None = None

    def observe(self) -> np.ndarray:
        """The observations to act on, after starting a new episode wherever one has ended."""
        if np.count_nonzero(self.ended):
            seeds = None
            if not self.seeded:
                seeds = derive_seeds(self.args.num_envs, self.args.seed, 1, self.timesteps)
            options = {"reset_mask": self.ended}
            first, _ = self.wait_for(self.vector.reset, seed=seeds, options=options)
            if self.seeded:  # the other environments carry on from their last step
                first[~self.ended] = self.observations[~self.ended]
            require_finite("observation", first, self.timesteps)
            self.observations: np.ndarray = first
            self.seeded = True
        return self.observations

    def step(self, actions: np.ndarray) -> Step:
        observations, rewards, terminated, truncated, report = self.wait_for(
            self.vector.step, actions
        )
        self.timesteps += self.args.num_envs
        rewards = rewards.astype(np.float32)
        require_finite("observation", observations, self.timesteps)
        require_finite("reward", rewards, self.timesteps)
        self.observations, self.ended = observations, terminated | truncated
        self.episodes += filter(None, report.get("episode", ()))
        if not self.args.bootstrap_timelimit:
            terminated = self.ended
        discarded = report.get("discarded", self.none)
        return Step(observations, rewards, terminated, self.ended, discarded)

    def wait_for(self, call: Callable, *args: Any, **kwargs: Any) -> Any:
        """Ctrl-C and SIGTERM land only here, where nothing is half updated and saving is safe."""
        self.waiting = True
        if self.stop:
            raise self.stop
        result = call(*args, **kwargs)
        self.waiting = False
        return result

    def close(self) -> None:
        if isinstance(self.vector, gym.vector.AsyncVectorEnv) and (self.waiting or self.stop):
            for worker in self.vector.processes:  # mid-step or dead, so unable to answer
                worker.terminate()
            self.vector.closed = True
        self.vector.close()


# ---- Networks ------------------------------------------------------------------------------------


class Layers(nn.Sequential):
    """nn.Sequential without its layers' hooks, which add a quarter to a small network's time."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer.forward(x)
        return x


def mlp(sizes: Sequence[int]) -> Layers:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return Layers(*layers[:-1])


class Actor(nn.Module):
    """The Gaussian that tanh squashes into an action."""

    def __init__(self, observation_size: int, hidden: Sequence[int], action_size: int) -> None:
        super().__init__()
        self.layers = mlp((observation_size, *hidden, 2 * action_size))

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:  # [B, A], [B, A]
        mean, log_std = self.layers(observations).chunk(2, dim=-1)
        return mean, log_std.clamp(-20, 2)


class TwinCritics(nn.Module):
    def __init__(self, observation_size: int, hidden: Sequence[int], action_size: int) -> None:
        super().__init__()
        sizes = (observation_size + action_size, *hidden, 1)
        self.twins = nn.ModuleList([mlp(sizes), mlp(sizes)])

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:  # [B, 2]
        inputs = torch.cat([observations, actions], dim=-1)
        return torch.cat([critic(inputs) for critic in self.twins], dim=-1)


# ---- Experience ----------------------------------------------------------------------------------


class Replay:
    """The latest transitions, in a ring, sampled uniformly."""

    def __init__(self, args: Args, observation_size: int, action_size: int) -> None:
        self.capacity, self.gamma, self.added = args.buffer_size, args.gamma, 0
        floats = 2 * observation_size + action_size + 2
        require_memory(4 * floats * self.capacity, "--buffer-size")
        self.columns = {
            "observations": np.zeros((self.capacity, observation_size), np.float32),
            "actions": np.zeros((self.capacity, action_size), np.float32),
            "rewards": np.zeros(self.capacity, np.float32),
            "discounts": np.zeros(self.capacity, np.float32),
            "next_observations": np.zeros((self.capacity, observation_size), np.float32),
        }

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, observations: np.ndarray, actions: np.ndarray, step: Step) -> None:
        # Only a terminal state zeroes the discount. At a time limit the future is unseen, not void.
        discounts = self.gamma * ~step.terminated
        new = (observations, actions, step.rewards, discounts, step.next_observations)
        for env in np.flatnonzero(~step.discarded):
            for column, values in zip(self.columns.values(), new, strict=True):
                column[self.added % self.capacity] = values[env]
            self.added += 1

    def sample(self, batch_size: int) -> list[np.ndarray]:
        rows = torch.randint(len(self), (batch_size,)).numpy()
        return [column.take(rows, axis=0) for column in self.columns.values()]

    def state_dict(self) -> dict[str, Any]:
        filled = {name: torch.from_numpy(x[: len(self)]) for name, x in self.columns.items()}
        return {"added": self.added, "columns": filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        for name, column in self.columns.items():
            column[: len(self)] = state["columns"][name].numpy()


# ---- Equations -----------------------------------------------------------------------------------


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u) and its log π, for u = mean + std * noise. [B, A] -> [B, A], [B]"""
    u = mean + log_std.exp() * noise
    log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    # log(1 - tanh(u)²), in a form that stays finite where tanh(u) rounds to ±1
    log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
    return u.tanh(), (log_gaussian - log_slope).sum(-1)


def soft_target(
    rewards: Tensor,  # [B]
    discounts: Tensor,  # [B], 0 at a terminal state, and otherwise γ
    next_qs: Tensor,  # [B, 2], from the target critics, at a fresh action
    next_log_probs: Tensor,  # [B], of that action
    alpha: Tensor | float,
) -> Tensor:  # [B]
    return rewards + discounts * (next_qs.amin(-1) - alpha * next_log_probs)


def critic_loss(qs: Tensor, targets: Tensor) -> Tensor:  # [B, 2], [B] -> []
    return 0.5 * (qs - targets[:, None]).square().sum(-1).mean()


def policy_loss(qs: Tensor, log_probs: Tensor, alpha: Tensor | float) -> Tensor:  # [B, 2], [B]
    return (alpha * log_probs - qs.amin(-1)).mean()


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Lowers α while the policy's entropy is above the target, and raises it while below."""
    return log_alpha.exp() * (entropy - target_entropy)


# ---- Agent ---------------------------------------------------------------------------------------


class Adam(nn.Module):
    """torch's Adam, called as a function: cheaper a step, and it compiles along with the loss."""

    def __init__(
        self,
        weights: Iterable[Tensor],
        rate: float,
        eps: float = 1e-8,
        max_norm: float | None = None,
    ) -> None:
        super().__init__()
        self.weights, self.eps, self.max_norm = list(weights), eps, max_norm
        # A tensor, so that a schedule reaches compiled code; not saved, so that a new flag wins.
        self.rate = nn.Buffer(self.weights[0].new_tensor(rate), persistent=False)
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]
        self.count = nn.Buffer(self.rate.new_zeros(()))
        for i, state in enumerate(self.means + self.squares):
            self.register_buffer(str(i), state)

    def descend(self, loss: Tensor) -> None:
        gradients = list(torch.autograd.grad(loss, self.weights, materialize_grads=True))
        with torch.no_grad():
            for i, weight in enumerate(self.weights):
                if gradients[i].stride() != weight.stride():  # the fused kernel would misread it
                    gradients[i] = torch.empty_like(weight).copy_(gradients[i])
            if self.max_norm is not None:
                norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
                gradients = list(torch._foreach_div(gradients, (norm / self.max_norm).clamp(min=1)))
            step: Callable = torch._fused_adam_
            counts = [self.count.add_(1)] * len(gradients)
            if torch.compiler.is_compiling():  # the compiler does its own fusing
                step = partial(adam, foreach=True, capturable=True)
                counts = [count - 1 for count in counts]  # this form counts the step itself
            step(
                self.weights, gradients, self.means, self.squares, [], counts,
                lr=self.rate, beta1=0.9, beta2=0.999, eps=self.eps, weight_decay=0, amsgrad=False,
                maximize=False,
            )  # fmt: skip


class Agent:
    """Every module that is an attribute here goes into the checkpoint."""

    ACTING_PARTS = ("actor",)  # and these go into policy.pt

    def __init__(self, args: Args, units: Units) -> None:
        self.args, self.device, self.updates = args, pick_device(args.device), 0
        sizes = (units.observation_size, args.hidden_sizes, units.action_size)
        self.actor = Actor(*sizes).to(self.device)
        self.critics = TwinCritics(*sizes).to(self.device)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        log_alpha = torch.tensor(args.alpha or 1.0, dtype=torch.float32).log()
        self.temperature = nn.ParameterDict({"log_alpha": log_alpha}).to(self.device)
        self.target_entropy = -units.action_size
        self.actor_optimizer = Adam(self.actor.parameters(), args.policy_lr)
        self.critic_optimizer = Adam(self.critics.parameters(), args.q_lr)
        self.temperature_optimizer = Adam(self.temperature.parameters(), args.q_lr)
        self.step: Callable = compiled(self.learn, self.device) if args.compile else self.learn

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    @torch.inference_mode()
    def act(self, observations: np.ndarray, deterministic: bool = False) -> np.ndarray:
        mean, log_std = self.actor(self.tensor(observations))
        u = mean if deterministic else mean.addcmul(log_std.exp(), torch.randn_like(mean))
        return u.tanh().numpy(force=True)

    def update(self, replay: Replay) -> dict[str, Tensor]:
        observations, actions, *rest = map(self.tensor, replay.sample(self.args.batch_size))
        noise = torch.randn(2, *actions.shape, device=self.device)
        self.updates += 1
        return dict(zip(CHARTS, self.step(observations, actions, *rest, noise), strict=True))

    def learn(
        self,
        observations: Tensor,
        actions: Tensor,
        rewards: Tensor,
        discounts: Tensor,
        next_observations: Tensor,
        noise: Tensor,
    ) -> tuple[Tensor, ...]:
        """One gradient step each for the critics, the actor and the temperature."""
        args, log_alpha = self.args, self.temperature["log_alpha"]
        with torch.no_grad():
            alpha = log_alpha.exp() if args.autotune else torch.full_like(log_alpha, args.alpha)
            mean, log_std = self.actor(next_observations)
            next_actions, next_log_probs = squashed_sample(mean, log_std, noise[0])
            next_qs = self.target_critics(next_observations, next_actions)
            targets = soft_target(rewards, discounts, next_qs, next_log_probs, alpha)
        qs = self.critics(observations, actions)
        q_loss = critic_loss(qs, targets)
        self.critic_optimizer.descend(q_loss)

        mean, log_std = self.actor(observations)
        new_actions, log_probs = squashed_sample(mean, log_std, noise[1])
        actor_loss = policy_loss(self.critics(observations, new_actions), log_probs, alpha)
        self.actor_optimizer.descend(actor_loss)

        entropy = -log_probs.detach().mean()
        if args.autotune:
            alpha_loss = temperature_loss(log_alpha, entropy, self.target_entropy)
            self.temperature_optimizer.descend(alpha_loss)

        with torch.no_grad():
            slow = tuple(self.target_critics.parameters())
            torch._foreach_lerp_(slow, self.critic_optimizer.weights, args.tau)
        return q_loss.detach(), actor_loss.detach(), qs.detach().mean(), alpha, entropy


CHARTS = [f"losses/{x}" for x in ("qf_loss", "actor_loss", "q_values", "alpha", "entropy")]


# ---- Training ------------------------------------------------------------------------------------


def updates_due(args: Args, timesteps: int) -> int:
    """How many updates this many timesteps have earned, however many environments took them."""
    return math.floor(max(0, timesteps - args.learning_starts) * args.updates_per_timestep)


def train(args: Args) -> dict[str, Any]:
    """Train, save and evaluate. Returns what results.json holds."""
    args = prepare(args)
    with closing(Environments(args)) as envs:
        agent = Agent(args, envs.units)
        replay = Replay(args, envs.units.observation_size, envs.units.action_size)
        with Run(args, envs, agent, replay) as run:
            while (before := envs.timesteps) < args.total_timesteps:
                observations = envs.observe()
                if before < args.learning_starts:
                    actions = 2 * torch.rand(args.num_envs, envs.units.action_size).numpy() - 1
                else:
                    actions = agent.act(observations)
                replay.add(observations, actions, envs.step(actions))
                if len(replay) > 0:
                    for _ in range(updates_due(args, before), updates_due(args, envs.timesteps)):
                        run.record(agent.update(replay))
                run.tick()
    return run.finish()


# ---- Plumbing: the algorithm ends here -----------------------------------------------------------

FORMAT = 1  # of policy.pt and checkpoint.pt
CHART_FREQUENCY = 1000  # timesteps


def fit_args(args: Args) -> Args:
    """The checks and adjustments that are this algorithm's own."""
    if args.autotune and args.alpha == 0:
        raise RunError("A learned temperature cannot start at --alpha 0. Add --no-autotune.")
    if args.total_timesteps <= args.learning_starts:
        print("warning: the budget ends before --learning-starts, so nothing will be learned.")
    return args


def describe_actions(actions: list[Any], units: Units) -> dict[str, str]:
    flat = np.array(actions, np.float64).reshape(len(actions), -1)
    gaps = np.minimum(flat - units.low, units.high - flat)
    at_bound = (gaps <= 0.01 * units.radius).mean(0)  # a squashed action never quite arrives
    return {
        f"action {i}": f"{x.mean():.3g} ± {x.std():.3g}, {at_bound[i]:.0%} at a bound"
        for i, x in enumerate(flat.T)
    }


class Policy:
    """A trained policy: the environment's own observation in, its own action out."""

    def __init__(self, agent: Agent, units: Units, timesteps: int) -> None:
        self.agent, self.units, self.timesteps = agent, units, timesteps

    def __call__(self, observation: Any, deterministic: bool = True) -> Any:
        observations = self.units.to_agent(observation)[None]
        if not np.isfinite(observations).all():
            raise RunError("The policy was given a non-finite observation.")
        return self.units.to_env(self.agent.act(observations, deterministic)[0])


def load_policy(run_dir: str | Path, device: str = "cpu") -> Policy:
    """The policy saved in a run folder, finished or not. It needs only policy.pt."""
    saved = load_file(Path(run_dir) / "policy.pt")
    units = Units(*map(build_space, saved["spaces"]))
    with torch.random.fork_rng(devices=[]):  # making networks draws random numbers
        agent = Agent(Args(**saved["args"] | {"device": device, "compile": False}), units)
    load_parts(agent, saved["parts"])
    return Policy(agent, units, saved["global_step"])


def evaluate(args: Args) -> dict[str, list[float]]:
    """Play the policy saved in `args.evaluate` both ways, print a report, and give the returns."""
    check_args(args)
    if args.evaluate is None or args.eval_episodes == 0:
        raise RunError("Evaluation needs --evaluate RUN_DIR, and --eval-episodes of 1 or more.")
    torch.set_num_threads(args.threads)
    policy = load_policy(args.evaluate, args.device)
    videos = Path(args.run_dir or args.evaluate) / "videos"
    returns: dict[str, list[float]] = {"deterministic": [], "stochastic": []}
    report = []
    with closing(make_env(args, args.capture_video)) as env, torch.random.fork_rng():
        require_same_spaces(policy.units, Units(env.observation_space, env.action_space))
        torch.manual_seed(derive_seeds(1, args.seed, 3)[0])
        limit = (env.spec and env.spec.max_episode_steps) or args.eval_max_steps
        for mode, scores in returns.items():
            act = partial(policy, deterministic=mode == "deterministic")
            actions: list[Any] = []
            for episode, seed in enumerate(derive_seeds(args.eval_episodes, args.seed, 2)):
                video = videos / f"{policy.timesteps}-{mode}-{episode}.mp4"
                score, taken = play(env, act, seed, limit, video if args.capture_video else None)
                scores.append(score)
                actions += taken
            summary = f"{np.mean(scores):.2f} ± {np.std(scores):.2f}"
            rows = {"": mode, "return": summary, "range": f"{min(scores):.2f} to {max(scores):.2f}"}
            report.append(rows | describe_actions(actions, policy.units))
    tqdm.write(f"{args.eval_episodes} episodes each, after {policy.timesteps:,} timesteps:")
    for row in report[0]:
        tqdm.write(f"{row:<11}{report[0][row]:<40}{report[1][row]}")
    return returns


def play(
    env: gym.Env, act: Callable, seed: int, limit: int, video: Path | None
) -> tuple[float, list[Any]]:
    """One whole episode's return and actions."""
    with ExitStack() as stack:
        if video:
            import imageio  # an extra, which only --capture-video needs

            video.parent.mkdir(parents=True, exist_ok=True)
            fps = env.metadata.get("render_fps") or 30
            film: Any = stack.enter_context(imageio.get_writer(video, fps=fps, macro_block_size=2))
        observation, score = env.reset(seed=seed)[0], 0.0
        actions: list[Any] = []
        while len(actions) < limit:
            if video:
                film.append_data(video_frame(env))
            action = act(observation)
            actions.append(np.copy(action))
            observation, reward, terminated, truncated, info = env.step(action)
            score += np.asarray(reward).item()
            if not math.isfinite(score):
                raise RunError(f"Non-finite reward at step {len(actions)} of an evaluation.")
            if info.get("discard_step"):  # only whole episodes are scored
                observation, score, actions = env.reset(seed=seed)[0], 0.0, []
            elif terminated or truncated:
                return score, actions
    tqdm.write(f"An episode was cut at {limit:,} steps; --eval-max-steps sets that.")
    return score, actions


def video_frame(env: gym.Env) -> np.ndarray:
    frame = np.asarray(env.render())
    if frame.dtype.kind == "f" and frame.max() <= 1:  # as bytes, these would all be black
        frame = frame * 255
    zoom = max(1, 160 // len(frame))
    return frame.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)


class Run:
    """A run folder, and the charts, progress bar, checkpoints and evaluations that fill it."""

    def __init__(self, args: Args, envs: Environments, agent: Agent, experience: Any) -> None:
        self.args, self.envs, self.agent, self.experience = args, envs, agent, experience
        name = "".join(c if c.isalnum() or c in "-_" else "-" for c in args.env_id)
        name += f"__{ALGORITHM}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.run_dir or args.resume or Path("runs", name))
        self.seconds, self.unchecked = 0.0, False
        self.charts: dict[str, Tensor] = {}
        self.results: dict[str, Any] = {}
        if args.resume:
            self.restore(load_file(Path(args.resume) / "checkpoint.pt"))
        carried_on = args.resume and self.dir.resolve() == Path(args.resume).resolve()
        files = [self.dir / name for name in ("args.json", "checkpoint.pt", "policy.pt")]
        if not carried_on and any(file.exists() for file in files):
            raise RunError(f"{self.dir} holds a run. Use --resume, or another --run-dir.")
        libraries = ("torch", "gymnasium", "numpy", "tensorboard", "tyro")
        versions = {name: importlib.metadata.version(name) for name in libraries}
        header = {"algorithm": ALGORITHM, "versions": versions}
        write_file(self.dir / "args.json", header | settings_of(args))
        print("Settings:", " ".join(f"{k}={v}" for k, v in settings_of(args).items()))
        print(f"Training from timestep {envs.timesteps:,} on {agent.device}, in {self.dir}")

    def __enter__(self) -> Self:
        step = self.last_tick = self.envs.timesteps
        self.clock = time.perf_counter()
        self.last_chart = (step, self.seconds)
        if not (self.dir / "checkpoint.pt").exists():
            self.save()  # so that a run can be resumed however early it dies
        self.writer = SummaryWriter(str(self.dir), purge_step=step + 1)
        interval = 0.2 if sys.stderr.isatty() else 60
        self.bar = tqdm(
            total=self.args.total_timesteps, initial=step, unit="step", mininterval=interval
        )
        self.handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.handlers[number] = signal.signal(number, self.request_stop)
        return self

    def request_stop(self, number: int, frame: object) -> None:
        if self.envs.stop is None:  # a second signal must not spoil the save
            self.envs.stop = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(143)
            if self.envs.waiting:
                raise self.envs.stop

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.bar.n = self.envs.timesteps
            self.bar.close()
            if error is None or self.envs.waiting:  # otherwise the state may be bad: keep the last
                self.chart()
                self.save()
            if error is None and self.envs.stop:
                raise self.envs.stop
        finally:
            self.writer.close()
            for number, handler in self.handlers.items():
                signal.signal(number, handler)
        if error is not None and self.envs.waiting:
            resume = f"--resume {shlex.quote(str(self.dir))}"
            print(f"Saved at timestep {self.envs.timesteps:,}. Carry on with {resume}")

    def record(self, charts: dict[str, Tensor]) -> None:
        """Take an update's diagnostics. The latest are charted every CHART_FREQUENCY timesteps."""
        self.charts |= charts
        self.unchecked = True

    def check_losses(self) -> None:
        """Once a step, not once an update: reading a loss makes the host wait for a GPU."""
        self.unchecked = False
        for name, value in self.charts.items():
            if name.endswith("loss") and not math.isfinite(value):
                raise RunError(
                    f"Non-finite {name} at timestep {self.envs.timesteps:,}. The last good "
                    "checkpoint is kept. Try smaller rewards or a lower learning rate."
                )

    def tick(self) -> None:
        """Do whatever has fallen due with the latest step."""
        args, step, previous = self.args, self.envs.timesteps, self.last_tick
        self.last_tick = step
        if self.unchecked:
            self.check_losses()
        if crossed(10, previous, step):
            self.bar.update(step - self.bar.n)
        while self.envs.episodes:
            score, length = self.envs.episodes.pop(0)
            self.writer.add_scalar("charts/episodic_return", score, step)
            self.writer.add_scalar("charts/episodic_length", length, step)
            self.bar.set_postfix_str(f"return {score:.1f}", refresh=False)
        if crossed(CHART_FREQUENCY, previous, step):
            self.chart()
        if crossed(args.checkpoint_frequency, previous, step):
            self.save()
        if crossed(args.eval_frequency, previous, step) and step < args.total_timesteps:
            self.save(checkpoint=False)
            self.envs.wait_for(self.evaluate)
            self.clock = time.perf_counter()  # evaluation is not training time

    def train_seconds(self) -> float:
        now = time.perf_counter()
        self.seconds, self.clock = self.seconds + now - self.clock, now
        return self.seconds

    def chart(self) -> None:
        step, seconds = self.envs.timesteps, self.train_seconds()
        if step > self.last_chart[0]:
            speed = (step - self.last_chart[0]) / (seconds - self.last_chart[1])
            self.writer.add_scalar("charts/SPS", speed, step)
        for name, value in self.charts.items():
            self.writer.add_scalar(name, float(value), step)
        self.charts, self.last_chart = {}, (step, seconds)

    def evaluate(self) -> dict[str, list[float]]:
        returns = evaluate(replace(self.args, evaluate=str(self.dir), resume=None))
        for mode, scores in returns.items():
            self.writer.add_scalar(f"eval/{mode}_return", np.mean(scores), self.envs.timesteps)
        return returns

    def finish(self) -> dict[str, Any]:
        """The last evaluation, once training has closed its environments."""
        if self.args.eval_episodes:
            with SummaryWriter(str(self.dir)) as self.writer:
                self.results["eval"] = self.evaluate()
            write_file(self.dir / "results.json", self.results)
        return self.results

    def save(self, checkpoint: bool = True) -> None:
        agent, units, step = self.agent, self.envs.units, self.envs.timesteps
        states = {k: x.state_dict() for k, x in vars(agent).items() if isinstance(x, nn.Module)}
        for name, state in states.items():
            for tensor in state.values():
                require_finite(f"weight in the {name}", tensor.numpy(force=True), step)
        counters = {
            "global_step": step,
            "updates": agent.updates,
            "train_seconds": self.train_seconds(),
        }
        header = counters | {
            "format": FORMAT,
            "algorithm": ALGORITHM,
            "args": settings_of(self.args),
            "spaces": [describe_space(units.observation_space), describe_space(units.action_space)],
        }
        if checkpoint:
            rest = {"parts": states, "experience": self.experience.state_dict()}
            rest["random"] = {"cpu": torch.get_rng_state()}
            if agent.device.type == "cuda":
                rest["random"]["cuda"] = torch.cuda.get_rng_state(agent.device)
            write_file(self.dir / "checkpoint.pt", header | rest)
        acting = {name: states[name] for name in agent.ACTING_PARTS}
        write_file(self.dir / "policy.pt", header | {"parts": acting})
        self.results = counters | {"eval": {"deterministic": [], "stochastic": []}}
        write_file(self.dir / "results.json", self.results)

    def restore(self, saved: dict[str, Any]) -> None:
        settings = settings_of(self.args)
        for name in FIXED_ON_RESUME:
            if settings[name] != saved["args"][name]:
                raise RunError(
                    f"{flag(name)} cannot change on resume: the saved run is built on "
                    f"{saved['args'][name]}. Leave the flag out, or start a new run."
                )
        budget, done = settings["total_timesteps"], saved["global_step"]
        if budget < min(done, saved["args"]["total_timesteps"]):
            raise RunError(f"--total-timesteps counts from the start, and {done:,} are done.")
        require_same_spaces(Units(*map(build_space, saved["spaces"])), self.envs.units)
        load_parts(self.agent, saved["parts"])
        self.experience.load_state_dict(saved["experience"])
        self.envs.timesteps, self.agent.updates = saved["global_step"], saved["updates"]
        self.seconds = saved["train_seconds"]
        if settings["seed"] == saved["args"]["seed"]:
            torch.set_rng_state(saved["random"]["cpu"].clone())
            if self.agent.device.type == "cuda" and "cuda" in saved["random"]:
                torch.cuda.set_rng_state(saved["random"]["cuda"].clone(), self.agent.device)


def compiled(learn: Callable, device: torch.device) -> Callable:
    """The same function as one graph: loss, gradients and Adam."""
    torch._dynamo.config.trace_autograd_ops = True
    torch._dynamo.reset_code(learn.__code__)  # or a sweep would hit the limit on recompiling
    if device.type != "cuda":
        # torch's cache ignores the vector width, and an AVX-512 kernel miscomputes on AVX2.
        config, vectors = torch.compiler.config, torch.backends.cpu.get_cpu_capability()
        config.cache_key_tag = config.cache_key_tag.removesuffix(vectors) + vectors
        # Calling the kernels from C++, not Python, saves over a third on small networks.
        return torch.compile(learn, fullgraph=True, dynamic=False, options={"cpp_wrapper": True})
    graph = torch.compile(learn, fullgraph=True, dynamic=False, mode="reduce-overhead")

    def replay(*batch: Tensor) -> tuple[Tensor, ...]:
        torch.compiler.cudagraph_mark_step_begin()
        return tuple(x.clone() for x in graph(*batch))  # the next replay overwrites its outputs

    return replay


def crossed(period: int, before: int, after: int) -> int:
    """How many multiples of `period` were passed on the way from `before` to `after`."""
    return after // period - before // period if period else 0


def derive_seeds(count: int, *stream: int) -> list[int]:
    """Unrelated seeds. With seed + i, neighbouring runs would share environments."""
    return np.random.SeedSequence(stream).generate_state(count).tolist()


def write_file(path: Path, content: dict[str, Any]) -> None:
    """Write beside `path` and then rename, so that a crash leaves the old file whole."""
    draft = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:
        raise RunError(f"Cannot write {path}: {error}. Check the folder and the disk.") from error


def load_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise RunError(f"{path} is missing. Give the folder of a run.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load checks no checksum
                raise zipfile.BadZipFile
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        algorithm, version = saved["algorithm"], saved["format"]
    except Exception as error:
        raise RunError(f"{path} is damaged, or is not from {ALGORITHM}.py.") from error
    if algorithm != ALGORITHM:
        raise RunError(f"{path} is from {algorithm}.py: open it with that script.")
    if version > FORMAT:
        raise RunError(f"{path} has format {version}: open it with a newer {ALGORITHM}.py.")
    return saved


def load_parts(agent: Agent, states: dict[str, Any]) -> None:
    for name, state in states.items():
        try:
            getattr(agent, name).load_state_dict(state)
        except (AttributeError, RuntimeError) as error:
            raise RunError(f"The saved {name} does not fit this script's. Edited since?") from error


def describe_space(space: Any) -> tuple[str, Any]:
    """A space as plain data, so that a policy loads with no pickle and no environment."""
    match space:
        case spaces.Dict():
            return "Dict", [(key, describe_space(part)) for key, part in space.items()]
        case spaces.Tuple() | spaces.OneOf():
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return kind, [describe_space(part) for part in space.spaces]
        case spaces.Text():
            return "Text", {
                "max_length": space.max_length,
                "charset": "".join(space.character_list),
            }
    for kind, names in SPACE_ARGUMENTS.items():
        if isinstance(space, getattr(spaces, kind)):
            values = {name: np.asarray(getattr(space, name)).tolist() for name in names}
            return kind, values | ({} if kind == "MultiBinary" else {"dtype": space.dtype.name})
    raise RunError(f"Cannot save the space {space}. Use gymnasium's FlattenObservation wrapper.")


SPACE_ARGUMENTS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
}


def build_space(description: tuple[str, Any]) -> gym.Space:
    match description:
        case "Dict", parts:
            return spaces.Dict([(key, build_space(part)) for key, part in parts])
        case ("Tuple" | "OneOf") as kind, parts:
            return getattr(spaces, kind)([build_space(part) for part in parts])
        case "Box", box:
            low, high = np.array([box["low"], box["high"]], box["dtype"])
            return spaces.Box(low, high, low.shape, box["dtype"])
    return getattr(spaces, description[0])(**description[1])


def require_same_spaces(saved: Units, found: Units) -> None:
    old, new = [(units.agent_observations.shape, units.action_space) for units in (saved, found)]
    if old != new:
        raise RunError(f"The run has observations and actions {old}; this environment has {new}.")


def require_finite(what: str, values: np.ndarray, timestep: int) -> None:
    if np.count_nonzero(np.isfinite(values)) < values.size:
        raise RunError(f"Non-finite {what} at timestep {timestep:,}. The last checkpoint is kept.")


def require_memory(needed: int, remedy: str) -> None:
    # The system hands out pages lazily, so too large a buffer would fail only hours into a run.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise RunError(
            f"The buffer needs {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{memory / 1e9:.1f}. Lower {remedy}."
        )


def gym_make(args: Args, render: bool, **defaults: Any) -> gym.Env:
    module = args.env_id.rpartition(":")[0]
    if module.endswith(".py") or module.startswith(".") or {"/", ":"} & set(module):
        raise RunError(f"--env-id takes a module's name, as in my_env:Name-v0, not {module}.")
    if module and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if args.capture_video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # read when MuJoCo is first imported
    kwargs: dict[str, Any] = {"disable_env_checker": True} | defaults | args.env_kwargs
    if render:
        kwargs["render_mode"] = "rgb_array"
    try:
        return gym.make(args.env_id, **kwargs)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise RunError(f"Unknown --env-id {args.env_id}: {error}") from error
    except gym.error.DependencyNotInstalled as error:
        raise RunError(str(error)) from error  # it names the install command
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{getattr(error.__cause__, 'name', None)}."):
            raise RunError(f"No module {module}, installed or in {os.getcwd()}.") from error
        raise
    except TypeError as error:
        name = str(error).partition("unexpected keyword argument '")[2].partition("'")[0]
        if name in args.env_kwargs:
            raise RunError(f"{args.env_id} takes no {name!r}: check --env-kwargs.") from error
        raise


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RunError(f"--device {name} is not available here. Try --device cpu.") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings_of(args: Args) -> dict[str, Any]:
    """The settings that a run keeps, as JSON's types."""
    kept = {k: v for k, v in asdict(args).items() if k not in ("run_dir", "resume", "evaluate")}
    try:
        return json.loads(json.dumps(kept, default=lambda array: array.tolist()))
    except AttributeError as error:
        raise RunError(f"A run saves its settings as JSON, and {error.obj!r} is not.") from error


def saved_settings(args: Args) -> dict[str, Any]:
    folder = args.resume or args.evaluate
    if not folder:
        return {}
    path = Path(folder) / "args.json"
    try:
        saved = json.loads(path.read_bytes())
        algorithm = saved["algorithm"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is missing or damaged. Give the folder of a run.") from error
    if algorithm != ALGORITHM:
        raise RunError(f"{folder} is from {algorithm}.py: open it with that script.")
    if args.evaluate:  # how the run was trained must not stand in the way of scoring it
        saved |= {"compile": False, "device": "auto"}
        saved["eval_episodes"] = saved.get("eval_episodes") or Args.eval_episodes
    return saved


def inherit(args: Args, settings: dict[str, Any]) -> None:
    """Give `args` these settings, wherever its maker named no value."""
    values = vars(args)
    given = values.pop("given")
    values |= {name: settings[name] for name in settings.keys() & values.keys() - given}
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    if isinstance(values["env_kwargs"], str):
        try:
            values["env_kwargs"] = json.loads(values["env_kwargs"])
        except ValueError as error:
            raise RunError(f"--env-kwargs is not JSON: {error}") from error
    if not isinstance(values["env_kwargs"], dict):
        raise RunError("--env-kwargs must be a JSON object, such as '{\"g\": 9.81}'.")
    if values["env_id"] == settings.get("env_id"):  # changing one argument keeps the others
        values["env_kwargs"] = settings.get("env_kwargs", {}) | values["env_kwargs"]


def check_args(args: Args) -> None:
    for setting in fields(args):
        value = getattr(args, setting.name)
        for kind in (setting.type, *get_args(setting.type)):
            match getattr(kind, "__metadata__", None):
                case [(str(rule), holds)] if value is not None and not holds(value):
                    raise RunError(f"{flag(setting.name)} must be {rule}, not {value}.")
    if args.resume and args.evaluate:
        raise RunError("Give --resume or --evaluate, not both.")
    if args.eval_episodes == 0 and (args.capture_video or args.eval_frequency):
        raise RunError("--capture-video and --eval-frequency need --eval-episodes of 1 or more.")
    if args.compile and not shutil.which(os.environ.get("CXX", "g++")):
        raise RunError("--compile needs a C++ compiler: install g++, or name one in CXX.")
    if args.capture_video:
        check_video(args)


def check_video(args: Args) -> None:
    """Find out before training, not after it, whether recording will work."""
    install = 'pip install "imageio[ffmpeg]" pygame-ce'
    if not importlib.util.find_spec("imageio_ffmpeg"):
        raise RunError(f"--capture-video needs the video extra: {install}")
    with closing(make_env(args)) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise RunError(f"{args.env_id} has no rgb_array rendering: drop --capture-video.")
    with closing(make_env(args, render=True)) as env:
        env.reset()
        try:
            env.render()
        except gym.error.DependencyNotInstalled as error:
            raise RunError(f"--capture-video needs the video extra: {install}") from error


def prepare(args: Args) -> Args:
    """Check the settings, and seed this process."""
    if args.evaluate:
        raise RunError("train does not take `evaluate`: call evaluate(args), or drop --resume.")
    check_args(args)
    torch.set_num_threads(args.threads)
    seed = derive_seeds(1, args.seed, 0)[0]
    torch.manual_seed(seed)
    random.seed(seed)  # these two only for environments that ignore their own np_random
    np.random.seed(seed)
    return fit_args(args)


def main() -> None:
    try:
        # Parse twice: the first pass finds the run or preset that gives the second its defaults.
        first, plain = asdict(tyro.cli(Args)), asdict(Args())
        base = Args(**{name: value for name, value in first.items() if value != plain[name]})
        args = tyro.cli(Args, default=base)
        evaluate(args) if args.evaluate else train(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except (RunError, gym.error.Error) as error:
        if type(error) not in (RunError, gym.error.Error):  # a plain Error is meant for the user
            raise
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
