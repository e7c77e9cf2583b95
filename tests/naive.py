"""Each algorithm's update, written from its paper with stock torch and none of the scripts' code.

A network is a dict of weights, copied from an agent's and under the same names. Noise is drawn in
the agent's order, so one seed gives both the same.
"""

import math

import numpy as np
import torch
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution


def weights_of(part):
    """A network's weights by name, or a lone weight."""
    return dict(part.named_parameters()) if isinstance(part, torch.nn.Module) else {"": part}


def copy_weights(part):
    return {name: x.detach().clone().requires_grad_() for name, x in weights_of(part).items()}


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def standardized(weights, name, x, axis, eps=1e-5):
    """Layer norm along the last axis, or batch norm in training along the first."""
    x = x - x.mean(axis, keepdim=True)
    x = x / ((x**2).mean(axis, keepdim=True) + eps).sqrt()
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def mlp(weights, prefix, x, activation, first=0):
    """Two hidden layers, numbered as nn.Sequential numbers them."""
    x = activation(linear(weights, f"{prefix}{first}", x))
    x = activation(linear(weights, f"{prefix}{first + 2}", x))
    return linear(weights, f"{prefix}{first + 4}", x)


def descend(optimizer, loss, max_norm=math.inf):
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()


def anneal(optimizer, args, progress):
    share = 1 - progress if args.anneal_lr else 1
    optimizer.param_groups[0]["lr"] = share * args.learning_rate


@torch.no_grad()
def follow(target, online, tau):
    for name in target:
        target[name] = tau * online[name] + (1 - tau) * target[name]


def huber(errors, delta):
    return torch.where(errors.abs() <= delta, errors**2 / 2, delta * (errors.abs() - delta / 2))


def best_allowed(qs, mask):
    return max((a for a in range(len(qs)) if mask is None or mask[a]), key=lambda a: qs[a])


class DQN:
    NETWORKS = ("online", "target")

    def __init__(self, args, agent):
        self.args = args
        self.online, self.target = copy_weights(agent.online), copy_weights(agent.target)
        options = dict(eps=args.adam_eps, weight_decay=args.weight_decay)
        self.adam = torch.optim.AdamW(self.online.values(), args.learning_rate, **options)

    def head(self, weights, names, observation):
        first, second, norm, last = names
        hidden = linear(weights, second, linear(weights, first, observation).relu())
        if self.args.layer_norm:
            hidden = standardized(weights, norm, hidden, -1)
        return linear(weights, last, hidden.relu())

    def qs(self, weights, observation):
        return self.head(weights, (1, 3, 4, 6 if self.args.layer_norm else 5), observation)

    def loss(self, observation, action, reward, discount, after, mask=None):
        best = best_allowed(self.qs(self.online if self.args.double else self.target, after), mask)
        target = reward + discount * self.qs(self.target, after)[best].detach()
        return huber(target - self.qs(self.online, observation)[action], self.args.huber_delta)

    def learn(self, *batch):
        losses = [self.loss(*transition) for transition in zip(*batch, strict=True)]
        descend(self.adam, sum(losses) / len(losses), self.args.max_grad_norm)


