"""Edits that researchers make, as changes to the text of a script's algorithm."""

import re
import textwrap

import gymnasium as gym
import numpy as np

from probes import Probe

DIVIDER = "\n# ===="
# The text that finds each place, and then whatever a script has instead.
ANCHORS = {
    "hidden layer": "nn.Linear(inputs, outputs)",
    "above Agent": "class Agent",
    "in __init__": "self.charts: dict",
    "value network": "self.online",
    "optimiser": "torch.optim.Adam",
    "Adam's own": ", fused=True",
    "backward": " loss.backward()",
    "update": ", progress: float) -> None",
    "reward wrappers": "Add reward wrappers here",
    "after a step": "run.tick()",
}
OWN_ANCHORS = {
    "ppo": {
        "hidden layer": "orthogonal(nn.Linear(inputs, outputs), math.sqrt(2))",
        "value network": "self.critic",
    },
    "dqn": {"optimiser": "torch.optim.AdamW"},
    "rainbow": {"optimiser": "torch.optim.AdamW"},
    "sac": {
        "backward": " q_loss.backward()",
        "value network": "self.critics",
        "Adam's own": ", betas=(args.adam_beta1, 0.999), fused=True",
    },
}


class Source:
    """A script's text. Only the half above the divider can be changed."""

    def __init__(self, text, algorithm):
        self.algorithm, divider, rest = text.partition(DIVIDER)
        assert divider
        self.plumbing = divider + rest
        self.anchors = ANCHORS | OWN_ANCHORS.get(algorithm.partition("_")[0], {})

    def __str__(self):
        return self.algorithm + self.plumbing

    def replace(self, old, new):
        assert old in self.algorithm, f"{old!r} is not above the divider"
        self.algorithm = self.algorithm.replace(old, new)

    def rewrite(self, place, new):
        """In `new`, @ stands for the anchor."""
        self.replace(self.anchors[place], new.replace("@", self.anchors[place]))

    def insert(self, place, code):
        """Above the anchor's line, and indented like it."""
        anchor = self.anchors[place]
        found = re.search(rf"^(?=.*{re.escape(anchor)})( *).*", self.algorithm, re.MULTILINE)
        assert found, f"{anchor!r} is not above the divider"
        self.replace(found[0], f"{textwrap.indent(textwrap.dedent(code), found[1])}\n{found[0]}")

    def patch(self, diff):
        """Apply a diff whose hunks are found by their text."""
        for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE)[1:]:
            lines = hunk.splitlines()
            old, new = ("".join(f"{x[1:]}\n" for x in lines if x[:1] != sign) for sign in "+-")
            self.replace(f"\n{old}", f"\n{new}")


def after_each_update(source, statement):
    name = f"extension_{source.algorithm.count('@extension_')}"
    code = f"""
        def {name}(update):
            def extended_update(self, *args, **kwargs):
                update(self, *args, **kwargs)
                {statement}

            return extended_update
        """
    source.insert("above Agent", code)
    source.insert("update", f"@{name}")


def hook(source):
    """Counts a layer's passes in training mode."""
    code = """
        def count_pass(layer, inputs, output):
            if layer.training:
                layer.passes.add_(1)

        def hooked(layer):
            layer.passes = nn.Buffer(torch.zeros(()))
            layer.register_forward_hook(count_pass)
            return layer
        """
    source.insert("above Agent", code)
    source.rewrite("hidden layer", "hooked(@)")


def spectral_norm(source, home="nn.utils.parametrizations"):
    source.rewrite("hidden layer", f"{home}.spectral_norm(@)")


def dropout(source):
    source.rewrite("hidden layer", "@, nn.Dropout(0.3)")


def batch_norm(source):
    source.rewrite("hidden layer", "@, nn.BatchNorm1d(outputs)")


def optimiser(source, name):
    source.rewrite("optimiser", f"torch.optim.{name}")
    if name == "RMSprop":  # which has no fused form, and no β1
        source.rewrite("Adam's own", "")


def new_parts(source):
    """A module and a bare parameter, which an optimiser and a scheduler of their own train."""
    made = """
        self.head = nn.Linear(1, 1)
        self.offset = nn.Parameter(torch.zeros(()))
        self.head_optimizer = torch.optim.Adam([*self.head.parameters(), self.offset], 0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.head_optimizer, 0.9)
        """
    trained = """
        self.head_optimizer.zero_grad()
        (self.head(observations[:, :1]) + self.offset - 10).square().mean().backward()
        self.head_optimizer.step()
        """
    source.insert("in __init__", made)
    source.insert("backward", trained)
    after_each_update(source, "self.schedule.step()")


