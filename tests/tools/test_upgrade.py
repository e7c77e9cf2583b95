"""onefile-rl-upgrade keeps the originals, and says what it cannot do. See also test_released.py."""

import ast
import json
import shutil
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch

import dqn
import ppo_continuous
import ppo_discrete
import rainbow
import sac
from harness import ROOT, checkpoint, files, only, results
from onefile_rl import upgrade
from onefile_rl.compare.runs import read
from onefile_rl.upgrade import released


def copy_of(name):
    return Path(shutil.copytree(ROOT / "tests/released_runs" / name, "my run"))


@pytest.fixture
def command(monkeypatch):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["onefile-rl-upgrade", *map(str, words)])
        upgrade.main()

    return call


@pytest.fixture
def refusal(command):
    """The message with which the command turns a folder down, and leaves it as it was."""

    def contents(folder):
        return {path: x for path, x in files(folder).items() if path.name != ".lock"}

    def call(folder, *words):
        before = contents(folder)
        with pytest.raises(SystemExit) as stop:
            command(folder, *words)
        assert contents(folder) == before
        return stop.value.code

    return call


def rewrite(folder, change, names=("policy.pt", "checkpoint.pt")):
    for name in names:
        saved = torch.load(folder / name)
        change(saved)
        torch.save(saved, folder / name)


def with_settings(name, **settings):
    folder = copy_of(name)
    rewrite(folder, lambda saved: saved["args"].update(settings))
    return folder


def test_resume_names_the_command_which_keeps_the_originals(command):
    old = copy_of("format-4/dqn-grid-best")
    before = files(old)
    with pytest.raises(dqn.RunError, match="onefile-rl-upgrade 'my run'"):
        dqn.Args(resume=old)
    command(old)
    for path, content in before.items():
        if path.name != "behaviour.json":
            assert path.read_bytes() != content
            assert path.with_suffix(f".format-4{path.suffix}").read_bytes() == content
    after = files(old)
    command(old)
    assert files(old) == after
    about = json.loads((old / "args.json").read_text())
    assert about.keys() - {"algorithm", "versions", "env_digests"} == checkpoint(old)["args"].keys()
    assert "capture_video" not in about


@only(dqn)
def test_results_are_kept_and_the_best_must_still_be_beaten(train):
    old = copy_of("format-4/dqn-grid-best")
    # As after a kill: the best is later than the checkpoint.
    unbeaten = {"global_step": 50, "eval": {"deterministic": [1e3], "stochastic": [0]}}
    (old / "best/results.json").write_text(json.dumps(unbeaten))
    then = results(old)
    upgrade.upgrade(old)
    now = results(old)
    for name in ("global_step", "updates", "train_seconds", "eval", "measures", "success_rate"):
        assert now[name] == then[name]
    assert now["evaluations"] == [x | {"cut": {}} for x in (*then["evaluations"], unbeaten)]
    compared = read(old)
    assert compared.success == then["success_rate"]["deterministic"] and compared.measures

    best = files(old / "best")
    later = train(resume=old, total_timesteps=60).results
    assert later["evaluations"][: len(now["evaluations"])] == now["evaluations"]
    assert "measures" not in later  # they were an earlier policy's
    assert files(old / "best") == best


def test_unscored_run_stays_unscored():
    upgrade.upgrade(old := copy_of("format-3/dqn"))
    assert (results(old)["eval"], results(old)["evaluations"]) == ({}, [])


@pytest.mark.parametrize(
    "seen, divisor", [([0.004, 0.005, 2], 0.004), ([3000, 4000, 2], 1000), ([0, 0, 0], 1)]
)
def test_values_keep_the_units_that_they_were_learned_in(seen, divisor):
    old = with_settings("format-3/dqn", norm_reward=True, mean_reward=2.0)
    rewrite(old, lambda saved: saved["parts"].update(reward_scale={"seen": torch.tensor(seen)}))
    upgrade.upgrade(old)
    scale = dqn.load_policy(old).agent.value_scale
    assert (scale.mean, scale.unit) == (0, pytest.approx(divisor)) and scale.count > 0