class Rainbow(DQN):
    NOISY_LAYERS = ("advantage.hidden", "advantage.output", "value.hidden", "value.output")

    def __init__(self, args, agent):
        super().__init__(args, agent)
        self.gap = (args.v_max - args.v_min) / (args.n_atoms - 1)
        self.atoms = args.v_min + self.gap * torch.arange(args.n_atoms)
        self.noise_sizes = {
            (layer, side): size
            for layer in self.NOISY_LAYERS[: 4 if args.dueling else 2]
            for side, size in zip(
                ("in", "out"), self.online[f"{layer}.weight"].T.shape, strict=True
            )
        }

    def perturbed(self, weights):
        """The plain network that one draw of factorised noise makes."""
        if not self.args.noisy:
            return weights
        normal = torch.randn(sum(self.noise_sizes.values()))
        noise = normal.sign() * normal.abs().sqrt()
        pieces = noise.split(list(self.noise_sizes.values()))
        pieces, plain = dict(zip(self.noise_sizes, pieces, strict=True)), dict(weights)
        for layer in {layer for layer, _ in pieces}:
            matrix = torch.outer(pieces[layer, "out"], pieces[layer, "in"])
            for name, draw in (f"{layer}.weight", matrix), (f"{layer}.bias", pieces[layer, "out"]):
                plain[name] = weights[name] + weights[f"{name}_std"] * draw
        return plain

    def stream(self, weights, name, observation):
        layers = ("torso.1", f"{name}.hidden", f"{name}.norm", f"{name}.output")
        return self.head(weights, layers, observation)

    def outputs(self, weights, observation):  # [A, Z] probabilities, or [A] values
        outputs = self.stream(weights, "advantage", observation)
        outputs = outputs.view(-1, len(self.atoms) if self.args.distributional else 1)
        if self.args.dueling:
            outputs = self.stream(weights, "value", observation) + outputs - outputs.mean(0)
        return outputs.softmax(1) if self.args.distributional else outputs[:, 0]

    def qs(self, weights, observation):
        outputs = self.outputs(weights, observation)
        return (outputs * self.atoms).sum(1) if self.args.distributional else outputs

    def project(self, reward, discount, probabilities):
        """Each shifted atom gives its mass to the atoms within one gap, the nearer the more."""
        masses = [0.0] * len(self.atoms)
        for atom, probability in zip(self.atoms.tolist(), probabilities.tolist(), strict=True):
            shifted = min(max(reward + discount * atom, self.args.v_min), self.args.v_max)
            for i, other in enumerate(self.atoms.tolist()):
                masses[i] += probability * max(0, 1 - abs(shifted - other) / self.gap)
        return torch.tensor(masses)

    def loss(self, observation, action, reward, discount, after, weight, mask=None):
        online, target, chooser = self.draws
        best = best_allowed(self.qs(chooser if self.args.double else target, after), mask)
        now, then = self.outputs(online, observation)[action], self.outputs(target, after)[best]
        if self.args.distributional:
            return -weight * (self.project(reward.item(), discount.item(), then) * now.log()).sum()
        return weight * huber(reward + discount * then.detach() - now, self.args.huber_delta)

    def learn(self, *batch):
        target = self.perturbed(self.target)
        chooser = self.perturbed(self.online) if self.args.double else None
        self.draws = self.perturbed(self.online), target, chooser
        super().learn(*batch)


class SAC:
    NETWORKS = ("actor", "critics", "target_critics", "log_alpha")

    def __init__(self, args, agent):
        self.args, self.actor = args, copy_weights(agent.actor)
        self.critics = copy_weights(agent.critics)
        self.target_critics = copy_weights(agent.target_critics)
        self.log_alpha = {"": torch.tensor(math.log(args.alpha), requires_grad=True)}
        betas = (args.adam_beta1, 0.999)
        self.actor_adam = torch.optim.Adam(self.actor.values(), args.policy_lr, betas)
        self.critic_adam = torch.optim.Adam(self.critics.values(), args.q_lr, betas)
        self.temperature_adam = torch.optim.Adam(self.log_alpha.values(), args.q_lr, betas)

    def sample(self, observations, noise):
        mean, log_std = mlp(self.actor, "", observations, torch.relu, first=1).chunk(2, 1)
        gaussian, tanh = Normal(mean, log_std.clamp(-20, 2).exp()), TanhTransform(cache_size=1)
        actions = tanh(gaussian.loc + gaussian.scale * noise)
        return actions, TransformedDistribution(gaussian, tanh).log_prob(actions).sum(1)

    def qs(self, weights, observations, actions):
        inputs = torch.cat([observations, actions], 1)
        return [mlp(weights, f"twins.{i}.", inputs, torch.relu)[:, 0] for i in range(2)]

    def soft_values(self, critics, observations, noise):
        actions, log_probs = self.sample(observations, noise)
        alpha = self.log_alpha[""].exp().item()
        return torch.min(*self.qs(critics, observations, actions)) - alpha * log_probs, log_probs

    def qs_and_next_values(self, observations, actions, after, noise):
        next_values, _ = self.soft_values(self.target_critics, after, noise)
        return self.qs(self.critics, observations, actions), next_values

    def learn(self, observations, actions, rewards, discounts, after):
        noise = [torch.randn_like(actions) for _ in range(2)]
        qs, next_values = self.qs_and_next_values(observations, actions, after, noise[0])
        targets = rewards + discounts * next_values.detach()
        descend(self.critic_adam, sum(((q - targets) ** 2 / 2).mean() for q in qs))

        values, log_probs = self.soft_values(self.critics, observations, noise[1])
        descend(self.actor_adam, -values.mean())

        if self.args.autotune:
            alpha = self.log_alpha[""].exp()
            target_entropy = self.args.entropy_per_dimension * actions.shape[1]
            descend(self.temperature_adam, (-alpha * (log_probs.detach() + target_entropy)).mean())
        if not self.args.crossq:
            follow(self.target_critics, self.critics, self.args.tau)


