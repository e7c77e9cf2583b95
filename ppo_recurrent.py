# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.32", "gymnasium>=1.4", "numpy>=2.4", "psutil>=7.2", "tensorboard>=2.22",
#     "torch>=2.13", "tqdm>=4.70", "tyro>=1.0.17",
# ]
# ///
"""Proximal Policy Optimization with memory, for tasks that hide part of their state.

Schulman et al. 2017, https://arxiv.org/abs/1707.06347. Most of a diff against ppo_discrete.py is
what memory adds. The default task is CartPole with its velocities hidden.

    python ppo_recurrent.py --env-id PendulumNoVel-v1 --run-dir runs/a
    python ppo_recurrent.py --resume runs/a --total-timesteps 500_000
    python ppo_recurrent.py --evaluate runs/a

From the paper to the code:

    Eq. 7        clipped surrogate objective L^CLIP     clipped_policy_loss
    Eq. 9        the whole objective L^(CLIP+VF+S)      Agent.learn
    Eq. 11, 12   advantage estimate Â_t, from δ_t       generalized_advantages
    Algorithm 1  the loop, and its K epochs             train, Agent.update

Differences from the paper, and why:

- The actor and the critic read one LSTM, whose state is zero where an episode starts.
- A minibatch is made of short sequences, none of which leaves its episode. Each starts from the
  state that acting had there, so memory outlasts a sequence or a rollout, and gradients do not.
  Minibatches hold about equally many sequences, so their number of timesteps (M) varies.
- A time limit is no ending: it bootstraps from the true last observation, with the episode's state.
- Actions may be continuous, discrete or both. Their parts are independent, so log π is a sum.
  Continuous ones are in units where the bounds are ±1, and log π is that of the unclipped sample.
- With --action-masks, a forbidden choice has probability 0, in acting and in the loss alike.
- Observations are standardised by recent statistics that no single reading can move far, and
  clipped at ±10, so that a task may be in any units (Scales).
  When they move, the first linear layers are refitted, to give what they did on the last rollout.
  The first rollout comes before any statistics: it is learned in raw units, and no refit follows.
- Values are learned less their mean, in units of an estimate of the returns' spread, and are
  kept as those move (Pop-Art). A reward is clipped at 10 spreads beyond the sizes that have
  recurred in the last 100,000 timesteps.
- Advantages are standardised over the rollout. Over a minibatch, that would mute a rare reward.
  Their spread counts as a tenth of the returns' at least. Until a goal is found they are only the
  critic's error, and at full size that would outweigh the entropy bonus and end the search.
- Weights but the LSTM's start orthogonal, and the actor's outputs near 0, to explore evenly.
- The learning rate falls to zero, the gradient's norm is clipped and Adam's ε is 1e-5, which
  steadies late training.
- The settings are from none of its tables: they suit small tasks. The entropy bonus is for
  continuous actions too.
- γ and λ are lower than in the other PPOs, as a short horizon is quicker to learn. Raise them for a
  reward that comes hundreds of steps late. Advantages are estimated once, from acting's states.
- There is no KL penalty (section 4). --target-kl only ends the epochs early.
- --num-steps counts all environments together, so --num-envs changes no schedule. It is rounded up
  to a multiple of --num-envs.
"""

import copy
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

# ---- Settings ------------------------------------------------------------------------------------

Count = Annotated[int, ("a whole number, 1 or more", lambda x: x >= 1 and x % 1 == 0)]
Whole = Annotated[int, ("a whole number, 0 or more", lambda x: x >= 0 and x % 1 == 0)]
Positive = Annotated[float, ("finite and above 0", lambda x: 0 < x < math.inf)]
Weight = Annotated[float, ("finite and 0 or more", lambda x: 0 <= x < math.inf)]
Share = Annotated[float, ("from 0 to 1", lambda x: 0 <= x <= 1)]


@dataclass(frozen=True, kw_only=True)
class Args:
    """Train PPO. A timestep is one action in one environment; counts sum over environments."""

    hidden_sizes: tuple[Count, ...] = (64,)  # widths after the LSTM, of the actor and of the critic
    memory_size: Count = 64  # units in the LSTM
    sequence_length: Count = 16  # the most steps that a gradient goes back through
    initial_std: Positive = 1.0  # of continuous actions, where the bounds are ±1
    num_steps: Count = 2048  # timesteps in a rollout, over all environments (NT)
    num_minibatches: Count = 8  # minibatches in an epoch (NT / M)
    update_epochs: Count = 8  # passes over each rollout (K)
    learning_rate: Positive = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0 over the budget
    gamma: Share = 0.95  # discount for each timestep (γ)
    gae_lambda: Share = 0.9  # decay of the advantage trace (λ)
    clip_coef: Positive = 0.2  # how far the probability ratio may move from 1 (ε)
    vf_coef: Weight = 0.5  # weight of the value loss (c1)
    ent_coef: Weight = 0.01  # weight of the entropy bonus (c2)
    max_grad_norm: Positive = 0.5  # longer gradients are scaled down to this norm
    target_kl: Positive | None = None  # skip the remaining epochs past this KL, in nats
    norm_adv: bool = True  # standardise the advantages of each rollout
    norm_obs: bool = True  # standardise each observed number by its recent mean and spread
    norm_reward: bool = True  # learn values in units that fit the returns; logged ones stay raw
    convolutions: Literal["auto", "small", "nature", "a3c", "none"] = "auto"
    """the layers that read an image: auto is nature from 36 pixels a side, and small below"""
    pad_images: bool = True  # pad with zeros where a stride would skip the last rows or columns
    action_masks: bool = False  # take only the actions for which info["action_mask"] is nonzero
    clip_rewards: bool = False  # learn from rewards clipped to ±1; logged returns stay raw
    terminal_on_life_loss: bool = False  # a drop in info["lives"] counts as a terminal state

    env_id: str = "CartPoleNoVel-v1"  # or a gymnasium id; module:Name-v0 finds module.py here
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object passed to gym.make
    total_timesteps: Count = 200_000  # the budget, rounded up to whole rollouts
    checkpoint_frequency: Whole = 0  # also save this often, in timesteps, and not only by the clock
    num_envs: Count = 16  # environments stepped together
    seed: Whole = 1  # the same seed on the CPU gives the same weights
    async_envs: bool = False  # step each environment in its own process
    native_envs: bool = False  # build them all through the id's vector_entry_point
    frame_stack: Count = 1  # the policy sees this many of the latest observations
    bootstrap_timelimit: bool = True  # a time limit is no ending, unless the time left is observed
    run_dir: str | None = None  # default: runs/{env}__{script}__{seed}__{time}
    resume: str | None = None  # carry on the run in this folder; flags given beside it win
    same_task: bool = False  # with --resume: a new --env-id or --env-kwargs is still the same task
    init_from: str | None = None  # start a new run from this folder's policy, and its settings
    auto_resume: bool = False  # with --run-dir: start the run, carry it on, or find it finished
    evaluate: str | None = None  # score the policy in this folder; --run-dir gets the results
    eval_env_id: str | None = None  # evaluate on this id, in place of --env-id
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)
    """a JSON object of the --env-kwargs that differ in evaluation, as for held-out data"""
    eval_episodes: Whole = 10  # episodes of each kind in an evaluation; 0 for no evaluation
    eval_frequency: Whole = 0  # also evaluate this often, in timesteps, and keep RUN_DIR/best
    eval_max_steps: Count = 10_000  # ends evaluation episodes where no time limit is registered
    capture_video: bool = False  # record evaluation episodes
    track: bool = False  # mirror the charts to Weights & Biases; set WANDB_PROJECT to name one
    device: str = "auto"  # auto (CUDA if there is any), cpu, cuda, cuda:1, ...
    threads: Count = 1  # torch's CPU threads

    def __init__(self, **given: Any) -> None:
        """What is given wins over the settings of a run being opened."""
        fill_settings(self, given)

    def __init_subclass__(cls) -> None:
        cls.__init__ = Args.__init__  # type: ignore[method-assign]  # or @dataclass writes its own


ALGORITHM = "ppo_recurrent"
# The networks or the rollout are built on them.
FIXED_ON_RESUME = """hidden_sizes memory_size convolutions pad_images frame_stack norm_obs
    norm_reward initial_std action_masks init_from""".split()


def preset_for(settings: dict[str, Any]) -> dict[str, Any]:
    return {}  # there is no preset


# ---- Equations -----------------------------------------------------------------------------------


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip_coef: Any) -> Tensor:
    """-L^CLIP: no gain from moving a ratio out of 1 ± ε, but any harm counts in full."""
    clipped = ratios.clamp(1 - clip_coef, 1 + clip_coef)  # [B]
    return -torch.minimum(ratios * advantages, clipped * advantages).mean()


def generalized_advantages(
    rewards: Tensor,  # [T, N]
    values: Tensor,  # [T, N], V(s_t)
    next_values: Tensor,  # [T, N], V of what followed a_t: at an ending, the true last observation
    terminated: Tensor,  # [T, N], a_t reached a terminal state
    dones: Tensor,  # [T + 1, N], s_t starts an episode
    valid: Tensor,  # [T, N], the step is a transition. The trace passes over any other.
    gamma: float,
    gae_lambda: float,
) -> Tensor:  # [T, N]
    # Why is step t masked with dones[t + 1]? A flag arrives with an observation:
    #
    #     s_t, dones[t]  ->  a_t  ->  r_t, s_{t+1}, dones[t + 1]
    #
    # dones[t] is about the action before. Only dones[t + 1] says whether a_t ended its episode,
    # and so whether the advantage at t + 1 belongs to another one. A time limit ends the trace
    # too, but it is not `terminated`, so its δ keeps the value of the last observation.
    deltas = torch.where(valid, rewards + gamma * next_values * ~terminated - values, 0)
    decays = torch.where(valid, gamma * gae_lambda, 1) * ~dones[1:] * ~terminated
    # NumPy is far faster than torch at so many tiny steps.
    advantages, kept = deltas.numpy(force=True), decays.numpy(force=True)
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += kept[t] * advantages[t + 1]
    return torch.from_numpy(advantages).to(rewards.device)


