"""Compiling and other devices give what stock torch gives on a CPU."""

import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch

import dqn
import ppo_discrete
import ppo_recurrent
import rainbow
from harness import PPOS, SCRIPTS, only, weights
from onefile_rl.compile import CompiledLearn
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


@only(dqn)
def test_compile_cache_from_another_processor_is_not_trusted(script, train, monkeypatch):
    agent, tags = train().agent, set()
    monkeypatch.setattr(torch.compiler.config, "cache_key_tag", "")
    for vectors in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=vectors: name)
        CompiledLearn(agent, agent.learn).as_one_graph()
        tags.add(torch.compiler.config.cache_key_tag)
    assert len(tags) == 2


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