class CrossQ(SAC):
    """The critics learn on both halves' statistics, and guide the actor on the running ones."""

    def __init__(self, args, agent):
        super().__init__(args, agent)
        self.running = {}  # each norm's mean and variance

    def norm(self, name, x, learning):
        mean, variance = self.running.get(name, (0, 1))
        if learning:
            seen = x.detach()
            self.running[name] = (
                0.99 * mean + 0.01 * seen.mean(0),
                0.99 * variance + 0.01 * seen.var(0),
            )
            return standardized(self.critics, name, x, 0, 1e-3)
        x = (x - mean) / (variance + 1e-3).sqrt()
        return x * self.critics[f"{name}.weight"] + self.critics[f"{name}.bias"]

    def qs(self, weights, observations, actions, learning=False):
        def critic(prefix):
            x = torch.cat([observations, actions], 1)
            for i in (0, 3):
                x = self.norm(
                    f"{prefix}{i + 2}", linear(weights, f"{prefix}{i}", x).relu(), learning
                )
            return linear(weights, f"{prefix}6", x)[:, 0]

        return [critic(f"twins.{i}.") for i in range(2)]

    def qs_and_next_values(self, observations, actions, after, noise):
        next_actions, log_probs = (x.detach() for x in self.sample(after, noise))
        both = torch.cat([after, observations]), torch.cat([next_actions, actions])
        qs, half = self.qs(self.critics, *both, learning=True), len(after)
        alpha = self.log_alpha[""].exp().item()
        return [q[half:] for q in qs], torch.min(*qs)[:half] - alpha * log_probs


class Moments:
    """Of batches that were measured in turn, the nth of which weighs n (n + 1) (n + 2)."""

    def __init__(self):
        self.batches, self.mean, self.std = [], 0.0, 1.0

    def add(self, mean, variance):
        self.batches.append((mean, variance))
        weights = [n * (n + 1) * (n + 2) for n in range(1, len(self.batches) + 1)]
        parts = [(w / sum(weights), *x) for w, x in zip(weights, self.batches, strict=True)]
        self.mean = sum(share * m for share, m, _ in parts)
        self.std = sum(share * (v + (m - self.mean) ** 2) for share, m, v in parts) ** 0.5


def without_extremes(values):
    ordered = values.sort(0).values
    return values.clamp(ordered[1], ordered[-2])


