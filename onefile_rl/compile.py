"""Trains with a script's update compiled into one graph, which needs a C++ compiler.

    onefile-rl-compile sac.py --env-id HalfCheetah-v5

The script is a path, or the name of an installed one, and the flags after it are its own. The run
is an ordinary one: it resumes and evaluates with or without this tool. From Python:

    with compiled(sac):
        sac.train(args)

An LSTM, a scheduler, a hook on a gradient or an optimiser other than Adam is compiled in pieces,
which gains little. If an edit leaves a weight out of only some steps' losses, its gradient there
is 0, not None.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .launch import main_of


@contextmanager
def compiled(script: Any) -> Iterator[None]:
    """While this lasts, each Agent that the script makes has a compiled `learn`."""
    plain = script.Agent

    class Agent(plain):  # type: ignore[misc, valid-type]
        __slots__ = ("compiled_learn",)  # or it would be in vars(agent), all of which a run saves

        def learn(self, *batch: Any, **named: Any) -> Any:
            if not hasattr(self, "compiled_learn"):
                self.compiled_learn = CompiledLearn(self, super().learn)
            return self.compiled_learn(*batch, **named)

    changes: dict[str, Any] = {"Agent": Agent}
    if hasattr(script, "clip_grad_norm_"):  # its `foreach` kernel is slow to call from a graph
        changes["clip_grad_norm_"] = partial(script.clip_grad_norm_, foreach=False)
    before = {name: getattr(script, name) for name in changes}
    vars(script).update(changes)
    try:
        yield
    finally:
        vars(script).update(before)


class CompiledLearn:
    """One graph, with backward() and Adam's steps in it. Where torch cannot, several."""

    def __init__(self, agent: Any, learn: Callable) -> None:
        self.agent = agent
        self.plain = learn
        self.compiled: Callable | None = None
        self.adams: list[Any] = []  # whose steps are traced into the graph
        self.in_pieces = False

    def __call__(self, *batch: Any, **named: Any) -> Any:
        if self.compiled is None:
            # A plain step makes the optimisers' state, and shows which weights get gradients.
            outputs = self.plain(*batch, **named)
            self.compiled = self.as_one_graph()
            return outputs
        if not self.in_pieces:
            errors = torch._dynamo.exc
            try:
                with rates_as_tensors(self.adams):
                    return self.compiled(*batch, **named)
            except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
                cause = str(error).splitlines()[0]
                print(f"Compiling in pieces, which gains less: {cause}", file=sys.stderr)
                self.compiled = self.as_pieces()
            finally:  # tracing a grad of None marks torch 2.13's one None, for later compiles too
                torch._dynamo.variables.ConstantVariable.create(None).source = None
        return self.compiled(*batch, **named)

    def build(self, fullgraph: bool) -> Callable:
        options: Any = {
            "cpp_wrapper": torch.device(self.agent.args.device).type == "cpu",
            "fallback_random": True,  # so that noise is drawn as in a plain update
        }
        return torch.compile(self.plain, fullgraph=fullgraph, options=options)

    def as_one_graph(self) -> Callable:
        # torch's cache ignores the vector width, and an AVX-512 kernel miscomputes on AVX2.
        torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
        torch.compiler.reset()  # or a sweep would reach the limit on recompiling
        for optimizer in optimizers_in(vars(self.agent)):
            if is_plain_adam(optimizer):
                make_traceable(optimizer)
                self.adams.append(optimizer)
            else:
                optimizer.step = torch.compiler.disable(optimizer.step)
        # Never without fullgraph: after a break, a traced backward() does nothing, in silence.
        return torch._dynamo.config.patch(trace_autograd_ops=True)(self.build(fullgraph=True))

    def as_pieces(self) -> Callable:
        torch.compiler.reset()
        for adam in self.adams:  # back to torch's own methods, which can make new state
            del adam.step, adam.zero_grad
        self.in_pieces = True
        return self.build(fullgraph=False)


def optimizers_in(held: Any) -> list[Any]:
    if isinstance(held, dict):
        held = list(held.values())
    if isinstance(held, list | tuple):
        return [optimizer for item in held for optimizer in optimizers_in(item)]
    return [held] if isinstance(held, torch.optim.Optimizer) else []


@contextmanager
def rates_as_tensors(adams: list[Any]) -> Iterator[None]:
    """Each new float would recompile the graph."""
    groups = [group for adam in adams for group in adam.param_groups]
    for group in groups:
        group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float64)
    try:
        yield
    finally:
        for group in groups:
            group["lr"] = float(group["lr"])


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_plain_adam(optimizer: Any) -> bool:
    """Whether `make_traceable` would miss nothing that this optimiser does."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    if any(group["amsgrad"] or group["maximize"] for group in optimizer.param_groups):
        return False
    # Its own hooks, or a step that a scheduler has wrapped.
    if any(value for name, value in vars(optimizer).items() if name.endswith(("hooks", "step"))):
        return False
    for weight in weights_of(optimizer):
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            return False
        if weight.grad is None or weight not in optimizer.state:
            return False
    return True


def make_traceable(adam: Any) -> None:
    """Gives a stock Adam the same step without its bookkeeping, which would break the graph."""
    held, weights = vars(adam), weights_of(adam)

    @torch.no_grad()
    def step() -> None:
        for group in held["param_groups"]:  # looked up each time, as load_state_dict replaces it
            for weight in group["params"]:
                if weight.requires_grad:
                    adam_step(weight, held["state"][weight], group)

    def zero_grad(set_to_none: bool = True) -> None:
        # Zeros, since a None that was left in the end would come out as another weight's gradient.
        for weight in weights:
            weight.grad.zero_()

    adam.step, adam.zero_grad = step, zero_grad


def adam_step(weight: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
    beta1, beta2 = group["betas"]
    grad, decay = weight.grad, group["weight_decay"] * weight
    if not group["decoupled_weight_decay"]:
        grad, decay = grad + decay, 0
    count = state["step"].add_(1)
    mean = state["exp_avg"].lerp_(grad, 1 - beta1)
    spread = state["exp_avg_sq"].lerp_(grad.square(), 1 - beta2).sqrt()
    # Stacked, the powers are taken once, and not for every element.
    size, scale = torch.stack([1 / (1 - beta1**count), (1 - beta2**count).rsqrt()])
    weight.sub_(group["lr"] * (size * mean / (scale * spread + group["eps"]) + decay))


def main() -> None:
    main_of("onefile-rl-compile", __doc__)


if __name__ == "__main__":
    main()
