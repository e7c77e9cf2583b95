"""An exported policy acts as the policy does, in torch.export and in onnxruntime."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.vector.utils import concatenate, create_empty_array
from torch.utils import _pytree as tree

import dqn
import ppo_recurrent
import scored
from harness import ROOT, is_discrete, one_of_each, only, settings
from onefile_rl import export
from onefile_rl.export.deployed import Deployed
from onefile_rl.scripts import ToolError, import_file
from probes import RANDOM


@pytest.fixture
def trained(script, train):
    """A policy with offset actions and a run's statistics, and 32 observations for it."""

    def call(sight, **changes):
        probe = {"sight": sight, "actions": "from -1" if is_discrete(script) else "offset"}
        run = train(probe, env_id="scored:Seeing-v0", run_dir="run", **changes)
        policy = script.load_policy("run")
        policy.module = Deployed(script, policy)
        random = np.random.default_rng(0)
        observations = [scored.SIGHTS[sight][1](random) for _ in range(32)]
        for seed in range(20):  # so short a run acts alike everywhere, and a constant would pass
            torch.manual_seed(seed)
            for weight in policy.module.requires_grad_(False).parameters():
                weight.normal_(0, (2 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.1)
            if np.std([played(policy, [x])[0] for x in observations], 0).min() > 0.1:
                run.agent.load_state_dict(policy.agent.state_dict())
                run.save()
                return policy, observations
        pytest.fail("The policy takes no notice of its observations.")

    return call


def played(policy, episode):
    policy.reset()
    return [policy(observation) for observation in episode]


def inputs(policy, observations):
    """The module's arguments by name, for the first step of these episodes."""
    space, size = policy.spaces[0], len(observations)
    batch = concatenate(space, observations, create_empty_array(space, size))
    given = {
        "observations": tree.tree_map(
            torch.from_numpy, dict(batch) if space.shape is None else batch
        )
    }
    width = policy.module.state_size
    return given | ({"state": torch.zeros(size, width)} if width else {})


def assert_acts_as(policy, act, observations):
    """In batches of 1 and of 8 episodes, each of 4 steps."""
    episodes = [observations[i : i + 4] for i in range(0, 32, 4)]
    expected = np.array([played(policy, episode) for episode in episodes])
    for size in (1, 8):
        state = {}
        for step in range(4):
            actions = act(**inputs(policy, [x[step] for x in episodes[:size]]) | state)
            if policy.module.state_size:
                actions, state["state"] = actions
            np.testing.assert_allclose(
                actions.numpy(), expected[:size, step], atol=2e-3, strict=True
            )


def through_torch_export():
    export.export("run", "policy.pt2")
    module = torch.export.load("policy.pt2").module()
    return lambda **given: module(*given.values())


def through_onnxruntime():
    export.export("run", "policy.onnx")
    model = onnxruntime.InferenceSession("policy.onnx")

    def act(**given):
        arrays = zip(model.get_inputs(), tree.tree_leaves(given), strict=True)
        outputs = [*map(torch.from_numpy, model.run(None, {k.name: x.numpy() for k, x in arrays}))]
        return outputs if "state" in given else outputs[0]

    return act


exporters = pytest.mark.parametrize(
    "exported", [through_torch_export, through_onnxruntime], ids=["torch.export", "onnxruntime"]
)


@exporters
def test_exported_policy_takes_a_dict_of_an_image_and_a_vector(trained, exported):
    policy, observations = trained("camera and gauges")
    assert_acts_as(policy, exported(), observations)


@one_of_each
@exporters
def test_exported_policy_carries_its_stack_of_frames_as_a_state(trained, exported):
    policy, observations = trained("multi-discrete", frame_stack=3)
    assert_acts_as(policy, exported(), observations)


@pytest.mark.parametrize(
    ("sight", "changes"),
    [
        ("channels last", {"norm_obs": False}),
        ("channels first", {}),
        ("float64 table", {}),
        ("discrete", {}),
        ("camera and gauges", {"frame_stack": 3}),
    ],
    ids=str,
)
def test_module_acts_as_the_policy(trained, sight, changes):
    policy, observations = trained(sight, **changes)
    assert_acts_as(policy, policy.module, observations)


def test_module_that_needs_a_state_says_so(script, train):
    with pytest.raises(ToolError, match="state"):
        Deployed(script, script.load_policy(train(frame_stack=2).folder))(torch.zeros(1, 1))


@only(dqn)
def test_exported_policy_obeys_a_mask(train):
    export.export(train(env_id="Taxi-v4", action_masks=True).folder, "taxi.onnx")
    given = {"observations": np.zeros(6, np.int64), "action_mask": np.eye(6, dtype=bool)}
    (actions,) = onnxruntime.InferenceSession("taxi.onnx").run(["actions"], given)
    assert actions.tolist() == list(range(6))


@one_of_each
def test_model_that_acts_otherwise_is_not_written(train, monkeypatch):
    folder, right = train().folder, Deployed.in_the_environments_units
    monkeypatch.setattr(Deployed, "in_the_environments_units", lambda *x: right(*x) + 1)
    with pytest.raises(ToolError, match="nothing was written"):
        export.export(folder, "policy.pt2")
    assert not list(Path().glob("policy*"))


@only(ppo_recurrent)
@pytest.mark.parametrize("name", ["policy.pt2", "policy.onnx"])
def test_file_holds_no_path_of_this_machine(train, tmp_path, name):
    export.export(train().folder, name)
    content = Path(name).read_bytes()
    if zipfile.is_zipfile(name):
        with zipfile.ZipFile(name) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    for path in (ROOT, tmp_path, Path(torch.__file__).parent):
        assert bytes(path) not in content


@only(dqn)
@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("outputs), nn.ReLU()]", "outputs), nn.Tanh()]", "acts otherwise"),
        ("nn.LayerNorm(outputs)", "nn.RMSNorm(outputs)", "do not fit"),
    ],
)
def test_run_of_an_edited_copy_needs_that_copy(script, monkeypatch, old, new, cause):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = Path(f"{cause.replace(' ', '_')}.py")
    path.write_text(Path(script.__file__).read_text().replace(old, new))
    copy = import_file(path)
    copy.train(copy.Args(**settings(script, RANDOM, run_dir="run")))
    with pytest.raises(ToolError, match=f"^.*{cause}.*--script PATH.$"):
        export.export("run", "policy.pt2")
    assert not Path("policy.pt2").exists()
    export.export("run", "policy.pt2", script=path)
    assert torch.export.load("policy.pt2").module()(torch.zeros(3, 1)).shape == (3,)


@pytest.mark.parametrize(
    "words, cause",
    [("a b.txt", ".onnx or .pt2"), ("a no/b.onnx", "no folder no"), ("a b.onnx", "is missing")],
)
def test_bad_arguments_are_refused(monkeypatch, words, cause):
    monkeypatch.setattr(sys, "argv", ["onefile-rl-export", *words.split()])
    with pytest.raises(SystemExit, match=cause):
        export.main()