def read_gradients(source):
    """With β1 at 0, AdamW's first moment is the gradient that it last stepped by."""
    code = """
        GRADIENTS = {}

        def forgetful_adamw(*args, **kwargs):
            # A large ε, or a gradient that is only rounding error would make a full step.
            return torch.optim.AdamW(*args, **kwargs | dict(betas=(0.0, 0.999), eps=1e-3))

        def read_gradients(agent):
            for part in vars(agent).values():
                if isinstance(part, torch.optim.AdamW):
                    GRADIENTS.update({x: x.grad.clone() for x in part.param_groups[0]["params"]})
        """
    source.rewrite("optimiser", "forgetful_adamw")
    source.insert("above Agent", code)
    after_each_update(source, "read_gradients(self)")


def loss_term(source):
    """A charted penalty on the weights of the network that learns values."""
    network = source.anchors["value network"]
    loss = source.anchors["backward"].strip().partition(".")[0]
    code = f"""
        penalty = sum(x.square().sum() for x in {network}.parameters())
        {loss} = {loss} + penalty
        self.charts["losses/penalty"] = penalty.detach()
        """
    source.insert("backward", code)


def small_rewards(source):
    source.insert("reward wrappers", "env = gym.wrappers.TransformReward(env, lambda r: r / 40)")


def cost_critic(source):
    """A table of what the two signs of an action cost."""
    made = """
        self.cost_critic = nn.Embedding(2, 1)
        self.cost_optimizer = torch.optim.SGD(self.cost_critic.parameters(), 0.5)
        """
    trained = """
        COSTS.append([info["cost"] for info in step.infos])
        signs = torch.tensor([info["positive"] for info in step.infos])
        guesses = agent.cost_critic(signs.long())[:, 0]
        agent.cost_optimizer.zero_grad()
        (guesses - torch.tensor(COSTS[-1])).square().amax().backward()  # exact in one step
        agent.cost_optimizer.step()
        """
    source.insert("above Agent", "COSTS = []")
    source.insert("in __init__", made)
    source.insert("after a step", trained)


def args_subclass(source):
    code = """
        @dataclass(frozen=True, kw_only=True)
        class MoreArgs(Args):
            width: int = 1
        """
    source.insert("above Agent", code)
    source.insert("in __init__", "self.extra = nn.Linear(1, args.width)")


class Costly(Probe):
    """A positive action costs 0.5, and any other the integer 0."""

    def step(self, action):
        *outcome, info = super().step(action)
        positive = bool(np.sum(action) > 0)
        return *outcome, info | {"positive": positive, "cost": 0.5 if positive else 0}


gym.register("Costly-v0", Costly)


def multiplier(source):
    """A plain tensor, an array and a number, which each update changes."""
    source.insert("in __init__", "self.multiplier = torch.zeros(())\nself.tally = {'calls': 0}")
    source.insert("in __init__", "self.visits = np.zeros(1, int)")
    after_each_update(source, "self.multiplier = self.multiplier + 1; self.tally['calls'] += 1")
    after_each_update(source, "self.visits += 1")


def ensemble(source, count=2):
    """Networks in a plain list."""
    source.insert("in __init__", f"self.heads = [nn.Linear(1, 1) for _ in range({count})]")


def statistics_in_numpy(source):
    code = """
        class Statistics:
            def state_dict(self):
                return {"mean": np.zeros(3)}
        """
    source.insert("above Agent", code)
    source.insert("in __init__", "self.statistics = Statistics()")


def own_rate_and_scheduler(source):
    """A second group in our optimiser, and a scheduler on it."""
    ours = "self.critic_optimizer" if "critic_optimizer" in source.algorithm else "self.optimizer"
    made = f"""
        self.offset = nn.Parameter(torch.zeros(()))
        {ours}.add_param_group({{"params": [self.offset], "lr": 0.5}})
        self.schedule = torch.optim.lr_scheduler.ExponentialLR({ours}, 0.9)
        """
    source.insert("in __init__", made)
    after_each_update(source, "self.schedule.step()")


def default(source, name, value):
    found = re.search(rf"^    {name}: .*? = .*", source.algorithm, re.MULTILINE)
    source.replace(found[0], f"{found[0].partition(' = ')[0]} = {value!r}")