def test_scale_that_a_run_ignored_is_not_put_to_use():
    upgrade.upgrade(old := with_settings("format-4/dqn-grid-best", norm_reward=False))
    scale = dqn.load_policy(old).agent.value_scale
    assert scale(np.float32([3, -500]), np.float32([0, 0.9])).tolist() == [3, -500]


def test_float_image_with_statistics_for_each_channel_acts_as_it_did():
    def change(saved):
        saved["format"] = 3
        for name in ("mean", "std"):
            saved["parts"]["encoder"][f"0.normalizers.0.{name}"] = by_channel

    old = copy_of("format-4/ppo_continuous-float-image-stack")
    by_channel = torch.tensor([1.0, 2, 3, 6])[:, None, None]
    rewrite(old, change, ["policy.pt"])
    upgrade.upgrade(old)
    normalizer = ppo_continuous.load_policy(old).agent.features[0].normalizers[0]
    assert normalizer(torch.full((1, 4, 4, 5), 6.0)).mean((0, 2, 3)).tolist() == [5, 2, 1, 0]


@only(dqn, sac, ppo_continuous)
def test_lone_policy_of_format_1_acts_as_it_did(script, capsys):
    old = copy_of(f"format-1/{script.ALGORITHM}")
    (old / "checkpoint.pt").unlink()
    upgrade.upgrade(old)
    assert ("no critic" in capsys.readouterr().err) == (script is not dqn)
    policy = script.load_policy(old)
    for row in json.loads((old / "behaviour.json").read_text()):
        assert policy(np.float32([row["count"]])) == pytest.approx(row["action"], abs=1e-5)


def test_half_bounded_action_is_not_shifted_twice():
    def change(saved):  # the same run, as if its last action had been in Box(5, inf)
        dict(saved["spaces"][1][1])["grip"][1].update(low=[5.0], high=[np.inf])
        saved["parts"]["actor"]["mean.0.bias"][-1] += 7
        if "experience" in saved:
            saved["experience"]["columns"]["actions"][..., -1] = 7.5

    old = copy_of("format-4/ppo_continuous-image-vectors-nested-stopped")
    rewrite(old, change)
    upgrade.upgrade(old)
    policy = ppo_continuous.load_policy(old)
    seen, _ = ppo_continuous.make_env(policy.args).reset(seed=0)
    mean = json.loads((old / "behaviour.json").read_text())["episodes"][0][0]["outputs"][-1]
    assert policy(seen)["grip"] == pytest.approx(7 + mean, abs=1e-5)
    steps = ppo_continuous.Step(*checkpoint(old)["experience"])
    assert set(policy.actions.stretched(steps.actions[steps.valid].numpy())[:, -1]) == {7.5}


@only(dqn)
def test_held_out_task_is_still_evaluated_and_not_trained_on(train):
    held_out = dict(eval_env_kwargs={"rewards": [3]}, eval_episodes=1)
    upgrade.upgrade(old := with_settings("format-4/dqn", **held_out))
    paid = {"env_kwargs": {"pays_for_action": False}}
    run = train(resume=old, total_timesteps=60, env_kwargs=paid)
    assert {step.reward for step in run.added} == {1}
    assert run.results["eval"]["deterministic"] == [15]


@pytest.mark.parametrize(
    "name, settings, flag",
    [
        ("dqn-make-env", {"eval_env_id": "make_env"}, "--eval-env-id make_env"),
        ("rainbow-atari", {"eval_env_kwargs": {"mode": 1}}, "--eval-env-kwargs {'mode': 1}"),
        ("ppo_continuous", {"pink_noise": True}, "--pink-noise"),
    ],
)
def test_setting_that_cannot_be_kept_is_named(name, settings, flag, capsys):
    upgrade.upgrade(old := with_settings(f"format-4/{name}", **settings))
    assert capsys.readouterr().err.count(flag) == 1
    kept = checkpoint(old)["args"]
    assert "HeldOut" not in kept["env_id"] and not kept.keys() & settings


