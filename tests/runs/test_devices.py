"""Compiling and other devices give what stock torch gives on a CPU."""

import random
import shutil
from dataclasses import replace
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch
from gymnasium.spaces import Discrete
from torch.utils._python_dispatch import TorchDispatchMode

import dqn
import ppo_discrete
import ppo_recurrent
import rainbow
import sac
from bare_agents import agent_of
from harness import PPOS, SCRIPTS, first_network, only, weights
from onefile_rl import compile as compile_tool
from onefile_rl.compile import compiled
from probes import RANDOM

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
COMPILER = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
# test_edits_hold_under_compile compares the other scripts on the CPU, and compiling is slow.
COMPILED = [pytest.param(x, "cpu", id=x.ALGORITHM) for x in (ppo_discrete, ppo_recurrent, rainbow)]
COMPILED += [pytest.param(x, "cuda", id=f"{x.ALGORITHM}-cuda", marks=CUDA) for x in SCRIPTS]
close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-5)


def last_batch(script, train, device):
    with patch.object(
        script.Agent, "learn", autospec=True, side_effect=script.Agent.learn
    ) as learn:
        train(RANDOM, device=device)
    return learn.call_args.args[1:], learn.call_args.kwargs


@COMPILER
@pytest.mark.parametrize("script, device", COMPILED)
def test_compiled_and_plain_updates_agree(script, train, device, capsys):
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    # Whole runs, so that schedules and fresh noise must reach the compiled code.
    runs = [train(RANDOM, device=device, compile=compile) for compile in (True, False)]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert ("in pieces" in "".join(capsys.readouterr())) == (script is ppo_recurrent)  # its LSTM
    close(*(weights(run.folder) for run in runs))
    close(*(weights(train(resume=run.folder, total_timesteps=72).folder) for run in runs))


@COMPILER
@only(dqn)
def test_compiled_acting_follows_the_weights_and_gives_way_to_an_edit(script, monkeypatch):
    monkeypatch.setattr(compile_tool, "CALLS_BEFORE_COMPILING", 1)
    with compiled(script):
        agent = agent_of(script, script.Args(device="cpu"), Discrete(2))
    observations = torch.ones(1, 1)

    @torch.inference_mode()
    def acts_as_its_network():
        close(agent(observations), agent.online(observations))
        return bool(agent.compiled_forward.graphs)

    assert any(acts_as_its_network() for _ in range(100))  # a slow call does not count
    agent.online[-1].bias.data += 1
    agent.online[0].normalizers[0].mean += 1
    assert acts_as_its_network()
    agent.online[0].normalizers[0].clip = 0.1
    agent.online[0].normalizers[0].mean += 1
    assert not acts_as_its_network()


@only(dqn)
def test_compiled_acting_is_not_cached_under_the_runs_seed(script, monkeypatch):
    def aot_compile(inputs):
        keys.append(random.random())  # as torch makes one

    keys = []
    monkeypatch.setattr(torch, "compile", lambda *_, **named: Mock(aot_compile=aot_compile))
    agent = agent_of(script, script.Args(device="cpu"), Discrete(2))
    for _ in range(2):
        script.seed_process(1)
        state = random.getstate()
        compile_tool.CompiledForward(agent, script.Agent.forward).build((), ())
        assert random.getstate() == state
    assert keys[0] != keys[1]


@only(dqn)
def test_compile_cache_from_another_processor_is_not_trusted(script, monkeypatch):
    tags = set()
    monkeypatch.setattr(torch.compiler.config, "cache_key_tag", "")
    for vectors in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=vectors: name)
        with compiled(script):
            tags.add(torch.compiler.config.cache_key_tag)
    assert len(tags) == 2