def sequences(first: Tensor, valid: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Each environment's valid steps, cut where an episode starts and after `length`.

    [T, N], [T, N] -> their rows in the flat batch [S, L], and which are not padding [S, L]
    """
    starts, envs = first.tolist(), first.shape[1]
    pieces: list[list[int]] = []
    for env in range(envs):
        times = valid[:, env].nonzero()[:, 0].tolist()
        for t in times:
            if t == times[0] or starts[t][env] or len(pieces[-1]) == length:
                pieces.append([])
            pieces[-1].append(t * envs + env)
    longest = max(map(len, pieces))
    padded = [piece + [-1] * (longest - len(piece)) for piece in pieces]
    steps = torch.tensor(padded, device=first.device)
    return steps, steps >= 0


def standardized(advantages: Tensor, rows: Tensor, least_std: float) -> Tensor:  # [TN]
    valid = advantages[rows]
    return (advantages - valid.mean()) / valid.std().clamp(min=least_std)


def log_prob(actions: Tensor, mean: Tensor, log_std: Tensor, parts: list[Tensor]) -> Tensor:
    """Of A Gaussian numbers and then P choices. [B, A + P], [B, A], [A], P × [B, n] -> [B]"""
    numbers, choices = actions.tensor_split([len(log_std)], 1)
    z = (numbers - mean) / log_std.exp()
    gaussian = -0.5 * z.square().sum(1) - (log_std + 0.5 * math.log(2 * math.pi)).sum()
    chosen = [x.gather(1, choices[:, i, None].long())[:, 0] for i, x in enumerate(parts)]
    return sum(chosen, gaussian)


def mean_entropy(log_std: Tensor, parts: list[Tensor]) -> Tensor:
    gaussian = (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
    return gaussian - sum((x.exp() * x).sum(1).mean() for x in parts)


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (returns - values).var() / returns.var().clamp(min=1e-12)


# ---- Scales --------------------------------------------------------------------------------------

CLIP = 10.0  # in spreads: the furthest that one observation or reward can stand out


def recurring(values: np.ndarray, copies: int = 1) -> np.ndarray:  # [B] -> [B]
    """A size counts once it has recurred: the highest and lowest values become the next ones in."""
    copies = min(copies, (len(values) - 1) // 2)  # how many of the values one event can reach
    ordered = np.sort(values)
    return values.clip(ordered[copies], ordered[-1 - copies])


def usual(readings: np.ndarray) -> np.ndarray:  # [B] -> [B]
    """Also pulls in what is far from the other readings, such as a code for "nothing in range"."""
    readings = recurring(readings)
    distinct = np.unique(readings).astype(float)  # so that a code is one value, however common
    if len(distinct) < 3:
        return readings.astype(float)
    middle = np.median(distinct)
    distances = np.abs(distinct - middle)
    reach = 3 * np.quantile(distances, 0.95, method="lower")  # lower: never the farthest one's
    return readings.clip(middle - reach, middle + reach)


def rows_at_once(size: int) -> int:
    """How many observations of this size to hold as floats at one time."""
    return min(1_000, max(16, 2_000_000 // size))


def sample_of(rows: np.ndarray, size: int) -> np.ndarray:
    """Enough to measure observations by. None is drawn twice, or it would seem to have recurred."""
    return rows[random.sample(range(len(rows)), min(len(rows), rows_at_once(size)))]


class Scale(nn.Module):
    """A mean and a spread that follow recent experience, and settle as a run goes on."""

    def __init__(self, shape: Sequence[int], std: float) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))  # of measurements
        self.mean = nn.Buffer(torch.zeros(shape))
        self.std = nn.Buffer(torch.full(shape, std))

    def next_share(self) -> float:
        """The weight of a new measurement. The earlier half of them ends up with 1/16 in all."""
        return 4 / (4 + self.count.item())

    def blend(self, mean: np.ndarray, variance: np.ndarray) -> None:
        share = self.next_share()
        old_mean = self.mean.numpy(force=True).astype(float)
        old_variance = self.std.numpy(force=True).astype(float) ** 2
        shift = mean - old_mean
        variance = share * variance + (1 - share) * (old_variance + share * shift**2)
        mean = old_mean + share * shift
        std = np.maximum(np.sqrt(variance), 1e-6 * np.abs(mean) + 1e-8)  # above rounding error
        self.mean.copy_(torch.tensor(mean, dtype=torch.float32))
        self.std.copy_(torch.tensor(std, dtype=torch.float32))
        self.count.add_(1)


class Normalizer(Scale):
    """Standardises observations: each number on its own, or each channel of a picture."""

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-CLIP, CLIP)

    def update(self, batch: Tensor) -> None:
        readings = batch.numpy(force=True)
        if readings.shape[1:] == self.mean.shape:
            readings = np.apply_along_axis(usual, 0, readings)
            self.blend(readings.mean(0), readings.var(0))
        else:  # bytes, of which none can be far from the rest
            pixels = (0, 2, 3)
            mean, variance = readings.mean(pixels, float), readings.var(pixels, float)
            self.blend(mean[:, None, None], variance[:, None, None])


@torch.no_grad()
def keep_outputs(layer: Any, before: Tensor, after: Tensor) -> None:  # [B, F], [B, F]
    """Refit a linear layer whose inputs have changed units, so that it gives what it did."""
    covariances = ((before - before.mean(0)) * (after - after.mean(0))).mean(0)
    slopes = (covariances + 1e-4) / (after.var(0, correction=0) + 1e-4)  # 1 for a constant input
    layer.bias += layer.weight @ (before.mean(0) - slopes * after.mean(0))
    layer.weight *= slopes


class ValueScale(Scale):
    """The units in which values are learned: a network gives (value - mean) / unit."""

    def __init__(self, output_std: float) -> None:
        super().__init__((), output_std)
        self.output_std = output_std  # the spread of the returns, in the network's units
        self.limits = nn.Buffer(torch.tensor([-3e38, 3e38]))  # of a surprise

    @property
    def unit(self) -> Tensor:
        return self.std / self.output_std

    def forward(self, rewards: Tensor, discounts: Tensor) -> Tensor:  # [B], [B] -> [B]
        """The rewards that make V = r + discount × V' hold in the network's units.

        A surprise is the TD error of a value that is the mean everywhere. Unlike a shift of every
        reward, it leaves an ending worth what it was.
        """
        surprises = rewards - (1 - discounts) * self.mean
        return surprises.clamp(self.limits[0], self.limits[1]) / self.unit

    def update(self, rewards: np.ndarray, discounts: np.ndarray, copies: int = 1) -> np.ndarray:
        """Measure some steps, and give each one's worth: the return, if all steps were like it.

        That is r / (1 - d). Any return Σ d₀ ⋯ dₜ₋₁ rₜ is a weighted mean of its steps' worths.
        """
        discounts = discounts.astype(float)
        weights = np.maximum(1 - discounts, 1e-4)  # γ may be 1
        worths = recurring(rewards / weights, copies)
        rewards = weights * worths  # with no freak
        mean = rewards.sum() / weights.sum()
        surprises = rewards - (1 - discounts) * mean
        # The variance of a return, if its steps were independent: Σ surprise² / Σ (1 - d²).
        self.blend(mean, np.sum(surprises**2) / np.sum(weights * (1 + discounts)))
        surprises = rewards - (1 - discounts) * self.mean.item()
        margin = CLIP * self.std.item()
        self.limits[0] = float(surprises.min()) - margin
        self.limits[1] = float(surprises.max()) + margin
        return worths

    @contextmanager
    def keeping_values(self, output_layers: Sequence[Any]) -> Iterator[None]:
        """Pop-Art (van Hasselt et al. 2016): as the units change, learned values stay the same."""
        old_mean, old_unit, measured = self.mean.clone(), self.unit, self.count.item() > 0
        yield
        if not measured:  # then nothing has been learned yet
            return
        with torch.no_grad():
            for layer in output_layers:
                for parameter in layer.parameters():
                    parameter *= old_unit / self.unit
                layer.bias += (old_mean - self.mean) / self.unit


# ---- Networks ------------------------------------------------------------------------------------

CONVOLUTIONS = {  # filters, kernel and stride of each layer
    "small": [(16, 3, 1)],
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "a3c": [(16, 8, 4), (32, 4, 2)],
}


def convolutions(shape: Sequence[int], args: Args) -> nn.Sequential:
    channels, *sides = shape
    name = args.convolutions.replace("auto", "nature" if min(sides) >= 36 else "small")
    layers: list[nn.Module] = []
    for filters, kernel, stride in CONVOLUTIONS[name]:
        # Enough padding that the last stride reaches the last pixel.
        padding: Any = [math.ceil((kernel - n) % stride / 2) * args.pad_images for n in sides]
        layers += [nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU()]
        sides = [(n + 2 * p - kernel) // stride + 1 for n, p in zip(sides, padding, strict=True)]
        channels = filters
        if min(sides) < 1:
            raise RunError(f"The image is too small for --convolutions {name}.")
    return nn.Sequential(*layers, nn.Flatten())


class Encoder(nn.Module):
    """A flat observation to features: each image through convolutions, beside all the rest."""

    def __init__(self, layout: "Layout", args: Args) -> None:
        super().__init__()
        self.layout, images = layout, layout.shapes[: len(layout.images)]
        self.normalizers: Any = nn.ModuleList()
        if args.norm_obs:
            for i, shape in enumerate(layout.shapes):
                if layout.of_bytes[i]:  # and not a table, which may hold prices beside volumes
                    self.normalizers.append(Normalizer((shape[0], 1, 1), layout.brightest[i]))
                else:
                    self.normalizers.append(Normalizer(shape, layout.brightest[i]))
        self.towers = nn.ModuleList(convolutions(shape, args) for shape in images)
        self.size = self.eval()(layout.blank).shape[1]

    def forward(self, observations: Tensor) -> Tensor:  # [B, size]
        parts = self.layout.split(observations)  # any images, and then any vector
        for i, normalizer in enumerate(self.normalizers):
            parts[i] = normalizer(parts[i])
        for i in range(len(self.layout.images)):
            image = parts[i] if self.normalizers else parts[i] / self.layout.brightest[i]
            parts[i] = self.towers[i](image)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def observe(self, observations: Tensor) -> Tensor:
        """Measure a sample, and give the share of its numbers that are then clipped."""
        clipped = []
        for normalizer, part in zip(self.normalizers, self.layout.split(observations), strict=True):
            normalizer.update(part)
            clipped.append(normalizer(part).abs().flatten() == CLIP)
        return torch.cat(clipped).float().mean()


def mlp(sizes: Sequence[int], output_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [orthogonal(nn.Linear(inputs, outputs), math.sqrt(2)), nn.Tanh()]
    return nn.Sequential(*layers, orthogonal(nn.Linear(sizes[-2], sizes[-1]), output_gain))


def orthogonal(layer: Any, gain: float) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Memory(nn.Module):
    """Observations to features, through an LSTM. Its state is h and c side by side, [B, 2H]."""

    def __init__(self, encoder: Encoder, size: int) -> None:
        super().__init__()
        for layer in encoder.modules():
            if isinstance(layer, nn.Conv2d):
                orthogonal(layer, math.sqrt(2))
        inputs, outputs = encoder.size, size
        layers = [orthogonal(nn.Linear(inputs, outputs), math.sqrt(2)), nn.Tanh()]
        self.inputs = nn.Sequential(encoder, *layers)
        self.lstm = nn.LSTM(size, size, batch_first=True)

    def step(self, observations: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """One step of B episodes: their features [B, H], and their next states."""
        h, c = states[None].chunk(2, 2)
        _, (h, c) = self.lstm(self.inputs(observations)[:, None], (h.contiguous(), c.contiguous()))
        return h[0], torch.cat([h[0], c[0]], 1)

    def unroll(self, observations: Tensor, states: Tensor, real: Tensor) -> Tensor:
        """Features [B, H] for the B steps that are `real` in [S, L], from S first states."""
        inputs = self.inputs(observations)
        padded = inputs.new_zeros(*real.shape, inputs.shape[1]).index_put((real,), inputs)
        h, c = states[None].chunk(2, 2)
        return self.lstm(padded, (h.contiguous(), c.contiguous()))[0][real]


class Actor(nn.Module):
    """A Gaussian for the continuous parts of the action, and a categorical for each other part."""

    def __init__(self, sizes: Sequence[int], actions: "ActionMap", initial_std: float) -> None:
        super().__init__()
        self.widths = [actions.size, *actions.choices]
        self.layers = mlp((*sizes, sum(self.widths)), output_gain=0.01)
        if any(actions.start):  # the bounds leave out 0, as a Box(5, inf) does
            last: Any = self.layers[-1]
            last.bias.data[: actions.size] += torch.tensor(actions.start)
        self.log_std = nn.Parameter(torch.full((actions.size,), math.log(initial_std)))

    def forward(self, features: Tensor, masks: Any = None) -> tuple[Tensor, Tensor, list[Tensor]]:
        mean, *parts = self.layers(features).split(self.widths, 1)
        if masks is not None:  # not -inf, which would make the entropy 0 × inf
            allowed = masks.split(self.widths[1:], 1)
            parts = [x.masked_fill(~mask, -1e9) for x, mask in zip(parts, allowed, strict=True)]
        return mean, self.log_std, [x.log_softmax(1) for x in parts]  # [B, A], [A], P × [B, n]


# ---- Agent ---------------------------------------------------------------------------------------


def scale_rates(optimizer: torch.optim.Optimizer, share: float) -> None:
    """Run each group of weights at this share of its own rate, whatever else has set that."""
    share = max(share, 1e-9)  # from 0, there would be no way back
    for group in optimizer.param_groups:
        group["lr"] *= share / group.get("share", 1.0)
        group["share"] = share


def in_pieces(function: Callable, observations: Tensor, *others: Tensor) -> Tensor:
    """Apply a function to a rollout a few rows at a time, as its images may not fit as floats."""
    count = rows_at_once(observations.shape[1])
    pieces = zip(*(column.split(count) for column in (observations, *others)), strict=True)
    return torch.cat([function(*piece) for piece in pieces])


class Agent:
    """Whatever is held here that has a state_dict, or is a tensor, array or number, is saved."""

    def __init__(self, args: Args, layout: "Layout", actions: "ActionMap") -> None:
        self.args, self.device = args, pick_device(args.device)
        self.timesteps = self.updates = 0  # `run.tick` keeps the first up to date
        encoder, sizes = Encoder(layout, args), (args.memory_size, *args.hidden_sizes)
        self.memory = Memory(encoder, args.memory_size)
        self.state_size = 2 * args.memory_size  # evaluation and load_policy keep such a state too
        self.actor = Actor(sizes, actions, args.initial_std)
        self.critic = mlp((*sizes, 1), output_gain=1.0)
        self.networks = nn.ModuleList([self.actor, self.critic, self.memory])
        self.networks.to(self.device).eval()  # except for the passes that they learn from
        self.value_scale = ValueScale(output_std=1.0).to(self.device)
        self.weights = list(self.networks.parameters())
        self.optimizer = torch.optim.Adam(self.weights, args.learning_rate, eps=1e-5, fused=True)
        self.charts: dict[str, Tensor] = {}  # a detached scalar put here is charted

    @torch.no_grad()
    def explore_anew(self) -> None:
        """After --init-from, restore the spread and shrink the logits. The best action stays."""
        self.actor.log_std.fill_(math.log(self.args.initial_std))
        for parameter in self.actor.layers[-1].parameters():
            parameter[len(self.actor.log_std) :] *= 0.1  # the means come first

    @torch.inference_mode()
    def act(
        self, observations: Tensor, states: Tensor, deterministic: bool = False, masks: Any = None
    ) -> tuple[Tensor, Tensor]:
        features, next_states = self.memory.step(observations, states)
        mean, log_std, parts = self.actor(features, masks)
        if not deterministic:  # with Gumbel noise, the best choice is a draw by the probabilities
            mean = mean + log_std.exp() * torch.randn_like(mean)
            parts = [x - torch.empty_like(x).exponential_().log() for x in parts]
        return torch.cat([mean, *(x.argmax(1, True).float() for x in parts)], 1), next_states

    def update(self, rollout: "Rollout", progress: float) -> None:
        """K epochs of minibatch steps on one rollout. `progress` is the share of budget spent."""
        args = self.args
        batch = {name: column.to(self.device) for name, column in rollout.take().items()}
        # The networks take the [T, N] steps as one flat batch, and learn from its valid rows.
        observations, actions = batch["observations"].flatten(0, 1), batch["actions"].flatten(0, 1)
        rows = batch["valid"].flatten().nonzero()[:, 0]
        scale_rates(self.optimizer, 1 - progress if args.anneal_lr else 1)
        states, after = batch["states"].flatten(0, 1), batch["next_observations"].flatten(0, 1)
        masks = [batch["masks"].flatten(0, 1)] if args.action_masks else []
        if args.norm_reward:
            self.measure_rewards(rollout, args.gamma)
            batch["rewards"] = self.value_scale(batch["rewards"], args.gamma * ~batch["terminated"])
        # Nothing has changed since acting, so this is π_old.
        estimates = in_pieces(self.assess, observations, states, actions, after, *masks)
        old_log_probs = estimates[:, 0]
        values, next_values = estimates[:, 1:].T.unflatten(1, batch["valid"].shape)
        flags = (batch["terminated"], batch["dones"], batch["valid"])
        advantages = generalized_advantages(
            batch["rewards"], values, next_values, *flags, args.gamma, args.gae_lambda
        ).flatten()
        returns = values.flatten() + advantages
        explained = explained_variance(values.flatten()[rows], returns[rows])
        self.charts["losses/explained_variance"] = explained

        steps, real = sequences(batch["first"], batch["valid"], args.sequence_length)
        least_std = 0.1 if args.norm_reward else 1e-8  # in raw units, no size is known to be small
        scaled = standardized(advantages, rows, least_std) if args.norm_adv else advantages
        columns = (scaled, observations, actions, old_log_probs, returns, *masks)
        for _ in range(args.update_epochs):
            self.networks.train()
            results = []
            for chosen in torch.randperm(len(steps)).tensor_split(args.num_minibatches):
                if len(chosen) > 0:
                    minibatch = [column[steps[chosen][real[chosen]]] for column in columns]
                    results.append(self.learn(states[steps[chosen, 0]], real[chosen], *minibatch))
            self.networks.eval()
            self.updates += len(results)
            self.charts.update(self.summarize(*map(torch.hstack, zip(*results, strict=True))))
            if args.target_kl is not None and self.charts["losses/approx_kl"] > args.target_kl:
                break
        if args.norm_obs:  # only now: acting and learning must see the same statistics
            self.measure_observations(observations, rows)

    @torch.no_grad()
    def measure_observations(self, observations: Tensor, rows: Tensor) -> None:
        """The policy must stay as it is: PPO could not relearn the states that it seldom meets."""
        encoder: Any
        encoder, first_layer = self.memory.inputs[0], self.memory.inputs[1]
        sample = observations[sample_of(rows.numpy(force=True), observations.shape[1])]
        before = encoder(sample)
        self.charts["charts/clipped_observations"] = encoder.observe(sample)
        if encoder.normalizers[0].count > 1:  # the first units were only a guess
            keep_outputs(first_layer, before, encoder(sample))

    def measure_rewards(self, rollout: "Rollout", gamma: float) -> None:
        rewards, terminated = rollout.recent.numpy().T
        with self.value_scale.keeping_values([self.critic[-1]]):
            self.value_scale.update(rewards, gamma * (1 - terminated))
        self.charts["charts/reward_scale"] = self.value_scale.unit

    @torch.no_grad()
    def assess(
        self,
        observations: Tensor,
        states: Tensor,
        actions: Tensor,
        after: Tensor,
        masks: Any = None,
    ) -> Tensor:  # [B, 3]
        """log π of each action, the value before it, and the value after it."""
        features, next_states = self.memory.step(observations, states)
        log_probs = log_prob(actions, *self.actor(features, masks))
        # Not the next step's stored state, which is zero after a time limit.
        next_features, _ = self.memory.step(after, next_states)
        return torch.column_stack([log_probs, self.critic(features), self.critic(next_features)])

    def learn(
        self,
        first_states: Tensor,  # [S, 2H], where each sequence starts
        real: Tensor,  # [S, L], true for the B steps that are not padding
        advantages: Tensor,  # [B], as are the rest
        observations: Tensor,
        actions: Tensor,
        old_log_probs: Tensor,
        returns: Tensor,
        masks: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """One gradient step on one minibatch of S sequences."""
        args, features = self.args, self.memory.unroll(observations, first_states, real)
        mean, log_std, parts = self.actor(features, masks)
        ratios = (log_prob(actions, mean, log_std, parts) - old_log_probs).exp()
        policy_loss = clipped_policy_loss(ratios, advantages, args.clip_coef)
        value_loss = nn.functional.mse_loss(self.critic(features).squeeze(-1), returns)
        entropy = mean_entropy(log_std, parts)
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, args.max_grad_norm)
        self.optimizer.step()
        return policy_loss.detach(), value_loss.detach(), entropy.detach(), ratios.detach()

    def summarize(
        self, policy_losses: Tensor, value_losses: Tensor, entropies: Tensor, ratios: Tensor
    ) -> dict[str, Tensor]:
        return {
            "losses/policy_loss": policy_losses.mean(),
            "losses/value_loss": value_losses.mean(),
            "losses/entropy": entropies.mean(),
            "losses/approx_kl": (ratios - 1 - ratios.clamp(min=1e-30).log()).mean(),
            "losses/clipfrac": ((ratios - 1).abs() > self.args.clip_coef).float().mean(),
        }


# ---- Experience ----------------------------------------------------------------------------------


class Step(NamedTuple):
    """One step of N environments. Each array has a row for each of them."""

    valid: np.ndarray  # the row is a transition: not a reset, nor an outcome that is lost or late
    first: np.ndarray  # its observation starts an episode
    observations: np.ndarray  # flat
    actions: np.ndarray  # as the agent gave them, unclipped, or else info["action_taken"]
    rewards: np.ndarray
    next_observations: np.ndarray  # at an episode's end, its true last observation
    terminated: np.ndarray  # a terminal state, or what the settings count as one: no bootstrap
    ended: np.ndarray  # terminated, or cut short by a time limit
    infos: list[dict[str, Any]]
    masks: np.ndarray  # with --action-masks, the actions allowed at the observations
    next_masks: np.ndarray


class Rollout:
    """The steps since the last update, raw, as columns of [T, N, ...]."""

    def __init__(self, args: Args, envs: int) -> None:
        self.envs = envs
        self.length = rounded_up(args.num_steps, envs)  # in transitions
        if self.length < 2 * args.num_minibatches:
            raise RunError("A minibatch needs 2 timesteps: raise --num-steps.")
        self.names = "valid first observations actions rewards next_observations terminated".split()
        self.names.append("states")
        if args.action_masks:
            self.names.append("masks")
        self.columns: dict[str, np.ndarray] = {}
        self.steps = 0  # T
        self.transitions = 0
        # Rewards and terminations, from long enough ago for a rare reward to have recurred.
        self.recent = torch.zeros(0, 2)

    def add(self, step: Step, states: np.ndarray) -> None:
        for name in self.names:
            row = states if name == "states" else getattr(step, name)
            if name not in self.columns:
                self.columns[name] = np.zeros((0, *row.shape), row.dtype)
            if self.steps == len(self.columns[name]):  # rows that are not valid make T longer
                more = np.zeros((self.length // self.envs, *row.shape), row.dtype)
                self.columns[name] = np.concatenate([self.columns[name], more])
            self.columns[name][self.steps] = row
        self.steps += 1
        self.transitions += int(np.count_nonzero(step.valid))

    def filled(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(x[: self.steps]) for name, x in self.columns.items()}

    def take(self) -> dict[str, Tensor]:
        """Empty the rollout into a batch, which holds until the next step is added."""
        batch = self.filled()
        self.steps = self.transitions = 0
        outcomes = torch.stack([batch["rewards"], batch["terminated"]], 2)[batch["valid"]]
        self.recent = torch.cat([self.recent, outcomes])[-100_000:]
        batch["dones"] = nn.functional.pad(batch["first"], (0, 0, 0, 1), value=True)  # [T + 1, N]
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"columns": self.filled(), "recent": self.recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = state["recent"].clone()
        valid = state["columns"].get("valid", [])
        if len(valid) > 0:
            if valid.shape[1] != self.envs:
                raise RunError(f"The run stopped in a rollout of {valid.shape[1]} environments.")
            self.columns = {name: state["columns"][name].numpy().copy() for name in self.names}
            self.steps, self.transitions = len(valid), int(valid.sum())


def rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


# ---- Training ------------------------------------------------------------------------------------

HIDDEN_VELOCITIES = {  # a task, and which of its features can be seen
    "CartPoleNoVel-v1": ("CartPole-v1", [1, 0, 1, 0]),
    "PendulumNoVel-v1": ("Pendulum-v1", [1, 1, 0]),
}


def make_env(args: Args, render: bool = False) -> Any:
    """The task, as it is scored and as load_policy's caller sees it. Add its wrappers here."""
    if args.env_id in HIDDEN_VELOCITIES:
        env_id, seen = HIDDEN_VELOCITIES[args.env_id]
        env = gym_make(replace(args, env_id=env_id), render)
        return gym.wrappers.TransformObservation(env, lambda x: np.where(seen, x, 0), None)
    return make_atari(args, render) if family(args.env_id) == "atari" else gym_make(args, render)


def shape_rewards(env: Any, args: Args) -> Any:
    """Add reward wrappers here. The agent learns from them, and reported returns stay raw."""
    return env


def train(
    args: Args, on_evaluation: Any = None, make_env: Any = None, make_eval_env: Any = None
) -> dict[str, Any]:
    """Train, save and evaluate, and give what results.json holds.

    `on_evaluation(timesteps, returns)` may end the run. `make_env()` replaces --env-id, which then
    only names the task, and `make_eval_env()` builds the environment for evaluations.
    """
    args = prepare(args, make_env, make_eval_env)
    with Environments(args, make_env) as envs:
        rollout = Rollout(args, envs.vector.num_envs)
        budget = rounded_up(args.total_timesteps, rollout.length)
        if budget != args.total_timesteps:
            say(f"Rounding the budget up to {budget:,} timesteps, for whole rollouts.")
            args = replace(args, total_timesteps=budget)
        agent = Agent(args, envs.layout, envs.action_map)
        states = torch.zeros(envs.vector.num_envs, agent.state_size, device=agent.device)
        run = Run(args, envs, agent, rollout)  # which resumes, if asked to
        with run.guarded(on_evaluation, make_eval_env):
            while envs.timesteps < budget or rollout.transitions > 0:
                observations = envs.observe()  # after resetting wherever an episode has ended
                states = states.masked_fill(envs.starts, 0)  # a new episode remembers nothing
                actions, next_states = agent.act(observations, states, masks=envs.masks)  # π_old
                step = envs.step(actions)  # whose `infos` has each environment's info
                rollout.add(step, states.numpy(force=True))
                states[step.valid] = next_states[step.valid]
                if rollout.transitions >= rollout.length:  # optimise
                    spent = envs.timesteps - rollout.transitions
                    agent.update(rollout, progress=min(1, spent / budget))
                run.tick()  # charts, checkpoints and evaluations
    return run.results


# ==================================================================================================
# The algorithm ends here. What follows is plumbing, which a reader of the paper can skip.
# ==================================================================================================

# ruff: noqa: E402
import hashlib
import inspect
import io
import json
import os
import pickle
import re
import shlex
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import MISSING, fields, replace
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import get_args

import filelock
from gymnasium import spaces, vector
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro import cli, constructors

# A problem that the user can put right, which the command line shows with no traceback. It is
# gymnasium's class, because a worker process cannot send back one that is defined in __main__.
RunError = gym.error.Error

# ---- Filling and checking the settings -----------------------------------------------------------

NOT_SAVED = ("run_dir", "resume", "auto_resume", "same_task", "evaluate")
UNNAMED = "make_env"  # the env_id of a task that a function builds, if no name is given
NAME_PREFIX = "make_env:"  # if such a task is named Foo, its env_id is "make_env:Foo"
# The random streams that one --seed gives.
TRAINING, TRAINING_ENVS, EVALUATION_ENVS, EVALUATION, WORKERS = range(5)


def fill_settings(args: Args, given: dict[str, Any]) -> None:
    """What is given wins, then the settings of a run being opened, and then the preset."""
    defaults: dict[str, Any] = {}
    for setting in fields(args):
        if setting.default_factory is MISSING:
            defaults[setting.name] = setting.default
        else:
            defaults[setting.name] = setting.default_factory()
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"Args has no setting {', '.join(unknown)}")
    given = {name: plain_setting(name, value) for name, value in given.items()}
    if given.get("preset") == "auto":
        del given["preset"]
    if given.get("auto_resume") and Path(given.get("run_dir") or "", "checkpoint.pt").exists():
        given["resume"] = given.get("run_dir")
    saved = saved_settings(defaults | given)
    if "preset" in saved and "preset" in given and given["preset"] != saved["preset"]:
        raise RunError(f"--preset cannot change: the run has {saved['preset']}.")
    saved_id = saved.get("env_id", "")
    saved_spellings = (saved_id, saved_id.removeprefix(NAME_PREFIX))
    id_changed = "env_id" in given and given["env_id"] not in saved_spellings
    if id_changed and not given.get("same_task"):  # the saved kwargs are the old environment's
        for name in ("env_kwargs", "eval_env_id", "eval_env_kwargs"):
            saved.pop(name, None)
    for name in ("env_kwargs", "eval_env_kwargs"):
        given[name] = merged((defaults | saved)[name], given.get(name, {}))
    preset = preset_for(defaults | saved | given)
    vars(args).update(defaults | preset | saved | given)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def plain_setting(name: str, value: Any) -> Any:
    if name.endswith("env_kwargs") and not isinstance(value, dict):
        raise RunError(f"""{flag_of(name)} must be a JSON object, such as '{{"g": 9.81}}'.""")
    if name in ("run_dir", "resume", "evaluate", "init_from") and value:
        return os.path.expanduser(value)
    if isinstance(value, np.generic):  # a hyperparameter sweep may give NumPy's scalars
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        if Args.__annotations__.get(name) in (Count, Whole, Whole | None):
            return int(value)
    return value