def test_scores_on_a_dropped_task_do_not_pass_for_trainings():
    old = with_settings("format-4/dqn-make-env", eval_env_id="make_env:Winter")
    about = json.loads((old / "args.json").read_text()) | {"eval_env_id": "make_env:Winter"}
    (old / "args.json").write_text(json.dumps(about))
    upgrade.upgrade(old)
    assert read(old).settings["eval_env_id"] == "make_env:Winter"


def test_native_atari_keeps_its_axis_of_frames():
    upgrade.upgrade(old := with_settings("format-4/rainbow-atari", native_envs=True))
    saved = checkpoint(old)
    assert (dqn.built(saved["spaces"][0]).shape, saved["args"]["frame_stack"]) == ((1, 84, 84), 4)


SHOWN = [0, 1, 2, 3, 1, 2, 3, 4]  # the frame in each channel of two overlapping stacks


def with_two_stacks(name, change):
    """An Atari run with --frame-stack 2. `change` sees to all but its weights and moments."""

    def widen(saved):
        moments = saved.get("others", {}).get("optimizer", {}).get("state", {})
        for state in (*saved["parts"].values(), *moments.values()):
            for key, x in state.items() if isinstance(state, dict) else ():
                if x.ndim == 4 and x.shape[1] == 4:
                    state[key] = torch.cat([x, 3 * x], 1)
        change(saved)

    pytest.importorskip("ale_py", reason="needs the atari extra")
    rewrite(old := with_settings(f"format-4/{name}", frame_stack=2), widen)
    return old


@only(ppo_discrete)
@pytest.mark.parametrize("norm_obs", [False, True])
def test_stack_of_ataris_stacks_acts_as_it_did(train, norm_obs):
    frames = torch.randint(256, (5, 5, 84, 84), dtype=torch.uint8)
    mean, std = 0, 255
    if norm_obs:
        mean, std = torch.linspace(60, 130, 16).view(2, 8, 1, 1)

    def change(saved):
        saved["args"]["norm_obs"] = norm_obs
        if norm_obs:
            for name, x in dict(count=torch.ones(()), mean=mean, std=std).items():
                saved["parts"]["encoder"][f"0.normalizers.0.{name}"] = x
        if "experience" in saved:
            for name in ("observations", "next_observations"):
                saved["experience"]["columns"][name] = frames[:, SHOWN].view(5, 1, -1)

    old = with_two_stacks("ppo_discrete-atari-stopped", change)
    layer = [checkpoint(old)["parts"]["encoder"][f"0.towers.0.0.{x}"] for x in ("weight", "bias")]
    then = torch.conv2d((frames[:, SHOWN] - mean) / std, *layer, stride=4)
    upgrade.upgrade(old)
    encoder = ppo_discrete.load_policy(old).agent.features[0]
    now = encoder.towers[0][0](encoder.normalizers[0](frames))
    torch.testing.assert_close(now, then, atol=1e-4, rtol=0)
    steps = ppo_discrete.Step(*checkpoint(old)["experience"])
    assert torch.equal(steps.observations[steps.valid], frames.flatten(1))
    assert train(resume=old, total_timesteps=40, same_task=False).results["updates"] > 8


