"""Edits that researchers make, as changes to the text of a script's first part."""

import re
import textwrap

from harness import DIVIDER

# The text that finds each place, and then whatever a script has instead.
ANCHORS = {
    "hidden layer": "nn.Linear(inputs, outputs)",
    "above Agent": "class Agent",
    "in __init__": "self.charts: dict",
    "value network": "self.online",
    "optimiser": "torch.optim.Adam",
    "own optimiser": "self.optimizer",
    "Adam's own": ", fused=True",
    "backward": " loss.backward()",
    "update": ", progress: float) -> None",
    "environment": "return gym_make(args)",
    "step is stored": "replay.add(step",
    "after a step": "run.tick(step)",
}
OWN_ANCHORS = {
    "ppo": {"value network": "self.critic", "step is stored": "rollout.add(step"},
    "dqn": {"optimiser": "torch.optim.AdamW"},
    "rainbow": {"optimiser": "torch.optim.AdamW"},
    "sac": {
        "hidden layer": "linear(inputs, outputs)",
        "backward": " q_loss.backward()",
        "value network": "self.critics",
        "own optimiser": "self.critic_optimizer",
        "Adam's own": ", betas=(args.adam_beta1, 0.999), fused=True",
    },
}


class Source:
    """A script's text. Only the part above the first divider can be changed."""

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
    source.insert("step is stored", "step = step._replace(rewards=step.rewards / 40)")


def normalize_observation(source):
    source.rewrite("environment", "return gym.wrappers.NormalizeObservation(gym_make(args))")


def cost_critic(source):
    """A table of what the two signs of an action cost, on costs:Costly-v0."""
    made = """
        self.cost_critic = nn.Embedding(2, 1)
        self.cost_optimizer = torch.optim.SGD(self.cost_critic.parameters(), 0.5)
        """
    trained = """
        if step.valid.any():
            COSTS.append(envs.infos["cost"][step.valid].tolist())
            signs = torch.tensor(envs.infos["positive"][step.valid])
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


def post_init(source):
    """On the class that is defined last: Args, or its subclass."""
    last = "    width: int = 1\n" if "MoreArgs" in source.algorithm else "torch's CPU threads\n"
    code = """
        def __post_init__(self):
            object.__setattr__(self, "hidden_sizes", (self.seed, self.seed))
        """
    source.replace(last, last + textwrap.indent(textwrap.dedent(code), "    "))


def multiplier(source):
    """A plain tensor, a number and a dict, which each update changes."""
    made = """
        self.multiplier = torch.zeros(())
        self.price = 0.0
        self.tally = {"calls": 0}
        """
    source.insert("in __init__", made)
    after_each_update(source, "self.multiplier = self.multiplier + 1; self.price += 1")
    after_each_update(source, "self.tally['calls'] += 1")


def attribute(source, name, value):
    source.insert("in __init__", f"self.{name} = {value}")


def visit_counts(source):
    """A dict that starts empty, and gains a tuple key for each state once learning has begun."""
    counted = """
        if agent.updates:
            for state in map(tuple, step.observations[step.valid].tolist()):
                agent.visits[state] = agent.visits.get(state, 0) + 1
        """
    attribute(source, "visits", "{}")
    source.insert("after a step", counted)


def statistics_in_numpy(source):
    code = """
        class Statistics:
            def state_dict(self):
                return {"mean": np.zeros(3)}
        """
    source.insert("above Agent", code)
    attribute(source, "statistics", "Statistics()")


def ensemble(source, count=2):
    attribute(source, "heads", f"nn.ModuleList(nn.Linear(1, 1) for _ in range({count}))")


def second_group(source):
    """In the script's own optimiser, with a rate of its own."""
    made = f"""
        self.offset = nn.Parameter(torch.zeros(()))
        {source.anchors["own optimiser"]}.add_param_group({{"params": [self.offset], "lr": 0.5}})
        """
    source.insert("in __init__", made)


def scheduler(source):
    """On the script's own optimiser."""
    ours = source.anchors["own optimiser"]
    attribute(source, "schedule", f"torch.optim.lr_scheduler.ExponentialLR({ours}, 0.9)")
    after_each_update(source, "self.schedule.step()")


def default(source, name, value):
    found = re.search(rf"^    {name}: .*? = .*", source.algorithm, re.MULTILINE)
    source.replace(found[0], f"{found[0].partition(' = ')[0]} = {value!r}")