class PPO:
    NETWORKS = ("actor", "critic", "log_std")
    READERS = (("actor", 0), ("critic", 0))  # the layers that read observations
    LEAST_STD = 0

    def __init__(self, args, agent):
        self.args = args
        networks = {name: copy_weights(getattr(agent, name)) for name in self.NETWORKS}
        vars(self).update(networks)
        weights = [x for network in networks.values() for x in network.values()]
        self.adam = torch.optim.Adam(weights, args.learning_rate, eps=1e-5)
        self.inputs, self.outputs, self.history = Moments(), Moments(), []
        self.clip, self.gamma = args.clip_coef, args.gamma

    def means(self, observations):
        return mlp(self.actor, "", observations, torch.tanh)

    def policy(self, observations):
        return Normal(self.means(observations), self.log_std[""].exp())

    def log_probs(self, observations, actions):
        return self.policy(observations).log_prob(actions).sum(1)

    def entropies(self, observations):
        return self.policy(observations).entropy().sum(1)

    def values(self, observations):
        return mlp(self.critic, "", observations, torch.tanh)[:, 0]

    def next_values(self, after):
        return self.values(after)

    def learn(self, advantages, observations, actions, old_log_probs, returns, *masks):
        args = self.args
        ratios = (self.log_probs(observations, actions, *masks) - old_log_probs).exp()
        clipped = ratios.clamp(1 - self.clip, 1 + self.clip)
        objective = (
            torch.min(ratios * advantages, clipped * advantages)
            - args.vf_coef * (self.values(observations) - returns) ** 2
            + args.ent_coef * self.entropies(observations, *masks)
        )
        descend(self.adam, -objective.mean(), args.max_grad_norm)

    def normalized(self, observations):
        if not self.args.norm_obs:
            return observations
        z = (observations - self.inputs.mean) / self.inputs.std
        if self.args.clip_obs:
            return z.clamp(-self.args.clip_obs, self.args.clip_obs)
        return torch.where(z.abs() <= 5, z, z.sign() * (5 + (z.abs() - 4).log()))

    @torch.no_grad()
    def measure_observations(self, raw):
        """After the first time, both networks go on giving what they did."""
        old_mean, old_std, kept = self.inputs.mean, self.inputs.std, without_extremes(raw)
        self.inputs.add(kept.mean(0), kept.var(0, correction=0))
        if len(self.inputs.batches) > 1:
            for network, layer in self.READERS:
                weight, bias = (getattr(self, network)[f"{layer}.{x}"] for x in ("weight", "bias"))
                bias += weight @ ((self.inputs.mean - old_mean) / old_std)
                weight *= self.inputs.std / old_std

    @torch.no_grad()
    def scaled(self, rewards, terminated):
        """Less what a constant value would explain, and in units of the returns' spread."""
        self.history.append(torch.stack([rewards, self.gamma * ~terminated]))
        seen, discounts = torch.cat(self.history, 1)
        discounts = self.gamma * (discounts > 0)
        seen = without_extremes(seen / (1 - discounts)) * (1 - discounts)
        mean, old_mean, old_std = (
            seen.sum() / (1 - discounts).sum(),
            self.outputs.mean,
            self.outputs.std,
        )
        errors = seen + discounts * mean - mean
        self.outputs.add(mean, errors.square().sum() / (1 - discounts**2).sum())
        mean, std = self.outputs.mean, self.outputs.std
        if len(self.history) > 1:
            self.critic["4.weight"] *= old_std / std
            self.critic["4.bias"].copy_((self.critic["4.bias"] * old_std + old_mean - mean) / std)
        return (rewards + self.gamma * ~terminated * mean - mean) / std

    @torch.no_grad()
    def estimate(self, observations, rewards, after, terminated, ended):
        """Advantages, each a sum of δs to its episode's end, and the critic's targets."""
        gamma, values = self.gamma, self.values(observations)
        deltas = rewards + torch.where(terminated, 0, gamma * self.next_values(after)) - values
        advantages = torch.zeros_like(deltas)
        for start in range(len(deltas)):
            for t in range(start, len(deltas)):
                advantages[start] += (gamma * self.args.gae_lambda) ** (t - start) * deltas[t]
                if ended[t]:
                    break
        return advantages, values + advantages

    def update(self, raw, actions, rewards, after, terminated, ended, progress, *masks):
        """One environment's rollout, as one minibatch."""
        args = self.args
        anneal(self.adam, args, progress)
        whole = -1 / math.log(args.gamma)  # timesteps in which a reward's weight falls to 1 / e
        first = whole * getattr(args, "initial_horizon", 1)
        lifetime = len(raw) / int(sum(terminated)) if any(terminated) else math.inf
        by_budget = np.interp(progress, [0, 0.2], [first, whole])
        self.gamma = math.exp(-1 / max(by_budget, np.interp(lifetime, [0, 1000], [first, whole])))
        observations, after = self.normalized(raw), self.normalized(after)
        rewards = self.scaled(rewards, terminated) if args.norm_reward else rewards
        old_log_probs = self.log_probs(observations, actions, *masks).detach()
        for epoch in range(args.update_epochs):
            if epoch == 0 or getattr(args, "recompute_advantages", False):
                advantages, returns = self.estimate(observations, rewards, after, terminated, ended)
                if args.norm_adv:
                    least_std = self.LEAST_STD if args.norm_reward else 0
                    advantages = (advantages - advantages.mean()) / max(advantages.std(), least_std)
            self.learn(advantages, observations, actions, old_log_probs, returns, *masks)
        if args.norm_obs:
            self.measure_observations(raw)


