"""onefile-rl-compile's one graph is the plain update, and gives way wherever it would not be."""

import copy
import inspect
import shutil
import sys
import textwrap
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import dqn
from harness import flags, only, results, settings, weights
from onefile_rl import compile as tool
from onefile_rl.compile import is_plain_adam, make_traceable
from probes import RANDOM

pytestmark = [only(dqn), pytest.mark.usefixtures("tracing_only")]


@pytest.mark.parametrize("decay", [0, 0.5])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_traceable_step_is_adams_own(script, kind, decay):
    torch.manual_seed(0)
    networks = [stock := nn.Linear(3, 2), copy.deepcopy(stock)]
    inputs, states = torch.randn(6, 4, 3), []
    for network in networks:
        groups = [{"params": [network.weight], "lr": 0.3}, {"params": [network.bias]}]
        adam = kind(groups, lr=0.1, betas=(0.7, 0.9), eps=0.01, weight_decay=decay)
        for step, batch in enumerate(inputs):
            if step == 1 and network is not stock:
                assert is_plain_adam(adam)
                make_traceable(adam)
            network.bias.requires_grad_(step < 4)
            adam.zero_grad()
            network(batch).square().mean().backward()
            adam.step()
        states.append((network.state_dict(), adam.state_dict()["state"]))
    torch.testing.assert_close(*states)


def first_weight(agent):
    return next(agent.online.parameters())


def flip(weight):
    weight.grad.neg_()


def gradient_hook(agent):
    first_weight(agent).register_hook(torch.neg)


def hook_after_the_gradient(agent):
    first_weight(agent).register_post_accumulate_grad_hook(flip)


def step_hook(agent):
    agent.optimizer.register_step_pre_hook(lambda *_: flip(first_weight(agent)))


def weight_out_of_the_loss(agent):
    agent.unused = nn.Parameter(torch.ones(()))
    agent.optimizer = torch.optim.AdamW(
        [*agent.online.parameters(), agent.unused], weight_decay=100
    )


def break_between_forward_and_backward(agent):
    agent.online.register_forward_hook(lambda *_: torch._dynamo.graph_break())


def optimiser(kind, **options):
    return lambda agent: setattr(agent, "optimizer", kind(agent.online.parameters(), **options))


EDITS = {
    edit.__name__: edit
    for edit in (
        gradient_hook,
        hook_after_the_gradient,
        step_hook,
        weight_out_of_the_loss,
        break_between_forward_and_backward,
    )
}
EDITS["RMSprop"] = optimiser(torch.optim.RMSprop)
EDITS["amsgrad"] = optimiser(torch.optim.Adam, amsgrad=True, betas=(0.9, 0.5))
EDITS["maximize"] = optimiser(torch.optim.Adam, maximize=True)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edit_that_one_graph_would_miss_is_compiled_in_pieces(
    script, train, edit, monkeypatch, capsys
):
    def edited_init(agent, *arguments, original=script.Agent.__init__):
        original(agent, *arguments)
        edit(agent)

    monkeypatch.setattr(script.Agent, "__init__", edited_init)
    fast, plain = (train(RANDOM, compile=compile) for compile in (True, False))
    assert "".join(capsys.readouterr()).count("Compiling in pieces") == 1
    torch.testing.assert_close(weights(fast.folder), weights(plain.folder))


def test_a_modules_zero_grad_leaves_the_compiler_sound(script, train, monkeypatch):
    source = textwrap.dedent(inspect.getsource(script.Agent.learn))
    exec(source.replace("optimizer.zero_grad", "online.zero_grad"), vars(script), edited := {})
    monkeypatch.setattr(script.Agent, "learn", edited["learn"])
    plain, *sweep = (weights(train(RANDOM, compile=x).folder) for x in (False, True, True))
    torch.testing.assert_close(sweep, [plain, plain], atol=1e-5, rtol=0)
    assert torch._dynamo.variables.ConstantVariable.create(None).source is None


def load_another_state(agent):
    state = copy.deepcopy(agent.optimizer.state_dict())
    state["param_groups"][0]["lr"] = 0.1
    for moments in state["state"].values():
        moments["exp_avg"].neg_()
    agent.optimizer.load_state_dict(state)


def forget_the_moments(agent):
    agent.optimizer.state.clear()


def start_another_optimiser(agent):
    agent.optimizer = torch.optim.Adam(agent.online.parameters(), 0.1)


def move_a_weight_to_a_new_group(agent):
    moved = agent.optimizer.param_groups[0]["params"].pop()
    agent.optimizer.add_param_group({"params": [moved], "lr": 0.1})


@pytest.mark.parametrize(
    "edit",
    [load_another_state, forget_the_moments, start_another_optimiser, move_a_weight_to_a_new_group],
)
def test_optimiser_changed_in_mid_run_is_obeyed(script, train, edit, monkeypatch):
    def edited_update(agent, *arguments, original=script.Agent.update, **named):
        if agent.updates == 3:
            edit(agent)
        original(agent, *arguments, **named)

    monkeypatch.setattr(script.Agent, "update", edited_update)
    fast, plain = (train(RANDOM, compile=x, anneal_lr=False) for x in (True, False))
    torch.testing.assert_close(weights(fast.folder), weights(plain.folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize("lack", ["compiler", "private name", "headers"])
def test_what_cannot_compile_says_so_in_one_line_and_trains(
    train, monkeypatch, capsys, request, lack
):
    def fail(*_, **named):
        raise torch._inductor.exc.InductorError(RuntimeError("no Python.h\nin sight"), None)

    assert not tool.obstacle()
    if lack == "compiler":
        request.addfinalizer((tools := ExitStack()).close)
        tools.enter_context(torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}))
    elif lack == "private name":
        monkeypatch.delattr(torch._dynamo.exc, "FailOnRecompileLimitHit")
    else:
        monkeypatch.setattr(torch, "compile", lambda *_, **options: fail)
    fast, plain = (train(RANDOM, compile=compile) for compile in (True, False))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Training uncompiled: ")
    assert torch.equal(weights(fast.folder), weights(plain.folder))


def test_command_trains_a_copy_with_the_flags_after_it(script, monkeypatch, spy):
    graphs = spy(tool.CompiledLearn, "as_one_graph")
    path = shutil.copy(script.__file__, "my dqn.py")
    monkeypatch.setattr(sys, "argv", ["tool", path, *flags(settings(script, run_dir="a"))])
    tool.main()
    assert len(graphs) == 1 and results("a")["global_step"] == 48
    for words, cause in (([], "Give the script"), (["no.py"], "not a Python file")):
        monkeypatch.setattr(sys, "argv", ["tool", *words])
        with pytest.raises(SystemExit, match=cause):
            tool.main()