@only(dqn, rainbow, sac)
def test_bfloat16_is_only_in_an_updates_hidden_layers_on_a_cpu_that_has_it(
    script, train, monkeypatch
):
    folder = train(RANDOM, bfloat16=False).folder
    gradients = []
    for asked, present in ((True, True), (True, False), (False, True)):
        run = train(resume=shutil.copytree(folder, f"{asked} {present}"), total_timesteps=48)
        agent = run.agent
        agent.args = replace(agent.args, bfloat16=asked)
        monkeypatch.setattr(script, "HAS_BFLOAT16", present)
        layers = [x for x in first_network(agent).modules() if isinstance(x, torch.nn.Linear)]
        kinds = [set() for _ in layers]
        for layer, seen in zip(layers, kinds):
            layer.register_forward_hook(lambda *call, seen=seen: seen.add(call[2].dtype))
        agent.act(torch.zeros(1, 1), *[None, True] * (script is not sac))
        assert set.union(*kinds) == {torch.float32}
        for seen in kinds:
            seen.clear()
        torch.manual_seed(0)
        agent.update(run.experience, 0)
        if script is sac:  # where it is the default for any task's numbers
            assert kinds.pop(0) == {torch.float32}
        assert kinds[0] == {torch.bfloat16 if asked and present else torch.float32}
        assert kinds[-1] == {torch.float32}
        gradients.append(torch.cat([x.weight.grad.flatten() for x in layers]))
    assert 0 < gradients[0].dist(gradients[1]) < 0.1 * gradients[0].norm()
    assert torch.equal(gradients[1], gradients[2])


def test_bfloat16_is_the_default_for_sac_alone():
    assert sac.Args().bfloat16 and not sac.Args(preset="paper").bfloat16
    for script in (dqn, rainbow):
        assert not script.Args(preset="minatar").bfloat16 and not script.Args().bfloat16


class Waits(TorchDispatchMode):
    """Counts the operations for which a host would wait on a GPU: their results decide a shape."""

    count = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        name = op.overloadpacket.__name__
        by_mask = name in ("index", "index_put", "index_put_") and any(
            getattr(x, "dtype", None) == torch.bool for x in arguments[1]
        )
        self.count += by_mask or name == "_local_scalar_dense"
        return op(*arguments, **keywords or {})


@only(*PPOS)
def test_no_minibatch_reads_a_number_or_indexes_by_a_mask(script, train, spy):
    updates = spy(script.Agent, "update")
    train(RANDOM)
    agent, *rollout = updates[-1]
    counts = []
    for minibatches in (1, 3):
        agent.args = replace(agent.args, num_minibatches=minibatches, target_kl=None)
        with Waits() as waits:
            agent.update(*rollout)
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1]


@only(dqn)
def test_evaluation_puts_back_the_random_state_of_any_device(script, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    states = [torch.tensor([1])]  # of a stand-in for Apple's GPU
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: states[-1])
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: states.append(state))
    with script.fixed_randomness("mps"):
        states.append(torch.tensor([2]))
    assert states[-1] == 1


class Dtypes(torch.overrides.TorchFunctionMode):
    """Notes the type of every tensor that is sent to a device, or made on one."""

    def __init__(self):
        self.seen = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        sent = "device" in (keywords or {}) or function.__name__ in ("to", "new_tensor")
        if sent and function is not torch.empty:  # with which torch.load starts, on the CPU
            self.seen.add(getattr(result, "dtype", None))
        return result


def test_no_float64_goes_to_the_device(script, train):
    """Apple's GPU has none."""
    with Dtypes() as dtypes:
        run = train({"observations": "float64", "lengths": [4]}, eval_episodes=1)
        script.load_policy(run.folder)(run.envs.spaces[0].sample())
    assert torch.float32 in dtypes.seen and torch.float64 not in dtypes.seen


@CUDA
def test_runs_move_between_cpu_and_gpu(script, train):
    folder = train(RANDOM, device="cuda").folder
    assert train(resume=folder, device="cpu", total_timesteps=72).args.device == "cpu"
    assert train(resume=folder, device="cuda", total_timesteps=96).args.device == "cuda"
    on_cpu, on_gpu = (script.load_policy(folder, device)([0.5]) for device in ("cpu", "cuda"))
    assert on_cpu == pytest.approx(on_gpu, abs=1e-4)


@CUDA
def test_gradient_step_never_waits_for_the_host(script, train):
    batch, named = last_batch(script, train, "cuda")
    agent = train(RANDOM, device="cuda").agent
    agent.train(script in PPOS)  # as PPO's update does
    torch.cuda.set_sync_debug_mode("error")
    try:
        agent.learn(*batch, **named)
    finally:
        torch.cuda.set_sync_debug_mode("default")