class DiscretePPO(PPO):
    NETWORKS = ("actor", "critic")
    CHOICES = (4, 2, 3)
    LEAST_STD = 0.1

    def logits(self, observations):
        return mlp(self.actor, "", observations, torch.tanh)

    def parts(self, observations, masks):
        """For each row and part, the allowed choices and a distribution over those alone."""
        logits = self.logits(observations)
        masks = torch.ones_like(logits, dtype=torch.bool) if masks is None else masks
        for row, mask in zip(logits, masks, strict=True):
            pairs = zip(row.split(self.CHOICES), mask.split(self.CHOICES), strict=True)
            yield [(m.nonzero()[:, 0].tolist(), Categorical(logits=x[m])) for x, m in pairs]

    def log_probs(self, observations, actions, masks=None):
        rows = []
        for parts, action in zip(self.parts(observations, masks), actions.tolist(), strict=True):
            pairs = zip(parts, action, strict=True)
            rows.append(sum(pi.logits[allowed.index(a)] for (allowed, pi), a in pairs))
        return torch.stack(rows)

    def entropies(self, observations, masks=None):
        rows = self.parts(observations, masks)
        return torch.stack([sum(pi.entropy() for _, pi in parts) for parts in rows])

    def update(self, raw, actions, rewards, after, terminated, ended, progress, *masks):
        self.clip = self.args.clip_coef * (1 - progress if self.args.anneal_clip else 1)
        super().update(raw, actions, rewards, after, terminated, ended, progress, *masks)


class RecurrentPPO(DiscretePPO):
    """An action is a few numbers and then CHOICES. Both networks read an LSTM."""

    NETWORKS = ("features", "lstm", "actor", "critic", "log_std")
    READERS = (("features", 1),)

    def __init__(self, args, agent):
        super().__init__(args, agent)
        self.state = self.blank = torch.zeros(2, args.memory_size)
        self.numbers = len(self.log_std[""])

    def step(self, observation, state):
        (h, c), lstm = state, self.lstm
        x = linear(self.features, 1, observation).tanh()
        gates = lstm["weight_ih_l0"] @ x + lstm["bias_ih_l0"]
        gates = gates + lstm["weight_hh_l0"] @ h + lstm["bias_hh_l0"]
        enter, keep, new, leave = gates.chunk(4)
        c = keep.sigmoid() * c + enter.sigmoid() * new.tanh()
        return leave.sigmoid() * c.tanh(), c

    def memories(self, observations):
        """Along the rollout. Where a sequence starts, the state is the one that acting had."""
        outputs, state = [], None
        for t, observation in enumerate(observations):
            state = self.step(observation, self.starts.get(t, state))
            outputs.append(state[0])
        return torch.stack(outputs)

    def means(self, observations):
        return super().means(self.memories(observations))[:, : self.numbers]

    def logits(self, observations):
        return super().logits(self.memories(observations))[:, self.numbers :]

    def values(self, observations):
        return super().values(self.memories(observations))

    def next_values(self, after):
        outputs = [self.step(x, state)[0] for x, state in zip(after, self.acted, strict=True)]
        return super().values(torch.stack(outputs))

    def log_probs(self, observations, actions, masks=None):
        numbers, indices = actions[:, : self.numbers], actions[:, self.numbers :].long()
        gaussian = PPO.log_probs(self, observations, numbers)
        return gaussian + super().log_probs(observations, indices, masks)

    def entropies(self, observations, masks=None):
        return PPO.entropies(self, observations) + super().entropies(observations, masks)

    def update(self, raw, actions, rewards, after, terminated, ended, progress, *masks):
        self.starts, self.acted = {}, []
        with torch.no_grad():
            for t, observation in enumerate(self.normalized(raw)):
                if t == 0 or ended[t - 1] or t - max(self.starts) == self.args.sequence_length:
                    self.starts[t] = self.state
                self.acted.append(self.step(observation, self.state))
                self.state = self.blank if ended[t] else self.acted[-1]
        PPO.update(self, raw, actions, rewards, after, terminated, ended, progress, *masks)
