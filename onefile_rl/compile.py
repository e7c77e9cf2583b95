"""Trains with a script's update compiled into one graph, and its acting too.

    onefile-rl-compile sac.py --env-id HalfCheetah-v5

The script is a path, or the name of an installed one, and the flags after it are its own. The run
is an ordinary one: it resumes and evaluates with or without this tool. From Python:

    with compiled(sac):
        sac.train(args)

An LSTM, a scheduler, a hook on a gradient or an optimiser other than Adam is compiled in pieces,
which gains little. If an edit leaves a weight out of only some steps' losses, its gradient there
is 0, not None. With no C++ compiler, or a torch whose private names have changed, it says so and
trains uncompiled.
"""

import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from .launch import main_of

PRIVATE_NAMES = (
    "torch._dynamo.config:trace_autograd_ops",
    "torch._dynamo.exc:FailOnRecompileLimitHit",
    "torch._dynamo.exc:TorchDynamoException",
    "torch._dynamo.variables:ConstantVariable.create",
    "torch._inductor.cpp_builder:get_cpp_compiler",
    "torch._inductor.exc:InductorError",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
)
CALLS_BEFORE_COMPILING = 2_000  # of acting. Fewer would not repay the seconds that it takes


def obstacle() -> str:
    """Why nothing can be compiled here, if that is so."""
    for name in PRIVATE_NAMES:
        try:
            resolve_name(name)
        except (AttributeError, ImportError):
            return f"torch {torch.__version__} has no {name.replace(':', '.')}"
    try:
        torch._inductor.cpp_builder.get_cpp_compiler()
    except RuntimeError:
        return "there is no C++ compiler"
    return ""


def give_up(cause: str) -> None:
    print(f"Training uncompiled: {cause.strip().splitlines()[0]}", file=sys.stderr)


@contextmanager
def compiled(script: Any) -> Iterator[None]:
    """While this lasts, each Agent that the script makes has a compiled `learn` and `forward`."""
    if cause := obstacle():
        give_up(cause)
        yield
        return
    # torch's cache ignores the vector width, and an AVX-512 kernel miscomputes on AVX2.
    torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
    plain = script.Agent

    class Agent(plain):  # type: ignore[misc, valid-type]
        # Or they would be in vars(agent), all of which a run saves.
        __slots__ = ("compiled_learn", "compiled_forward")

        def __init__(self, *given: Any, **named: Any) -> None:
            super().__init__(*given, **named)
            self.compiled_learn = CompiledLearn(self, super().learn)
            self.compiled_forward = CompiledForward(self, plain.forward)

        def learn(self, *batch: Any, **named: Any) -> Any:
            return self.compiled_learn(*batch, **named)

        def forward(self, *inputs: Any, **named: Any) -> Any:
            if named or torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
                return plain.forward(self, *inputs, **named)
            return self.compiled_forward(*inputs)

    changes: dict[str, Any] = {"Agent": Agent}
    if hasattr(script, "clip_grad_norm_"):  # its `foreach` kernel is slow to call from a graph
        changes["clip_grad_norm_"] = partial(script.clip_grad_norm_, foreach=False)
    before = {name: getattr(script, name) for name in changes}
    vars(script).update(changes)
    try:
        yield
    finally:
        vars(script).update(before)


class Attributes(torch.nn.Module):
    """An agent's, under a class that torch can pickle, as it does a graph's guards."""

    def __init__(self, agent: Any) -> None:
        self.__dict__ = vars(agent)


class CompiledForward:
    """Acting, by an ahead-of-time graph: torch.compile's call costs more than a small network."""

    def __init__(self, agent: Any, forward: Callable) -> None:
        self.agent = agent
        self.attributes = Attributes(agent)
        self.plain = forward
        self.calls: Counter = Counter()
        self.graphs: dict[tuple, tuple] = {}

    def __call__(self, *inputs: Any) -> Any:
        kind = tuple(x if isinstance(x, bool) else getattr(x, "shape", None) for x in inputs)
        if kind in self.graphs:
            graph, guards, names = self.graphs[kind]
            names["inputs"] = inputs
            if guards.check(names):
                return graph(self.attributes, *inputs)
            del self.graphs[kind]  # the network has changed
        started = time.perf_counter()
        outputs = self.plain(self.agent, *inputs)
        if time.perf_counter() - started < 0.001:  # or the arithmetic is the cost
            self.calls[kind] += 1
            if self.calls[kind] == CALLS_BEFORE_COMPILING and self.agent.args.device == "cpu":
                self.build(kind, inputs)
        return outputs

    def build(self, kind: tuple, inputs: tuple) -> None:
        plain = self.plain

        def forward(agent: Any, *inputs: Any) -> Any:
            return plain(agent, *inputs)

        options: Any = {"cpp_wrapper": True, "fallback_random": True}
        # An LSTM, or an edit that is no one graph, acts as it did.
        with suppress(Exception), unseeded():
            function: Any = torch.compile(forward, fullgraph=True, options=options)
            built = function.aot_compile(((self.attributes, *inputs), {}))
            # Its own call binds these names afresh each time, which costs all that it gains.
            names = built.prepare_f_locals(self.attributes, *inputs)
            self.graphs[kind] = built.fn, built._artifacts.guard_manager, names


@contextmanager
def unseeded() -> Iterator[None]:
    """aot_compile caches a graph under a `random.random()`. Seeded, that finds another run's."""
    state = random.getstate()
    random.seed()
    try:
        yield
    finally:
        random.setstate(state)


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
            except torch._inductor.exc.InductorError as error:  # such as for a missing Python.h
                give_up(str(error))
                self.as_pieces()  # for torch's own optimisers
                self.compiled = self.plain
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