@only(rainbow)
def test_stack_of_ataris_stacks_keeps_its_moments_and_its_whole_transitions(train):
    def change(saved):
        saved["args"]["buffer_size"] = 33  # which is full
        if replay := saved.get("experience"):
            frames = replay["columns"]["frames"]
            replay["columns"]["frames"] = torch.cat([frames.roll(i, 0) for i in (3, 2, 1, 0)], 1)

    then = checkpoint(ROOT / "tests/released_runs/format-4/rainbow-atari")
    upgrade.upgrade(old := with_two_stacks("rainbow-atari", change))
    now = checkpoint(old)
    moment = then["others"]["optimizer"]["state"][0]["exp_avg"]
    folded = now["attributes"]["optimizer"]["state"][0]["exp_avg"]
    torch.testing.assert_close(folded[:, 1], (moment[:, 1] + 3 * moment[:, 0]) / 2)
    before, after = then["experience"], now["experience"]
    assert torch.equal(after["columns"]["frames"], before["columns"]["frames"])
    assert before["leaves"][:4].all() and not after["leaves"][:4].any()
    assert torch.equal(after["leaves"][4:], before["leaves"][4:])
    assert train(resume=old, total_timesteps=40, same_task=False).results["updates"] > 7


def test_edited_copys_run_needs_a_script(command, refusal, monkeypatch):
    source = 'def activation(x):\n    """A ReLU."""\n    return max(x, 0)\n'
    monkeypatch.setitem(released.DIGESTS, "", released.digest(released.outline(ast.parse(source))))
    old = copy_of("format-4/dqn-grid-best")
    (old / "script.py").write_text(source.replace("A ReLU.", "Reworded.") + "# a comment\n")
    (old / "script-20.py").write_text(source.replace("0", "0.1 * x"))
    for folder in (old, old / "best"):
        assert "script-20.py is not a released" in (message := refusal(folder))
        assert "--script" in message

    own_copy = Path(shutil.copytree(old, "own copy"))
    edited = Path(dqn.__file__).read_text().replace("nn.ReLU()]\n", "nn.Tanh()]\n")
    Path("tanh_dqn.py").write_text(edited)
    command(own_copy, "--script", "tanh_dqn.py")
    with pytest.raises(dqn.RunError, match="acts otherwise"):
        dqn.load_policy(own_copy)

    (old / "script-20.py").unlink()
    command(old)
    assert dqn.load_policy(old).agent.timesteps == 48


def test_edited_copys_own_state_is_carried_over():
    def change(saved):
        saved["parts"] |= {"bonus": torch.tensor(2.0), "heads": [{"weight": torch.ones(1, 1)}]}
        saved.get("others", {})["visits"] = 7

    rewrite(old := copy_of("format-4/dqn"), change)
    line = "        self.timesteps = self.updates = 0\n"
    added = "        self.bonus = nn.Parameter(torch.zeros(()))\n"
    added += "        self.heads = nn.ModuleList([nn.Linear(1, 1, bias=False)])\n"
    Path("bonus_dqn.py").write_text(Path(dqn.__file__).read_text().replace(line, line + added))
    upgrade.upgrade(old, "bonus_dqn.py")
    saved = checkpoint(old)
    assert (saved["weights"]["bonus"], saved["weights"]["heads.0.weight"]) == (2, 1)
    assert saved["attributes"]["visits"] == 7


def test_refusals_change_nothing(refusal):
    def misshape_a_moment(saved):
        saved["others"]["optimizer"]["state"][0]["exp_avg"] = torch.zeros(3)

    old = copy_of("format-3/dqn")
    assert "Give the folder of a run" in refusal("nowhere")
    assert "is not a Python file" in refusal(old, "--script", "nothing.py")
    assert "run of dqn" in refusal(old, "--script", shutil.copy(sac.__file__, "my_sac.py"))
    with filelock.FileLock(old / ".lock"):
        assert "Another process" in refusal(old)
    rewrite(old, misshape_a_moment, ["checkpoint.pt"])  # the policy fits, and must wait for it
    assert "checkpoint.pt does not fit" in refusal(old)
    rewrite(old, lambda saved: saved["args"].update(hidden_sizes=(3,)))
    assert "policy.pt does not fit" in refusal(old)
    rewrite(old, lambda saved: saved.update(format=99))
    assert "newer than this release" in refusal(old)
    rewrite(old, lambda saved: saved.update(algorithm="os"))
    assert "--script" in refusal(old)
    (old / "policy.pt").write_bytes(b"half a file")
    assert "damaged" in refusal(old)