def merged(old: Any, new: Any) -> Any:
    """`new`, with whichever keys of `old` it does not name, at every depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new


def saved_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The saved settings of the run that --evaluate, --resume or --init-from names."""
    if settings["evaluate"]:  # scoring ignores the device and the workers that trained it
        saved = load_file(settings["evaluate"], "policy.pt")["args"]
        episodes = saved["eval_episodes"] or 10
        saved |= evaluation_task(saved) | dict(eval_episodes=episodes, capture_video=False)
        return saved | dict(device="auto", num_envs=1, async_envs=False)
    if settings["resume"]:
        return load_file(settings["resume"], "checkpoint.pt")["args"]
    if settings["init_from"]:
        saved = load_file(settings["init_from"], "policy.pt")["args"]
        saved.pop("learning_starts", None)  # a new run picks its own warm-up, if it has one
        known = {name: value for name, value in saved.items() if name in settings}
        return known | {"device": "auto"}
    return {}


def evaluation_task(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that make the task of the evaluations the only task."""
    return {
        "env_id": settings.get("eval_env_id") or settings["env_id"],
        "env_kwargs": merged(settings["env_kwargs"], settings.get("eval_env_kwargs", {})),
        "eval_env_id": None,
        "eval_env_kwargs": {},
    }


def settings_of(args: Args) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name not in NOT_SAVED}


def prepare(args: Args, make_env: Callable | None, make_eval_env: Callable | None = None) -> Args:
    """Check the settings, and seed this process."""
    for setting in fields(args):
        check_setting(setting.name, setting.type, getattr(args, setting.name))
    if args.auto_resume and not args.run_dir:
        raise RunError("--auto-resume needs --run-dir.")
    if args.resume and args.evaluate:
        raise RunError("Give --resume or --evaluate, not both.")
    if args.eval_episodes == 0 and (args.capture_video or args.eval_frequency or args.evaluate):
        raise RunError("An evaluation needs --eval-episodes of 1 or more.")
    if args.eval_env_kwargs and (make_eval_env or (make_env and not args.eval_env_id)):
        cause = "--eval-env-kwargs cannot reach an environment that your function builds."
        raise RunError(f"{cause} Set them inside make_eval_env=.")
    remedy = "To give the environment any other object, call train(args, make_env=...)."
    require_loadable(settings_of(args), "Settings", remedy)
    torch.set_num_threads(args.threads)
    seed_process(args.seed, TRAINING)
    env_id = task_id(args.env_id, Args.env_id, make_env, "make_env")
    eval_env_id = task_id(args.eval_env_id, None, make_eval_env, "make_eval_env")
    # `replace` also reruns fill_settings, so --auto-resume looks for a checkpoint again, in case
    # one was written after `args` was made.
    args = replace(args, env_id=env_id, eval_env_id=eval_env_id)
    if args.resume and not args.same_task:
        require_same_task(args, load_file(args.resume, "checkpoint.pt")["args"])
    return args


def task_id(given: str | None, default: str | None, function: Any, parameter: str) -> Any:
    """The id that a run records. If a function builds the task, a given id is only its name."""
    if given and (given == UNNAMED or given.startswith(NAME_PREFIX)):  # from a saved run
        if not function:
            raise RunError(f"This run's task came from {parameter}=. Give that again, or an id.")
        return given
    if not function:
        return given
    if given == default:  # so the user gave no name
        return UNNAMED
    return f"{NAME_PREFIX}{given}"


def require_same_task(args: Args, saved: dict[str, Any]) -> None:
    names = ("env_id", "env_kwargs", "eval_env_id", "eval_env_kwargs")
    if changed := [name for name in names if name in saved and getattr(args, name) != saved[name]]:
        task = f"This run's {flag_of(changed[0])} is {saved[changed[0]]}."
        remedy = "For a new task, use --init-from. For a moved port or path, add --same-task."
        raise RunError(f"{task}\n{remedy}")


def check_setting(name: str, kind: Any, value: Any) -> None:
    """Apply the rules annotated on a type, such as Count's. A rule is (its wording, its test)."""
    for inner in get_args(kind):
        if not isinstance(inner, tuple):  # an inner type, such as Positive in `Positive | None`
            check_setting(name, inner, value)
        elif value is not None:
            rule, holds = inner
            if np.size(value) == 0 or not all(map(holds, np.ravel(value))):
                raise RunError(f"{flag_of(name)} must be {rule}, not {value}.")


def require_loadable(content: Any, name: str, remedy: str) -> None:
    """Find out at the start whether this will come back from a checkpoint."""
    try:
        file = io.BytesIO()
        torch.save(content, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        rule = f"{name} may hold only numbers, text, lists, tuples and dicts."
        raise RunError(f"{rule} {remedy}") from error


def derive_seeds(count: int, *stream: int) -> list[int]:
    """Unrelated seeds. With seed + i, neighbouring runs would share environments."""
    return np.random.SeedSequence(stream).generate_state(count).tolist()


def seed_process(*stream: int) -> None:
    (seed,) = derive_seeds(1, *stream)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise RunError(f"--device {name} is not available here. Try --device cpu.")
    return torch.device(name)


# ---- Units: between the environment's spaces and the agent's arrays ------------------------------


def leaves(space: Any, value: Any) -> list[Any]:
    """List the innermost parts of a nested value. `leaves(space, space)` lists a space's own."""
    if not isinstance(space, (spaces.Dict, spaces.Tuple)):
        return [value]
    keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
    return [leaf for key in keys for leaf in leaves(space[key], value[key])]


def all_finite(array: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(array)) == array.size  # twice as fast as .all()


def flattened(space: Any, value: Any) -> Any:
    """gymnasium's flatten, but a wrong shape or a lossy cast is an error.

    A value may lie outside a Box's bounds, as many do.
    """
    if space.shape is None:  # Text or OneOf
        return spaces.flatten(space, value)
    given = np.asarray(value)
    array = given.reshape(space.shape)
    if given.ndim > 1 and array.ndim > 1:  # a transposed array would reshape without an error
        if given.squeeze().shape != array.squeeze().shape:
            raise ValueError(f"it has the shape {given.shape}")
    if space.dtype.kind == "f":
        array = array.astype(np.float32, copy=False)
        if not all_finite(array):
            raise RunError("Non-finite observation.")
    elif array.dtype != space.dtype:
        # Round down the fractions that resizing leaves. A frame from 0 to 1 is refused below.
        if space.dtype == np.uint8 and array.ndim > 1 and array.max() > 1:
            array = np.floor(array)
        changed = array[array != array.astype(space.dtype)]
        if len(changed):
            raise ValueError(f"{changed[0]} cannot be held in {space.dtype}")
        array = array.astype(space.dtype)
    if isinstance(space, spaces.Box):
        return array.ravel()
    if not space.contains(array):
        raise ValueError(f"{array} is out of range")
    return spaces.flatten(space, array)


def image_form(space: gym.Space) -> tuple[tuple[int, ...], int] | None:
    """An image is a 3-D Box, or a 2-D one of bytes. Gives its shape and its axis of channels."""
    if not isinstance(space, spaces.Box):
        return None
    shape = space.shape
    if len(shape) == 2 and space.dtype in (np.uint8, bool):
        shape = (1, *shape)
    # The shortest axis may be the channels. For a convolution, the other two need 3 pixels each.
    if len(shape) != 3 or sorted(shape)[1] < 3:
        return None
    first, middle, last = shape
    # Two equal neighbours are the height and width. Otherwise, the shorter end is the channels.
    if first == middle:
        return shape, -1
    if middle == last or first < last:
        return shape, -3
    return shape, -1


def brightest(image: spaces.Box) -> float:
    high = float(image.high.max())
    return high if 1 < high < 1e30 else 1.0  # the largest float often stands for infinity


class Layout:
    """An observation as one flat array: its parts end to end, for each frame of --frame-stack.

    The array is float32 or, to save memory, uint8 if the observation has an image of bytes. In a
    uint8 array, each value outside such images is stored as the four bytes of a float32.
    """

    def __init__(self, space: gym.Space, args: Args) -> None:
        self.space = space
        self.parts = leaves(space, space)
        self.stack = args.frame_stack
        try:
            self.sizes = [spaces.flatdim(part) for part in self.parts]
        except (ValueError, NotImplementedError) as error:
            remedy = "Pad it in make_env, or leave that part out with wrappers.FilterObservation."
            raise RunError(f"{space} has no fixed size.\n{remedy}") from error
        self.images: dict[int, Any] = {}  # the image_form of each image, by its index in `parts`
        if args.convolutions != "none":
            forms = enumerate(map(image_form, self.parts))
            self.images = {i: form for i, form in forms if form}
        if not self.images and args.convolutions not in ("auto", "none"):
            raise RunError(f"--convolutions {args.convolutions} needs an image, not {space}.")
        self.byte_images = [i for i in self.images if self.parts[i].dtype in (np.uint8, bool)]
        self.dtype = np.dtype(np.uint8 if self.byte_images else np.float32)
        self.byte_widths = [n if i in self.byte_images else 4 * n for i, n in enumerate(self.sizes)]
        self.size = self.stack * sum(self.byte_widths) // self.dtype.itemsize
        self.blank = torch.from_numpy(np.zeros((1, self.size), self.dtype))
        self.shapes = [part.shape[1:] for part in self.split(self.blank)]
        # An entry for each image, and then one for the other features, even if there are none.
        self.of_bytes = [i in self.byte_images for i in self.images] + [False]
        self.brightest = [brightest(self.parts[i]) for i in self.images] + [1.0]

    def flatten(self, observation: Any) -> np.ndarray:
        """Convert one of the environment's observations to one flat frame."""
        try:
            if self.parts[0] is self.space:  # a fast path for any space but a Dict or a Tuple
                return flattened(self.space, observation).astype(self.dtype)
            parts = list(map(flattened, self.parts, leaves(self.space, observation)))
        except (ValueError, TypeError, LookupError) as error:
            raise RunError(f"An observation is not in {self.space}: {error}.") from error
        for i, part in enumerate(parts):
            if i not in self.byte_images:
                part = part.astype(np.float32, copy=False)
            parts[i] = part.view(self.dtype)
        return np.concatenate(parts)

    def split(self, observations: Tensor) -> list[Tensor]:
        """Unpack flat arrays to floats: [B, C, H, W] for each image, then [B, F] for the rest."""
        if not self.images:
            return [observations]
        in_bytes = observations.dtype == torch.uint8  # an exported policy has floats throughout
        frames = observations.unflatten(1, (self.stack, -1))
        images, rest = [], []
        widths = self.byte_widths if in_bytes else self.sizes
        for i, part in enumerate(frames.split(widths, 2)):
            if in_bytes and i not in self.byte_images:  # a copy, as floats must be aligned
                floats = part.flatten().clone().view(torch.float32)  # four bytes make one float
                part = floats.reshape(len(part), self.stack, -1)
            if i in self.images:
                shape, channel_axis = self.images[i]
                image = part.unflatten(2, shape).movedim(channel_axis, 2)  # [B, frames, C, H, W]
                image = image.flatten(1, 2).contiguous(memory_format=torch.channels_last)  # faster
                images.append(image.float())
            else:
                rest.append(part.flatten(1))
        if rest:
            return [*images, torch.cat(rest, 1)]
        return images


def pushed(stacks: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Each row of `stacks` with a new frame at its end, and without its oldest."""
    if stacks.shape == frames.shape:  # a fast path for a stack of one
        return frames.copy()
    return np.concatenate([stacks[:, frames.shape[1] :], frames], 1)


WHICH_SCRIPT = """Use sac.py or ppo_continuous.py for Boxes, dqn.py or rainbow.py for a Discrete, \
and ppo_discrete.py for discrete parts. A mix of the two kinds needs ppo_recurrent.py."""


class Bounds:
    """Stretches actions from ±1 to the bounds of one Box. An open end is not stretched."""

    def __init__(self, box: spaces.Box) -> None:
        self.box: Any = box
        low, high = box.low.astype(float), box.high.astype(float)
        self.closed = (low > -1e30) & (high < 1e30)  # the largest float often stands for infinity
        low, high = np.where(self.closed, low, -1), np.where(self.closed, high, 1)
        self.centre = (high + low) / 2
        self.radius = (high - low) / 2
        # The first mean action. It is 0, or the nearest bound of a Box such as Box(5, inf).
        self.start = np.where(self.closed, 0, np.clip(0, box.low, box.high)).ravel().tolist()

    def stretch(self, actions: np.ndarray) -> np.ndarray:  # [N, *shape]
        if not all_finite(actions):
            raise RunError("Non-finite action.")
        actions = self.centre + self.radius * actions
        actions = np.minimum(np.maximum(actions, self.box.low), self.box.high)  # faster than clip
        if self.box.dtype.kind != "f":
            actions = actions.round()
        return actions.astype(self.box.dtype)


def nested(space: Any, parts: Iterator[Any]) -> Any:
    """The inverse of `leaves`."""
    if isinstance(space, spaces.Dict):
        return {key: nested(inner, parts) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(inner, parts) for inner in space)
    return next(parts)


class ActionMap:
    """Maps the agent's flat actions to the environment's own.

    They are `size` numbers, ±1 at the bounds of any Boxes, and then an index for each of `choices`.
    """

    def __init__(self, space: Any) -> None:
        self.space = space
        self.parts = leaves(space, space)
        self.bounds: dict[int, Bounds] = {}  # of each part that is a Box
        self.size = 0
        self.choices: list[int] = []
        for i, part in enumerate(self.parts):
            if isinstance(part, spaces.Box):
                self.bounds[i] = Bounds(part)
                self.size += spaces.flatdim(part)
            elif isinstance(part, spaces.Discrete):
                self.choices.append(int(part.n))
            elif isinstance(part, spaces.MultiDiscrete):
                self.choices += part.nvec.ravel().tolist()
            elif isinstance(part, spaces.MultiBinary):
                self.choices += [2] * spaces.flatdim(part)
            else:
                raise RunError(f"{ALGORITHM}.py does not take {space} actions.\n{WHICH_SCRIPT}")
        self.start = [x for bounds in self.bounds.values() for x in bounds.start]

    def to_env(self, actions: np.ndarray) -> Any:  # [N, size + choices] -> a batch of the space
        if isinstance(self.space, spaces.Discrete):  # a fast path
            return self.space.start + actions[:, 0].astype(self.space.dtype)
        numbers, indices = actions[:, : self.size], actions[:, self.size :]
        parts = []
        for i, part in enumerate(self.parts):
            width, shape = math.prod(part.shape), (-1, *part.shape)
            if i in self.bounds:
                parts.append(self.bounds[i].stretch(numbers[:, :width].reshape(shape)))
                numbers = numbers[:, width:]
            else:
                chosen = indices[:, :width].reshape(shape).astype(part.dtype)
                parts.append(chosen + getattr(part, "start", 0))
                indices = indices[:, width:]
        return nested(self.space, iter(parts))

    def taken(self, action: Any, chosen: np.ndarray) -> np.ndarray:
        """PPO is on-policy, so info["action_taken"] must equal the sampled action."""
        taken = np.concatenate(leaves(self.space, action), axis=None)
        sent = np.concatenate(leaves(self.space, self.to_env(chosen[None])), axis=None)
        if not np.allclose(taken, sent):
            remedy = "Use dqn.py, rainbow.py or sac.py."
            raise RunError(f'PPO cannot learn from info["action_taken"] or /log_action. {remedy}')
        return chosen


def read_mask(mask: Any, choices: list[int]) -> np.ndarray:
    """Which choices are allowed, from one mask for each part of the action or from one for all."""
    pieces = mask if isinstance(mask, list | tuple) else [mask]
    flat = np.concatenate(pieces, axis=None)
    if len(pieces) == len(choices):  # a mask for each part
        fits = [np.size(piece) for piece in pieces] == choices
    else:  # one flat mask, as an array or a list
        fits = len(flat) == sum(choices)
    if not fits or flat.dtype.kind not in "biuf":  # booleans or numbers
        raise RunError(f"--action-masks needs an action_mask for {choices} choices, not {mask}.")
    if not all(part.any() for part in np.split(flat, np.cumsum(choices[:-1], dtype=int))):
        raise RunError(f"The action_mask {mask} allows nothing, in a state that is not terminal.")
    return flat != 0


# ---- Building environments -----------------------------------------------------------------------


def gym_make(args: Args, render: bool, **defaults: Any) -> Any:
    """Build --env-id: one environment, or the task's own vector environment."""
    module, _, name = args.env_id.rpartition(":")
    kwargs = defaults | args.env_kwargs
    if render:
        kwargs["render_mode"] = "rgb_array"
    if args.capture_video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")  # read when MuJoCo is first imported
    try:
        if module:
            sys.path.insert(0, os.getcwd())
            import_module(module)
        # Some tasks, such as simulators on one port, cannot run as separate copies, and need their
        # own vector environment. They say so by registering a `vectorization_mode` argument.
        only_native = name in gym.registry and "vectorization_mode" in gym.registry[name].kwargs
        if args.native_envs or (only_native and args.num_envs > 1):
            return gym.make_vec(name, args.num_envs, "vector_entry_point", **kwargs)
        kwargs = {"disable_env_checker": True} | kwargs
        return gym.make(name, **kwargs)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # a fault in the environment's own code
        message = f"Cannot make --env-id {args.env_id}: {error}"
        if isinstance(error, gym.error.UnregisteredEnv):
            message += "\nIf a package or a file registers it, put its name first: module:Name-v0."
        raise RunError(message) from error


def family(env_id: str) -> str:
    """The preset that suits an id. A game has its id only once its package has registered it."""
    name = env_id.rpartition(":")[2]
    if name.startswith("MinAtar/"):
        if name not in gym.registry and find_spec("minatar"):
            import_module("minatar.gym").register_envs()
        return "minatar"
    if name not in gym.registry and find_spec("ale_py"):
        import_module("ale_py")
    if name in gym.registry and str(gym.registry[name].entry_point).startswith("ale_py"):
        return "atari"
    return "vector"


def make_atari(args: Args, render: bool) -> Any:
    """As Rainbow had it: no sticky actions, up to 30 no-ops, and 30 minutes of play at most."""
    if args.env_kwargs.get("obs_type") == "ram":
        raise RunError("An Atari id gives frames. For its RAM, call train(args, make_env=...).")
    rules = {"repeat_action_probability": 0.0, "max_num_frames_per_episode": 108_000}
    if args.native_envs:  # ale-py does the preprocessing
        return gym_make(args, render, reward_clipping=False, use_fire_reset=False, **rules)
    env = gym_make(args, render, frameskip=1, **rules)
    limit = env.spec.max_episode_steps
    noops = 30 if env.unwrapped.get_action_meanings()[0] == "NOOP" else 0
    env = gym.wrappers.AtariPreprocessing(env.unwrapped, noops, frame_skip=4)
    env = gym.wrappers.FrameStackObservation(env, 4)  # of 84 × 84 grey frames
    if limit:  # outside the frame skip, so that it counts timesteps
        env = gym.wrappers.TimeLimit(env, limit)
    return env


def source_digest(env: Any) -> str:
    """Hash the file that defines the environment's class, so that an edit to it can be seen."""
    try:
        source = Path(inspect.getfile(type(env.unwrapped))).read_bytes()
    except (OSError, TypeError):  # as in a notebook
        return "unknown"
    return hashlib.sha256(b"\n".join(source.splitlines())).hexdigest()[:12]


class Tidy(gym.Wrapper):
    """Reads what one environment returns, before gymnasium's batching can cast it in silence.

    Batching casts each key of `info` to the first environment's type: if that one gives the int 0,
    the next one's 0.5 becomes 0. Batching leaves tuples alone, so this wrapper's `info` is
    {"pairs": (the real info, the raw reward)}.
    """

    def __init__(self, make: Callable, args: Args, index: int, main_pid: int) -> None:
        self.in_worker = os.getpid() != main_pid
        if self.in_worker:  # forked workers would all draw the same numbers
            seed_process(args.seed, WORKERS, index)
        env = make()
        if isinstance(env, vector.VectorEnv):
            env.close()
            raise RunError("This is a vector environment already, so drop --async-envs.")
        watched = gym.wrappers.TransformReward(env, self.note_reward)  # only to record rewards
        super().__init__(shape_rewards(watched, args))
        self.time_limit = env.spec and env.spec.max_episode_steps
        self.digest = source_digest(env)
        self.task_space = self.env.observation_space
        self.layout = Layout(self.task_space, args)
        self.blank = np.zeros(self.layout.size // args.frame_stack, self.layout.dtype)
        # Batching goes by the shape and the dtype, and ignores the bounds.
        self.observation_space = spaces.Box(0, 1, self.blank.shape, self.blank.dtype.type)

    def note_reward(self, reward: Any) -> Any:
        self.raw_reward = reward  # as it was before shape_rewards
        return reward

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        if self.in_worker and seed is not None:  # or a resumed run would repeat its first draws
            seed_process(seed, WORKERS)
        outcome = self.env.reset(seed=seed)
        if not (isinstance(outcome, tuple | list) and isinstance(outcome[-1], dict | None)):
            raise RunError("The environment's reset must return `observation, info`.")
        observation, info = outcome
        return self.layout.flatten(observation), {"pairs": (dict(info or {}), 0.0)}

    def step(self, action: Any) -> tuple:
        if isinstance(action, np.integer):  # Discrete.contains is quicker on a plain int
            action = int(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = dict(info or {})  # a copy, as the environment may reuse its own
        if info.get("discard_step"):
            return self.blank, 0.0, False, True, {"pairs": (info, 0.0)}
        frame = self.layout.flatten(observation)
        pair = (info, as_float(self.raw_reward))
        return frame, as_float(reward), bool(terminated), bool(truncated), {"pairs": pair}


def as_float(reward: Any) -> float:
    if isinstance(reward, float):  # a fast path
        return reward
    return float(np.asarray(reward).item())  # it may be an array of one


def vectorize(make: Callable, first: gym.Env | None, args: Args) -> Any:
    """Batch --num-envs Tidy environments. `first` is one that is already built, or None."""
    makers = [make] * args.num_envs
    if first is not None:
        makers[0] = lambda: first
    tidy: Any = [partial(Tidy, maker, args, i, os.getpid()) for i, maker in enumerate(makers)]
    try:
        if args.async_envs:
            return vector.AsyncVectorEnv(tidy, autoreset_mode="Disabled")
        envs = vector.SyncVectorEnv(tidy, copy=False, autoreset_mode="Disabled")
    except Exception as error:
        if args.num_envs > 1:
            error.add_note("If only one of this environment can exist, give --num-envs 1.")
        raise
    if len({id(env.unwrapped) for env in envs.envs}) < args.num_envs:
        raise RunError("make_env gave one environment twice. Build a new one at each call.")
    return envs


class Batched(vector.VectorWrapper):
    """Unpacks a batch of Tidy environments: it gives a list of infos, and keeps the raw rewards."""

    def __init__(self, envs: Any, args: Args) -> None:
        super().__init__(envs)
        self.time_limit = envs.get_attr("time_limit")[0]
        self.digest = envs.get_attr("digest")[0]
        self.layout = Layout(envs.get_attr("task_space")[0], args)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        frames, infos = self.env.reset(seed=seed, options=options)
        return frames, [pair[0] if pair else {} for pair in infos["pairs"]]  # {} where not reset

    def step(self, actions: Any) -> tuple:
        frames, rewards, terminated, truncated, infos = self.env.step(actions)
        own_infos, self.raw_rewards = zip(*infos["pairs"], strict=True)
        return frames, rewards, terminated, truncated, list(own_infos)


class Native(vector.VectorWrapper):
    """Gives a task's own vector environment the interface of Batched, with flat frames."""

    def __init__(self, envs: Any, args: Args) -> None:
        watched = gym.wrappers.vector.TransformReward(envs, self.note_rewards)
        super().__init__(gym.wrappers.vector.DictInfoToList(shape_rewards(watched, args)))
        self.time_limit = envs.spec and envs.spec.kwargs.get("max_episode_steps")
        self.digest = source_digest(envs)
        self.layout = Layout(envs.single_observation_space, args)
        self.batch_space = envs.observation_space

    def note_rewards(self, rewards: Any) -> Any:
        self.raw_rewards = np.array(rewards)  # as they were before shape_rewards
        return rewards

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        # A native environment takes a single seed. Keep it small, or it overflows in ale-py.
        seed = None if seed[0] is None else seed[0] % 2**30
        observations, infos = self.env.reset(seed=seed, options=options)
        return self.flatten(observations), infos

    def step(self, actions: Any) -> tuple:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        return self.flatten(observations), rewards, terminated, truncated, infos

    def flatten(self, observations: Any) -> np.ndarray:
        if not isinstance(self.layout.space, spaces.Box):
            rows = vector.utils.iterate(self.batch_space, observations)
            return np.stack([self.layout.flatten(row) for row in rows])
        try:
            flat = flattened(self.batch_space, observations)
        except ValueError as error:
            raise RunError(f"Observations are not in {self.batch_space}: {error}.") from error
        return flat.reshape(len(observations), -1).astype(self.layout.dtype, copy=False)


# ---- Stepping environments -----------------------------------------------------------------------


class Stop:
    """Handles stop signals. During a call to an environment, which may hang, they exit at once.

    Anywhere else, the stop is deferred until `check`. An exception there could leave an update half
    made, or a library's lock held.
    """

    def __init__(self) -> None:
        self.signal = 0
        self.at_once = False

    def catch_signals(self, stack: ExitStack) -> None:
        stack.push(self.pass_on)
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK"):
            with suppress(AttributeError, ValueError):  # no such signal, or not the main thread
                number = getattr(signal, name)
                if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, SIGHUP stays ignored
                    previous = signal.signal(number, self.handle)
                    stack.callback(signal.signal, number, previous)

    def handle(self, number: int, frame: object) -> None:
        self.signal = number
        if self.at_once:
            self.check()

    def check(self) -> None:
        if self.signal:
            self.at_once = False
            sys.exit(128 + self.signal)

    def during(self, call: Callable, *arguments: Any, **keywords: Any) -> Any:
        """Make a call that a stop signal may interrupt."""
        try:
            self.at_once = True
            self.check()
            return call(*arguments, **keywords)
        finally:
            self.at_once = False

    def pass_on(self, kind: object, error: object, traceback: object) -> None:
        """Pass the signal to its previous handler, which for Ctrl-C raises KeyboardInterrupt."""
        if self.signal and kind in (None, SystemExit):  # an error, such as a failed save, must show
            if callable(signal.getsignal(self.signal)):
                signal.raise_signal(self.signal)
            self.check()


class Episode(NamedTuple):
    score: float  # the raw return
    length: int
    info: dict[str, Any]  # the info of its last step
    sums: dict[str, float] = {}  # in an evaluation, the total of each number in its infos


class Environments(AbstractContextManager):
    """Steps any VectorEnv, in any autoreset mode, and follows the episode in each of its rows.

    An environment may steer this through its `info`:

    - "discard_step", with terminated or truncated: the outcome is lost, as if a simulator crashed.
    - "discard_step", with neither: the outcome in this row of a vector environment is not ready.
      The row's action is sent again at each step, until its outcome arrives.
    - "action_taken": the action that was really taken, if it was not the agent's.
    """

    def __init__(self, args: Args, make: Callable | None, render: bool = False) -> None:
        self.args = args
        self.make = make
        self.device = pick_device(args.device)
        self.stop = Stop()
        self.timesteps = 0
        make = make or partial(make_env, args, render)
        built: Any = None if args.async_envs else make()
        try:
            if isinstance(built, vector.VectorEnv):
                built = Native(built, args)
            else:
                built = Batched(vectorize(make, built, args), args)
            self.action_map = ActionMap(built.single_action_space)
        except Exception:
            if built is not None:
                built.close()  # or a simulator would keep its port
            raise
        self.vector = built
        self.layout = built.layout
        mode = vector.AutoresetMode(built.metadata.get("autoreset_mode", "NextStep"))
        self.resets_itself = mode != vector.AutoresetMode.DISABLED
        self.history = args.frame_stack  # frames in an observation
        if not self.make and family(args.env_id) == "atari" and args.frame_stack == 1:
            self.history = self.layout.parts[0].shape[0]  # Atari gives this many at a time
        self.frame_size = self.layout.size // self.history

    def restart(self, seeds: Iterator[int]) -> None:
        """Drop the episodes in progress. The next ones to start take these seeds."""
        count = self.vector.num_envs
        self.seeds = seeds
        self.restarting = True
        self.observations = np.zeros((count, self.layout.size), self.layout.dtype)
        self.idle = np.ones(count, bool)  # where no episode is in progress
        self.scores = np.zeros(count)
        self.lengths = np.zeros(count, int)
        self.pending: dict[int, np.ndarray] = {}  # by row, actions whose outcomes have yet to come
        self.finished: dict[int, Episode] = {}  # by row, the episodes that the last step ended
        self.allowed = np.ones((count, sum(self.action_map.choices)), bool)
        self.lives = np.zeros(count)

    @property
    def starts(self) -> Tensor:  # [N, 1], true where the observation is an episode's first
        return torch.from_numpy(self.lengths[:, None] == 0).to(self.device)

    @property
    def masks(self) -> Tensor | None:  # with --action-masks, the actions allowed now
        if self.args.action_masks:
            return torch.from_numpy(self.allowed).to(self.device)
        return None

    def observe(self) -> Tensor:
        """The observations to act on, after a reset wherever one is needed."""
        if self.restarting or (not self.resets_itself and np.count_nonzero(self.idle)):
            seeds = [next(self.seeds, None) if idle else None for idle in self.idle]
            options = None if self.idle.all() else {"reset_mask": self.idle.copy()}
            frames, infos = self.stop.during(self.vector.reset, seed=seeds, options=options)
            self.restarting = False
            self.start_episodes(self.idle, frames, infos)
        return torch.from_numpy(self.observations).to(self.device)

    def start_episodes(self, rows: np.ndarray, frames: np.ndarray, infos: list[dict]) -> None:
        # A discard_step says that no episode has started there yet.
        started = [row for row in rows.nonzero()[0].tolist() if not infos[row].get("discard_step")]
        self.idle[started] = False
        self.observations = self.observations.copy()  # because the last Step refers to it
        self.observations[started] = np.tile(frames[started, -self.frame_size :], self.history)
        self.allowed = self.next_masks(started, infos)
        if self.args.terminal_on_life_loss:
            self.lives[started] = [infos[row].get("lives", 0) for row in started]

    def step(self, chosen: Tensor) -> Step:
        actions = chosen.cpu().numpy().copy()
        for row, action in self.pending.items():
            actions[row] = action
        outcome = self.stop.during(self.vector.step, self.action_map.to_env(actions))
        returned_frames, rewards, terminated, truncated, returned_infos = outcome
        playing = ~self.idle  # in the other rows, this step was only a reset
        ended = playing & np.logical_or(terminated, truncated)
        ended_rows = ended.nonzero()[0].tolist()
        frames, infos, was_reset = self.before_resets(ended_rows, returned_frames, returned_infos)
        valid = playing
        self.pending = {}
        if any(infos):
            valid = self.follow_infos(infos, playing, ended, actions)

        newest = frames[:, -self.frame_size :]  # Atari's rows come with the earlier frames too
        stacks = pushed(self.observations, newest)
        raw_rewards = self.vector.raw_rewards
        new_timesteps = len(valid)
        if np.count_nonzero(valid) < len(valid):  # invalid rows keep their stacks, and get 0
            new_timesteps = int(np.count_nonzero(valid | ended))  # a discarded last step counts too
            stacks = np.where(valid[:, None], stacks, self.observations)
            rewards = np.where(valid, rewards, 0)
            raw_rewards = np.where(valid, raw_rewards, 0)
        first = self.lengths == 0
        self.count(valid, ended_rows, raw_rewards, infos)
        rewards = np.asarray(rewards).astype(np.float32)
        if not all_finite(rewards):
            raise RunError("Non-finite reward.")
        if self.args.bootstrap_timelimit:
            terminated = np.logical_and(ended, terminated)
        else:
            terminated = ended
        next_masks = self.allowed
        if self.args.action_masks:
            next_masks = self.next_masks(np.flatnonzero(valid & ~terminated), infos)
        if self.args.terminal_on_life_loss:  # the episode goes on: a reset would restart the game
            terminated = terminated | self.lose_lives(valid, infos)
        if self.args.clip_rewards:
            rewards = rewards.clip(-1, 1)
        step = Step(
            valid=valid,
            first=first,
            observations=self.observations,
            actions=actions,
            rewards=rewards,
            next_observations=stacks,
            terminated=terminated,
            ended=ended,
            infos=infos,
            masks=self.allowed,
            next_masks=next_masks,
        )

        self.observations = stacks
        self.allowed = next_masks
        self.idle |= ended
        if np.count_nonzero(was_reset):
            self.start_episodes(was_reset, returned_frames, returned_infos)
        self.timesteps += new_timesteps
        return step

    def before_resets(self, ended_rows: list[int], frames: np.ndarray, infos: list[dict]) -> tuple:
        """The frames and infos from before any same-step reset, and a mask of the rows reset."""
        was_reset = self.idle.copy()  # in next-step mode, this step was the reset of those rows
        if not (ended_rows and "final_obs" in infos[ended_rows[0]]):
            return frames, infos, was_reset
        frames, infos = frames.copy(), infos.copy()
        for row in ended_rows:
            was_reset[row] = True
            frames[row] = self.layout.flatten(infos[row]["final_obs"])
            infos[row] = infos[row].get("final_info", infos[row])
        return frames, infos, was_reset

    def follow_infos(
        self, infos: list[dict], playing: np.ndarray, ended: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """Mask the valid rows, record pending actions, and write action_taken into `actions`."""
        valid = playing.copy()
        for row in playing.nonzero()[0].tolist():
            if infos[row].get("discard_step"):
                valid[row] = False
                if not ended[row]:
                    self.pending[row] = actions[row]
            elif infos[row].get("action_taken") is not None:
                actions[row] = self.action_map.taken(infos[row]["action_taken"], actions[row])
        return valid

    def next_masks(self, rows: Any, infos: list[dict]) -> np.ndarray:
        allowed = self.allowed.copy()  # because the last Step refers to it
        if self.args.action_masks:
            for row in rows:
                allowed[row] = read_mask(infos[row].get("action_mask"), self.action_map.choices)
        return allowed

    def lose_lives(self, valid: np.ndarray, infos: list[dict]) -> np.ndarray:
        """Give a mask of the rows in which info["lives"] has dropped."""
        before = self.lives
        self.lives = np.where(valid, [info.get("lives", 0) for info in infos], before)
        return self.lives < before

    def count(self, valid: np.ndarray, ended_rows: list[int], raw: Any, infos: list[dict]) -> None:
        """Add a step to each row's episode, and note those that it finishes."""
        self.scores += raw
        self.lengths += valid
        self.finished = {}
        for row in ended_rows:
            if valid[row]:
                self.finished[row] = Episode(self.scores[row], self.lengths[row], infos[row])
            self.scores[row] = self.lengths[row] = 0

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.args.async_envs and error:  # a worker may be in mid-step or dead, and not answer
            for worker in self.vector.unwrapped.processes:
                worker.terminate()
            self.vector.unwrapped.closed = True
        self.vector.close()


# ---- A run ---------------------------------------------------------------------------------------

SOURCE = Path(__file__).read_bytes() if "__file__" in globals() else b""  # this script's text


class Enough(Exception):
    """on_evaluation has ended the run."""


class Run:
    """Does whatever falls due between steps: charts, checkpoints and evaluations."""

    def __init__(self, args: Args, envs: Environments, agent: Agent, experience: Any) -> None:
        self.args = args
        self.envs = envs
        self.agent = agent
        self.experience = experience
        name = f"{args.env_id}__{ALGORITHM}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.run_dir or args.resume or Path("runs", re.sub(r"[^\w-]", "-", name)))
        require_loadable(state_of(vars(agent)), "An Agent's state_dicts", "Give arrays as tensors.")
        self.optimizer_settings = optimizer_settings(agent)  # before any schedule changes them
        self.seconds = 0.0  # the training time before a resume
        if args.resume:
            self.seconds = restore(args, envs, agent, experience)
        elif args.init_from:
            inherit(args.init_from, envs, agent)
        envs.timesteps = self.saved_at = agent.timesteps
        envs.restart(iter(derive_seeds(args.num_envs, args.seed, TRAINING_ENVS, envs.timesteps)))
        self.checked_updates = agent.updates  # the count when the losses were last checked for NaN
        # When a save is due, by time.monotonic. The first is at once, to show that saving works.
        self.next_save = 0.0

    @contextmanager
    def guarded(self, on_evaluation: Any, make_eval_env: Any = None) -> Iterator[None]:
        """Locks the folder, catches signals, and saves the run unless it stops in mid-update."""
        args, envs = self.args, self.envs
        self.on_evaluation = on_evaluation
        if args.evaluate:
            raise RunError("To score a saved policy, call evaluate(args), not train(args).")
        if on_evaluation and not args.eval_episodes:
            raise RunError("on_evaluation needs eval_episodes of 1 or more.")
        with ExitStack() as stack, suppress(Enough):
            envs.stop.catch_signals(stack)
            self.eval_envs = self.open_eval_envs(make_eval_env, stack)
            stack.enter_context(claimed(self.dir, args.resume))
            self.results = read_json(self.dir / "results.json") if args.resume else {}
            past = self.results.get("evaluations", [])
            past = [scores for scores in past if scores["global_step"] <= envs.timesteps]
            self.evaluations = {scores["global_step"]: scores for scores in past}
            self.charts = Charts(self.dir, envs.timesteps, args, envs.vector.num_envs, stack)
            say("Settings:", *(f"{name}={value}" for name, value in settings_of(args).items()))
            self.started = time.perf_counter()
            try:
                yield
            except RunError as error:
                raise RunError(f"At timestep {self.agent.timesteps + 1:,}: {error}") from error
            finally:
                # These differ from a step until its `tick`, while an update may be half made.
                between_steps = self.agent.timesteps == envs.timesteps
                if between_steps and envs.timesteps > self.saved_at:
                    self.save()
                if self.saved_at:
                    say(f"Saved at timestep {self.saved_at:,}, in {self.dir}")
            if not self.agent.updates:
                say("warning: the budget ended before the first update, so nothing was learned.")
            # --auto-resume does not evaluate again a run that has finished and been scored.
            already_scored = self.results.get("eval", {}).get("deterministic")
            if args.eval_episodes and not (args.auto_resume and already_scored):
                self.evaluate()

    def open_eval_envs(self, make_eval_env: Any, stack: ExitStack) -> Environments:
        args = self.args
        held_out = args.eval_env_id or args.eval_env_kwargs
        if not (held_out or args.eval_frequency or args.capture_video):
            return self.envs  # a simulator may be slow to start, or start only once
        make = make_eval_env if args.eval_env_id else self.envs.make
        eval_envs = stack.enter_context(evaluation_envs(args, make))
        eval_envs.stop = self.envs.stop
        require_same_spaces(spaces_of(self.envs), eval_envs)
        return eval_envs

    def tick(self) -> None:
        args, agent = self.args, self.agent
        if agent.updates > self.checked_updates:
            self.checked_updates = agent.updates
            for name, value in agent.charts.items():
                if not math.isfinite(value):
                    raise RunError(f"Non-finite {name}. Lower the learning rate.")
        before, now = agent.timesteps, self.envs.timesteps
        agent.timesteps = now  # this marks the step as learned from, so that it may be saved
        self.charts.add_step(list(self.envs.finished.values()), agent.charts, now)
        if crossed(args.checkpoint_frequency, before, now) or time.monotonic() > self.next_save:
            self.save()
        if crossed(args.eval_frequency, before, now) and now < args.total_timesteps:
            self.evaluate()

    def save(self) -> None:
        started = time.monotonic()
        policy = self.policy()
        write_source(self.dir, self.saved_at)
        write_settings(self.dir, self.args, self.envs.vector.digest)
        rest = training_state(self.agent, self.experience) | {"optimizers": self.optimizer_settings}
        write_file(self.dir / "checkpoint.pt", policy | rest)
        self.publish(policy)
        self.saved_at = self.agent.timesteps
        # Save every 30 seconds, or less often if saving would take over 5% of the run's time.
        self.next_save = time.monotonic() + max(30, 20 * (time.monotonic() - started))

    def policy(self) -> dict[str, Any]:
        seconds = self.seconds + time.perf_counter() - self.started
        return policy_state(self.args, self.envs, self.agent) | {"train_seconds": seconds}

    def publish(self, policy: dict[str, Any]) -> None:
        """Write policy.pt, and the results.json that goes with it."""
        self.results = {name: policy[name] for name in ("global_step", "updates", "train_seconds")}
        self.results["eval"] = {"deterministic": [], "stochastic": []}
        self.results |= self.evaluations.get(policy["global_step"], {})
        if self.keeps_best():
            self.results["evaluations"] = list(self.evaluations.values())
        write_file(self.dir / "policy.pt", policy)
        write_json(self.dir / "results.json", self.results)

    def keeps_best(self) -> bool:
        return self.args.eval_frequency > 0 or (self.dir / "best").exists()

    def evaluate(self) -> None:
        step, policy = self.agent.timesteps, self.policy()
        started = time.perf_counter()
        scores = self.evaluations[step] = score(self.agent, self.eval_envs, self.dir / "videos")
        self.started += time.perf_counter() - started  # evaluating is not training
        if self.keeps_best():
            keep_if_best(self.dir / "best", self.envs, self.args, policy, scores)
        self.publish(policy)
        for mode, returns in scores["eval"].items():
            self.charts.add({f"eval/{mode}_return": np.mean(returns)}, step)
        for mode, rate in scores.get("success_rate", {}).items():
            self.charts.add({f"eval/{mode}_success_rate": rate}, step)
        if self.on_evaluation and self.on_evaluation(step, copy.deepcopy(scores["eval"])):
            raise Enough


def crossed(period: int, before: int, after: int) -> bool:
    return period > 0 and after // period > before // period


class Charts:
    """TensorBoard's events, their mirror in Weights & Biases, and the progress bar."""

    def __init__(
        self, folder: Path, step: int, args: Args, num_envs: int, stack: ExitStack
    ) -> None:
        writer = stack.enter_context(SummaryWriter(str(folder), purge_step=step + 1))
        self.writer: Any = writer.file_writer
        self.bar = stack.enter_context(tqdm(total=args.total_timesteps, initial=step, disable=None))
        self.mirror = wandb_run(folder, args, stack) if args.track else None
        self.num_envs = num_envs
        self.episodes: list[Episode] = []  # finished, but not yet charted
        stack.callback(self.catch_up)
        self.step = step
        self.last_step = step  # when the losses were last charted
        self.last_time = time.perf_counter()

    def add(self, points: dict[str, Any], step: int) -> None:
        # One event holds all the points. add_scalar would write an event for each, which is slow.
        values = [Summary.Value(tag=name, simple_value=float(x)) for name, x in points.items()]
        self.writer.add_summary(Summary(value=values), step)
        if self.mirror:
            self.mirror.log({"global_step": step} | points)

    def add_step(self, episodes: list[Episode], losses: dict[str, Tensor], step: int) -> None:
        self.step = step
        if self.num_envs > 8:  # with so many, charting every episode would slow the run
            self.episodes += episodes
        else:  # spread them over timesteps, as TensorBoard keeps only one point for a timestep
            for timestep, episode in enumerate(episodes, step - len(episodes) + 1):
                self.add_episodes([episode], timestep)
        if crossed(1000, self.last_step, step):
            speed = (step - self.last_step) / (time.perf_counter() - self.last_time)
            self.add(losses | {"charts/SPS": speed}, step)
            self.catch_up()
            self.last_step = step
            self.last_time = time.perf_counter()

    def catch_up(self) -> None:
        self.bar.update(self.step - self.bar.n)
        if self.episodes:
            self.add_episodes(self.episodes, self.step)
            self.episodes = []

    def add_episodes(self, episodes: list[Episode], step: int) -> None:
        points = episode_means(episodes)
        self.add(points, step)
        self.bar.set_postfix_str(f"return {points['charts/episodic_return']:.1f}", refresh=False)
        self.bar.update(self.step - self.bar.n)


def numbers_in(info: dict[str, Any]) -> dict[str, float]:
    numbers = {}
    for key, value in info.items():
        if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if isinstance(value, Real) and abs(float(value)) < 1e38:  # charts hold float32
            numbers[str(key)] = float(value)
    return numbers


def episode_means(episodes: list[Episode]) -> dict[str, float]:
    numbers: dict[str, list] = {
        "charts/episodic_return": [episode.score for episode in episodes],
        "charts/episodic_length": [episode.length for episode in episodes],
    }
    for episode in episodes:
        for key, value in numbers_in(episode.info).items():
            numbers.setdefault(f"info/{key}", []).append(value)
    return {name: math.fsum(values) / len(values) for name, values in numbers.items()}


def wandb_run(folder: Path, args: Args, stack: ExitStack) -> Any:
    """Use the caller's W&B run if one is open. Otherwise, start or resume this folder's."""
    wandb = import_module("wandb")
    if wandb.run is None:
        file = folder / "wandb-id"
        if not file.exists():
            file.write_text(os.urandom(16).hex())
        options = dict(name=folder.name, resume="allow", allow_val_change=True)
        wandb.init(id=file.read_text(), config=settings_of(args), **options)
        stack.callback(wandb.finish)
    return wandb.run


def say(*words: object) -> None:
    try:
        print(*words, flush=True)
    except OSError:  # the pipe is closed, as after `| head`, but the run must go on
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# ---- A run's folder ------------------------------------------------------------------------------

FORMAT = 4  # of policy.pt and checkpoint.pt


@contextmanager
def claimed(folder: Path, resumed: str | None) -> Iterator[None]:
    """Hold the folder's lock. A run that is resumed into another folder is copied there."""
    try:
        lock = filelock.FileLock(folder / ".lock", blocking=False).acquire()
    except filelock.Timeout as error:
        raise RunError(f"Another process is training in {folder}.") from error
    with lock:
        if not (resumed and folder.samefile(resumed)):
            if (folder / "checkpoint.pt").exists() or (folder / "policy.pt").exists():
                raise RunError(f"{folder} holds a run. Use --resume, or another --run-dir.")
            if resumed:
                copy_run(resumed, folder)
        yield


def copy_run(source: str, destination: Path) -> None:
    def skipped(parent: str, names: list[str]) -> list[str]:
        """The lock, the W&B id, and the destination itself if it is inside the source."""
        return [".lock", "wandb-id", *(x for x in names if destination.samefile(Path(parent, x)))]

    shutil.copytree(source, destination, ignore=skipped, dirs_exist_ok=True)


def write_source(folder: Path, since: int) -> None:
    """Save this script, if it is new to the folder. `since` is the timestep when it took over."""
    if SOURCE in [file.read_bytes() for file in folder.glob("script*.py")]:
        return
    if since == 0:
        write_file(folder / "script.py", SOURCE)
    else:
        say(f"warning: this script is not the one that made the run in {folder}.")
        write_file(folder / f"script-{since}.py", SOURCE)


def write_settings(folder: Path, args: Args, digest: str) -> None:
    # There may be several, as the environment's source may be edited between resumes.
    digests = read_json(folder / "args.json").get("env_digests", [])
    header = {
        "algorithm": ALGORITHM,
        "versions": {library.__name__: library.__version__ for library in (torch, gym, np)},
        "env_digests": sorted({*digests, digest}),
    }
    if args.evaluate:
        header["evaluate"] = args.evaluate
    write_json(folder / "args.json", header | settings_of(args))


def keep_if_best(folder: Path, envs: Environments, args: Args, policy: dict, scores: dict) -> None:
    best = read_json(folder / "results.json")
    mean = np.mean(scores["eval"]["deterministic"])
    if not best or mean > np.mean(best["eval"]["deterministic"]):
        write_settings(folder, args, envs.vector.digest)
        write_file(folder / "policy.pt", policy)
        write_json(folder / "results.json", scores)


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_json(path: Path, content: dict) -> None:
    write_file(path, json.dumps(content, indent=2, default=repr, skipkeys=True).encode())


def write_file(path: Path, content: bytes | dict) -> None:
    """Write beside `path` and then rename, so that a crash leaves the old file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    with draft.open("wb") as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def load_file(folder: Any, name: str) -> dict[str, Any]:
    path = Path(folder, name)
    try:  # a checkpoint is mapped, so that its replay is not in memory twice
        saved = torch.load(path, "cpu", weights_only=True, mmap=name == "checkpoint.pt")
        algorithm, version = saved["algorithm"], saved["format"]
    except Exception as error:
        raise RunError(f"{path} is missing or damaged. Give the folder of a run.") from error
    if algorithm != ALGORITHM:
        raise RunError(f"{path} is from {algorithm}.py. Open it with that.")
    if version > FORMAT:
        raise RunError(f"{path} is in format {version}, which needs a newer {algorithm}.py.")
    if version < (3 if name == "policy.pt" else FORMAT):  # a policy of format 3 still loads
        command = shlex.join(["onefile-rl-upgrade", str(folder)])
        raise RunError(f"{path} is in format {version}. To bring it up to date, run: {command}")
    return saved


# ---- What is saved, and how it is restored -------------------------------------------------------


def state_of(held: Any) -> Any:
    """What can be saved: state_dicts, tensors, arrays and numbers, in lists and dicts too.

    Anything else gives None.
    """
    if hasattr(held, "state_dict"):
        return held.state_dict()
    if isinstance(held, dict):
        return {key: state_of(item) for key, item in held.items() if type(key) in (str, int)}
    if type(held) in (list, tuple):
        return [state_of(item) for item in held]
    if isinstance(held, Tensor):
        return held.detach()
    if isinstance(held, np.ndarray):
        return torch.from_numpy(held.copy())
    if isinstance(held, np.generic):
        return held.item()
    return held if type(held) in (bool, int, float, str) else None


def restored(held: Any, state: Any) -> Any:
    """Put a state from `state_of` back into `held`, and return the restored object."""
    if hasattr(held, "load_state_dict"):
        held.load_state_dict(state)
    elif isinstance(held, dict):
        for key, item in state.items():
            held[key] = restored(held.get(key), item)
    elif type(held) in (list, tuple) and (is_network(held) or len(held) == len(state)):
        # zip refuses networks of another number. Any other list of another length is replaced.
        return type(held)(restored(item, saved) for item, saved in zip(held, state, strict=True))
    elif isinstance(held, Tensor) and held.requires_grad:  # in place, as an optimiser may hold it
        held.data.copy_(state)
    elif isinstance(held, Tensor):
        return state.to(held.device)
    elif isinstance(held, np.ndarray):
        return state.numpy()
    elif state is not None:
        return state
    return held


def is_network(part: Any) -> bool:
    if isinstance(part, dict):
        part = list(part.values())
    if isinstance(part, list | tuple):  # such as an ensemble
        return any(isinstance(item, nn.Module) for item in part)
    return isinstance(part, nn.Module | Tensor)


def is_finite(state: Any) -> bool:
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list):
        return all(map(is_finite, state))
    return not isinstance(state, Tensor) or bool(state.isfinite().all())


def policy_state(args: Args, envs: Environments, agent: Agent) -> dict[str, Any]:
    """What policy.pt holds."""
    parts = {name: state_of(part) for name, part in vars(agent).items() if is_network(part)}
    for name, state in parts.items():
        if not is_finite(state):
            raise RunError(f"Non-finite weights in the {name}. The last checkpoint is kept.")
    return {
        "format": FORMAT,
        "algorithm": ALGORITHM,
        "args": settings_of(args),
        "spaces": spaces_of(envs),
        "parts": parts,
        "global_step": agent.timesteps,
        "updates": agent.updates,
    }


def training_state(agent: Agent, experience: Any) -> dict[str, Any]:
    """What checkpoint.pt holds, in addition to the policy."""
    others = {name: part for name, part in vars(agent).items() if not is_network(part)}
    del others["charts"]
    return {
        "others": state_of(others),
        "experience": experience.state_dict(),
        "random": rng_states(agent.device),
    }


def optimizer_settings(agent: Agent) -> dict[str, str]:
    """Each optimiser's settings as text. A resume compares them, to see if a flag changed."""
    held = vars(agent).items()
    return {name: repr(part) for name, part in held if isinstance(part, torch.optim.Optimizer)}


def restore(args: Args, envs: Environments, agent: Agent, experience: Any) -> float:
    """Carry on from a checkpoint, and give the seconds trained so far."""
    saved = load_file(args.resume, "checkpoint.pt")
    require_same_run(args, saved["args"], saved["global_step"])
    require_same_spaces(saved["spaces"], envs)
    # Copied, so that no tensor keeps the memory-mapped checkpoint open.
    states = copy.deepcopy(saved["parts"] | saved["others"])
    for name, settings in optimizer_settings(agent).items():
        if name in states and saved["optimizers"].get(name) != settings:  # a new flag wins
            states[name]["param_groups"] = getattr(agent, name).state_dict()["param_groups"]
    load_states(agent, states)
    experience.load_state_dict(saved["experience"])
    if args.seed == saved["args"]["seed"]:
        set_rng_states(saved["random"], agent.device)
    return saved["train_seconds"]


def inherit(folder: str, envs: Environments, agent: Agent) -> None:
    """Start from a saved policy's networks."""
    saved = load_file(folder, "policy.pt")
    require_same_spaces(saved["spaces"], envs)
    load_states(agent, saved["parts"])
    agent.explore_anew()


def load_states(agent: Agent, states: dict[str, Any]) -> None:
    for name, part in vars(agent).items():
        if name not in states:
            if isinstance(part, nn.Module) and list(part.parameters()):
                say(f"warning: the run has no {name}, which is untrained.")
            continue
        state = states[name]
        try:
            if isinstance(part, nn.Module):
                for key, own in part.state_dict().items():
                    if "normalizers" in key:  # format 3 files may hold one value for each channel
                        state[key] = state[key].expand_as(own)
            setattr(agent, name, restored(part, state))
        except (KeyError, RuntimeError, ValueError) as error:
            cause = "Has a flag or an edit changed it?"
            raise RunError(f"The saved {name} does not fit this script's. {cause}") from error


def require_same_run(args: Args, saved: dict[str, Any], timesteps: int) -> None:
    for name in FIXED_ON_RESUME:
        if name in saved and not np.array_equal(getattr(args, name), saved[name]):
            raise RunError(f"{flag_of(name)} cannot change: the run is built on {saved[name]}.")
    # A finished run may be a few timesteps past its budget, so the same budget is still allowed.
    if args.total_timesteps < min(timesteps, saved["total_timesteps"]):
        raise RunError(f"--total-timesteps counts from the start, and {timesteps:,} are done.")


def spaces_of(envs: Environments) -> list[tuple]:
    return [describe_space(envs.layout.space), describe_space(envs.action_map.space)]


def require_same_spaces(described: list[tuple], envs: Environments) -> None:
    """The bounds of the observations may change, but those of the actions may not."""
    old = [build_space(description) for description in described]
    new = [envs.layout.space, envs.action_map.space]
    same_structure = list(map(outline, old)) == list(map(outline, new))
    same_actions = old[1] == new[1]
    if not (same_structure and same_actions):
        raise RunError(f"The run's spaces are {old},\nand this environment's are {new}.")


def outline(space: gym.Space) -> Any:
    """A space's structure, for comparing. Unlike ==, it depends on the order of a Dict's keys."""
    if isinstance(space, spaces.Dict):
        return [(key, outline(part)) for key, part in space.items()]
    if isinstance(space, spaces.Tuple):
        return [outline(part) for part in space]
    if isinstance(space, spaces.Box):  # its bounds are left out
        return space.shape, space.dtype in (np.uint8, bool)
    return describe_space(space)


def rng_states(device: torch.device) -> dict[str, Any]:
    kind, key, *position = np.random.get_state()
    states = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    states["numpy"] = (kind, np.asarray(key).tolist(), *position)
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_rng_states(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"].clone())
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type].clone(), device)


def describe_space(space: Any) -> tuple[str, Any]:
    """A space as plain data, so that a policy loads with no pickle and no environment."""
    # The space may be of a user's subclass, so find the gymnasium class that it derives from.
    kind = next(x.__name__ for x in type(space).__mro__ if x.__module__.startswith("gymnasium."))
    if kind == "Dict":
        return kind, [(key, describe_space(part)) for key, part in space.items()]
    if kind in ("Tuple", "OneOf"):
        return kind, [describe_space(part) for part in space.spaces]
    if kind == "Text":
        return kind, {"max_length": space.max_length, "charset": "".join(space.character_list)}
    names = [name for name in ("low", "high", "n", "nvec", "start") if hasattr(space, name)]
    values = {name: np.asarray(getattr(space, name)).tolist() for name in names}
    if kind != "MultiBinary":
        values["dtype"] = space.dtype.name
    return kind, values


def build_space(description: tuple[str, Any]) -> gym.Space:
    kind, values = description
    if kind == "Dict":
        return spaces.Dict([(key, build_space(part)) for key, part in values])
    if kind in ("Tuple", "OneOf"):
        return getattr(spaces, kind)([build_space(part) for part in values])
    if kind == "Box":
        low, high = np.array([values["low"], values["high"]], values["dtype"])
        return spaces.Box(low, high, low.shape, values["dtype"])
    return getattr(spaces, kind)(**values)


# ---- Trained policies, and their evaluation ------------------------------------------------------


def first_states(agent: Agent, count: int) -> Tensor:
    """What an agent remembers where an episode starts. With no memory, each row is empty."""
    return torch.zeros(count, getattr(agent, "state_size", 0), device=agent.device)


def act(agent: Any, observations: Tensor, masks: Any, states: Tensor, deterministic: bool) -> tuple:
    """Give the actions and next states. An agent that has a `state_size` has a memory."""
    if hasattr(agent, "state_size"):
        return agent.act(observations, states, deterministic, masks)
    return agent.act(observations, deterministic, masks), states


class Policy:
    """A trained policy: the environment's own observation in, its own action out."""

    def __init__(self, agent: Agent, layout: Layout, action_map: ActionMap) -> None:
        self.agent = agent
        self.layout = layout
        self.action_map = action_map
        self.batch_space = vector.utils.batch_space(action_map.space, 1)
        self.reset()

    def reset(self) -> None:
        """An episode starts: forget all that came before."""
        self.stack: np.ndarray | None = None
        self.states = first_states(self.agent, 1)

    def __call__(
        self, observation: Any, deterministic: bool = True, action_mask: Any = None
    ) -> Any:
        masks = None
        if action_mask is not None or self.agent.args.action_masks:
            mask = read_mask(action_mask, self.action_map.choices)
            masks = torch.from_numpy(mask[None]).to(self.agent.device)
        frame = self.layout.flatten(observation)[None]
        if self.stack is None:
            self.stack = np.tile(frame, self.layout.stack)
        self.stack = pushed(self.stack, frame)
        observations = torch.from_numpy(self.stack).to(self.agent.device)
        actions, self.states = act(self.agent, observations, masks, self.states, deterministic)
        batch = self.action_map.to_env(actions.numpy(force=True))
        (action,) = vector.utils.iterate(self.batch_space, batch)
        if isinstance(self.action_map.space, spaces.Discrete):
            return int(action)
        return action


def load_policy(run_dir: str | Path, device: str = "cpu") -> Policy:
    """The policy saved in a run folder, finished or not. It needs only policy.pt."""
    saved = load_file(os.path.expanduser(run_dir), "policy.pt")
    args = Args()
    vars(args).update(saved["args"], device=device)  # this also sets an Args subclass's fields
    observation_space, action_space = map(build_space, saved["spaces"])
    layout, action_map = Layout(observation_space, args), ActionMap(action_space)
    with torch.random.fork_rng(devices=[]):  # making networks draws random numbers
        agent = Agent(args, layout, action_map)
    load_states(agent, saved["parts"])
    agent.timesteps = saved["global_step"]
    return Policy(agent, layout, action_map)


def evaluation_envs(args: Args, make: Callable | None) -> Environments:
    """One more environment, for evaluation alone."""
    if args.capture_video and not find_spec("imageio_ffmpeg"):
        raise RunError("--capture-video needs the video extra: pip install imageio[ffmpeg]")
    args = copy.copy(args)  # `replace` would merge in the kwargs of a saved run again
    vars(args).update(evaluation_task(vars(args)), num_envs=1, async_envs=False)
    envs = Environments(args, make, args.capture_video)
    if args.capture_video and not envs.vector.render_mode:
        envs.vector.close()
        raise RunError("--capture-video needs a task that renders.")
    return envs


def evaluate(args: Args, make_env: Callable | None = None) -> dict[str, list[float]]:
    """Play the policy saved in `args.evaluate` both ways, print a report, and give the returns."""
    args = prepare(args, make_env)
    folder = args.evaluate or ""
    with evaluation_envs(args, make_env) as envs:
        require_same_spaces(load_file(folder, "policy.pt")["spaces"], envs)
        policy = load_policy(folder, args.device)
        if policy.layout.stack != args.frame_stack:
            raise RunError(f"--frame-stack cannot change: the policy has {policy.layout.stack}.")
        videos = Path(args.run_dir or folder, "videos", f"evaluated-{datetime.now():%Y%m%d-%H%M%S}")
        results = score(policy.agent, envs, videos)
    if args.run_dir and not Path(args.run_dir, "policy.pt").exists():  # never overwrite a run
        Path(args.run_dir, "args.json").unlink(missing_ok=True)  # left by an earlier evaluation
        write_settings(Path(args.run_dir), args, envs.vector.digest)
        write_json(Path(args.run_dir, "results.json"), results)
    return results["eval"]


def score(agent: Agent, envs: Environments, videos: Path) -> dict[str, Any]:
    results: dict[str, Any] = {"global_step": agent.timesteps, "eval": {}}
    for mode in ("deterministic", "stochastic"):
        video = videos / f"{agent.timesteps}-{mode}.mp4"
        with evaluation_rng(envs.args.seed, agent.device), video_writer(envs, video) as film:
            episodes = play(agent, envs, mode == "deterministic", film)
        returns = results["eval"][mode] = [float(episode.score) for episode in episodes]
        report = f"{mode} return {np.mean(returns):.2f} ± {np.std(returns):.2f}"
        if measures := measures_of(episodes):
            results.setdefault("measures", {})[mode] = measures
        if any("is_success" in episode.info for episode in episodes):
            rate = float(np.mean([bool(episode.info.get("is_success")) for episode in episodes]))
            results.setdefault("success_rate", {})[mode] = rate
            report += f", success {rate:.0%}"
        longest = max(episode.length for episode in episodes)
        if not envs.vector.time_limit and longest >= envs.args.eval_max_steps:
            report += ", with some cut at --eval-max-steps"
        say(f"After {agent.timesteps:,} timesteps, over {len(episodes)} episodes: {report}")
    return results


@contextmanager
def evaluation_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Every evaluation draws the same random numbers, and leaves training's alone."""
    states = rng_states(device)
    seed_process(seed, EVALUATION)
    try:
        yield
    finally:
        set_rng_states(states, device)


def video_writer(envs: Environments, file: Path) -> AbstractContextManager:
    if not envs.args.capture_video:
        return nullcontext()
    file.parent.mkdir(parents=True, exist_ok=True)
    fps = envs.vector.metadata.get("render_fps") or 30
    return import_module("imageio").get_writer(file, fps=fps)


def measures_of(episodes: list[Episode]) -> dict[str, Any]:
    """For each number in `info`: each episode's sum of it, and its value at the last step."""
    measures = {}
    for key in sorted({key for episode in episodes for key in episode.sums}):
        measures[key] = {
            "sum": [episode.sums.get(key, 0.0) for episode in episodes],
            "last": [numbers_in(episode.info).get(key) for episode in episodes],
        }
    return measures


def play(agent: Agent, envs: Environments, deterministic: bool, film: Any) -> list[Episode]:
    """Play --eval-episodes episodes.

    With parallel environments, it scores the first episodes to start. Taking the first to finish
    would favour short ones.
    """
    wanted = envs.args.eval_episodes
    limit = envs.vector.time_limit or envs.args.eval_max_steps
    envs.restart(iter(derive_seeds(wanted, envs.args.seed, EVALUATION_ENVS)))
    states = first_states(agent, envs.vector.num_envs)
    episodes: list[Episode] = []
    watched: dict[int, Any] = {}  # the rows whose episodes will be scored, with their sums
    lost = 0  # episodes that ended in a discard_step, and so are played again
    while len(episodes) < wanted:
        observations = envs.observe()
        for row in np.flatnonzero((envs.lengths == 0) & ~envs.idle).tolist():
            if len(episodes) + len(watched) < wanted:
                watched.setdefault(row, Counter())
        if film:
            frame = np.asarray(envs.vector.render()[0])  # if it is floats from 0 to 1, scale it up
            film.append_data(np.uint8(frame * (255 if frame.max() <= 1 else 1)))
        states = states.masked_fill(envs.starts, 0)  # a new episode remembers nothing
        actions, next_states = act(agent, observations, envs.masks, states, deterministic)
        step = envs.step(actions)
        states[step.valid] = next_states[step.valid]
        for row, sums in sorted(watched.items()):
            if step.valid[row]:
                sums.update(numbers_in(step.infos[row]))
            if row in envs.finished:
                ended = envs.finished[row]
                episodes.append(Episode(ended.score, ended.length, ended.info, sums))
                del watched[row]
            elif envs.lengths[row] >= limit:
                episodes.append(Episode(envs.scores[row], limit, step.infos[row], sums))
                del watched[row]
            elif step.ended[row]:
                lost += 1
                del watched[row]
        if lost > 100 * wanted:
            raise RunError("Nearly every episode ends in a discard_step, so none can be scored.")
        if not watched and envs.lengths.max() >= limit:  # reset the episodes that were cut
            envs.restart(envs.seeds)  # an iterator, of the seeds still unused
    return episodes


# ---- The command line ----------------------------------------------------------------------------


def parse_command_line() -> Args:
    """Give Args only the flags that were typed, so that a preset can set the others."""

    def typed_as(metavar: str, parse: Callable[[str], Any]) -> Any:
        return constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar=metavar,
            instance_from_str=lambda words: parse(words[0]),
            is_instance=lambda value: True,
            str_from_instance=lambda value: [str(value)],
        )

    def whole_number(word: str) -> int:
        number = float(word) if "e" in word.lower() else int(word)  # as in 1e6
        if number % 1 != 0:
            raise ValueError(f"{word} is not a whole number")
        return int(number)

    parsers = {int: typed_as("INT", whole_number), dict[str, Any]: typed_as("JSON", json.loads)}
    registry = constructors.ConstructorRegistry()
    registry.primitive_rule(lambda setting: parsers.get(setting.type))
    parsed = vars(cli(Args, registry=registry))
    typed = {word.partition("=")[0].replace("_", "-") for word in sys.argv}
    given = {}
    for name, value in parsed.items():
        if flag_of(name) in typed or flag_of(f"no_{name}") in typed:
            given[name] = value
    return Args(**given)


def main() -> None:
    # On Windows, piped output is in cp1252, which cannot encode the γ in --help.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parse_command_line()
        if args.evaluate:
            evaluate(args)
        else:
            train(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except RunError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
