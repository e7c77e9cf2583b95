"""onefile-rl-evaluate: the script's own episodes, with measures, videos and other tasks."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import dqn
import ppo_discrete
import ppo_recurrent
import probes
from harness import files, one_of_each, only, results
from onefile_rl import evaluate as tool
from onefile_rl.compare import compare
from onefile_rl.evaluate import evaluate
from onefile_rl.scripts import ToolError, import_file
from onefile_rl.wrappers import HELD_OUT, NextStep
from scored import Reporting
from simulator import env_kwargs, free_port, simulating

SHORT = {"lengths": [2]}


@pytest.fixture
def command(monkeypatch):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["onefile-rl-evaluate", *map(str, words)])
        tool.main()

    return call


def test_returns_are_those_of_the_runs_own_evaluation(train):
    run = train(probes.RANDOM, eval_episodes=3)
    found = evaluate(run.folder)
    assert found == results(run.folder / "evaluation")
    assert found.pop("success_rate") == {} and not any(found.pop("measures").values())
    assert found == run.results["evaluations"][-1]


class Masked(probes.Probe):
    """Allows one action, which changes at each step."""

    def mask(self):
        return {"action_mask": np.arange(2) == self.count % 2}

    def reset(self, **given):
        return super().reset(**given)[0], self.mask()

    def step(self, action):
        return *super().step(action)[:4], self.mask()


@only(dqn, ppo_recurrent)
def test_masks_are_obeyed(train):
    make = partial(Masked, "discrete", **probes.RANDOM)
    folder = train(make_env=make, action_masks=True).folder
    assert evaluate(folder, make_env=make, episodes=2)["eval"]["stochastic"] == [2, 2]
    assert (folder / "evaluation").exists()


GAME = dict(env_id="ALE/Breakout-v5", env_kwargs={"max_num_frames_per_episode": 100})


@only(ppo_discrete)
@pytest.mark.parametrize(
    "task",
    [dict(env_id="CartPole-v1", native_envs=True, num_envs=3), GAME, GAME | {"native_envs": True}],
    ids=["native", "atari", "native atari"],
)
def test_native_environments_and_atari_score_as_in_the_script(script, train, task):
    if "ALE" in task["env_id"]:
        pytest.importorskip("ale_py", reason="needs the atari extra")
    folder = train(**task, total_timesteps=24, update_epochs=1).folder
    found = evaluate(folder, episodes=2)
    assert found["eval"] == script.evaluate(script.Args(evaluate=folder, eval_episodes=2))
    assert ("lives" in found["measures"]["stochastic"]) == ("ALE" in task["env_id"])


@one_of_each
def test_each_number_in_info_is_summed_and_has_its_last_value(train):
    folder = train({"lengths": [3]}, env_id="scored:Reporting-v0").folder
    measures = evaluate(folder, episodes=2)["measures"]["deterministic"]
    assert measures.keys() == {"steps", "cost", "single", "byte", "flag", "numpy_flag", "early"}
    assert measures["cost"] == {"sum": [1.5, 1.5], "last": [0.5, 0.5]}
    assert measures["steps"] == {"sum": [1 + 2 + 3, 4 + 5 + 6], "last": [3, 6]}
    assert measures["early"] == {"sum": [1, 1], "last": [None, None]}


@only(dqn)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_measures_of_several_rows_are_of_the_episodes_that_were_scored(train, mode):
    rows = [partial(Reporting, "discrete", lengths=[length]) for length in (9, 2, 3)]
    found = evaluate(
        train(SHORT).folder,
        make_env=lambda: NextStep(SyncVectorEnv(rows, autoreset_mode=mode)),
        episodes=5,
        max_steps=6,
    )
    assert found["cut"]["stochastic"] == [True, False, False, True, False]
    assert found["measures"]["stochastic"]["cost"]["sum"] == [3, 1, 1.5, 3, 1]


@only(dqn)
def test_episode_whose_ending_is_lost_is_not_measured(train):
    folder = train(SHORT, env_id="scored:Reporting-v0").folder

    class Losing(Reporting):
        def step(self, action):
            *rest, info = super().step(action)
            return *rest, info | {"discard_step": len(self.seen) == 2}

    found = evaluate(folder, make_env=partial(Losing, "discrete", **SHORT), episodes=2)
    assert found["measures"]["deterministic"]["steps"]["last"] == [4, 6]
    assert "discard_step" not in found["measures"]["deterministic"]


@only(dqn)
def test_simulator_is_measured_and_a_baseline_plays_it(train):
    def play(client):
        client.start()
        for count in range(2):
            client.ask([count])
            client.pay(3)
        client.end([2], info={"cost": 5})

    port = free_port()
    task = dict(env_id="external_env:External-v0", env_kwargs=env_kwargs(port, True, timeout=20))
    with simulating(port, play):
        folder = train(**task, total_timesteps=4).folder
        found = evaluate(folder, episodes=2)
        _, rule = compare([folder], baselines={"rule": lambda observation: 0})
    assert found["measures"]["stochastic"]["cost"]["last"] == [5, 5]
    assert (rule.runs[0].deterministic, rule.runs[0].measures["cost (last)"]) == (6, 5)


@one_of_each
def test_success_rate_is_of_each_episodes_last_step(train, command, capsys):
    folder = train(SHORT, env_id="scored:Goal-v0").folder
    command(folder, "--episodes", 4)
    rates = results(folder / "evaluation")["success_rate"]
    assert rates == {"deterministic": 0.75, "stochastic": 0.25}
    assert "deterministic success 75%" in capsys.readouterr().out


@only(dqn)
def test_each_task_has_a_folder_and_the_runs_own_files_stay(train, command):
    folder = train(SHORT, eval_episodes=1, eval_frequency=24).folder
    before = files(folder)
    command(folder)
    command(folder, "--env-kwargs", '{"rewards": [7]}')
    command(folder, "--env-id", "probes:Lives-v0")
    evaluate(folder, make_env=partial(probes.Probe, "discrete", lengths=[5]))
    command(folder / "best", "--output", "new/best")
    scores = [results(x)["eval"]["deterministic"] for x in folder.glob("evaluation*")]
    assert sorted(scores) == [[2], [5], [14], [30]]
    assert results(folder / "evaluation")["eval"]["deterministic"] == [2]
    assert results("new/best")["global_step"] == 24
    assert before.items() <= files(folder).items()


@only(dqn)
def test_results_are_written_where_the_command_was_given(train):
    class Wandering(probes.Probe):
        def reset(self, **given):
            os.chdir(folder)
            return super().reset(**given)

    folder = train(SHORT).folder
    evaluate(folder, make_env=partial(Wandering, "discrete", **SHORT), output="here")
    assert Path.cwd() == folder.parent and results("here")["global_step"] == 48


@only(dqn)
def test_edited_copy_opens_its_run_and_the_stock_script_does_not(script, train, command):
    source = Path(script.__file__).read_text("utf-8").replace("nn.ReLU()", "nn.Tanh()")
    Path("tanh_for_evaluate.py").write_text(source, "utf-8")
    copy = import_file(Path("tanh_for_evaluate.py"))
    copy.train(copy.Args(total_timesteps=8, eval_episodes=2, run_dir="run", device="cpu"))
    with pytest.raises(SystemExit, match="--script"):
        command("run")
    command("run", "--script", "tanh_for_evaluate.py")
    assert results("run/evaluation")["eval"] == results("run")["eval"]


@only(dqn)
@pytest.mark.parametrize(
    "words, cause",
    [
        (["absent"], "absent.*missing"),
        (["run", "--output", "run"], "holds a run"),
        (["run", "--output", "theirs"], "other results"),
        (["run", "--output", "theirs/results.json/below"], "cannot write"),
        (["run", "--episodes", "0"], "--episodes"),
        (["run", "--env-kwargs", "{"], "not JSON"),
        (["run", "--env-kwargs", "[]"], "JSON object"),
        (["run", "--env-id", "Nowhere-v0"], "Nowhere"),
        (["run", "--env-id", "CartPole-v1"], "spaces"),
        (["run", "--env-id", "probes:Lives-v0", "--video"], "video"),
    ],
)
def test_bad_request_gets_a_message_and_writes_nothing(train, command, words, cause):
    train(SHORT, run_dir="run")
    Path("theirs").mkdir()
    Path("theirs/results.json").write_text(json.dumps({"accuracy": 1}))
    before = files(".")
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        command(*words)
    assert files(".") == before


@only(dqn)
def test_task_from_a_function_needs_it_again(train):
    make = partial(probes.Probe, "discrete", **SHORT)
    folder = train(make_env=make, env_id="Battery").folder
    with pytest.raises(ToolError, match="make_env="):
        evaluate(folder)
    evaluate(folder, make_env=make, env_id="Inventory")
    assert not (folder / "evaluation").exists()
    evaluate(folder, make_env=make, env_id="Battery")
    assert results(folder / "evaluation")["eval"]["deterministic"] == [2] * 10


@only(dqn)
@pytest.mark.parametrize("held_out", [False, True])
def test_every_video_moves_and_is_not_black(train, held_out):
    imageio = pytest.importorskip("imageio.v2", reason="needs the video extra")
    task = dict(env_id="probes:Probe-v0", env_kwargs=probes.RANDOM | {"actions": "discrete"})
    run = train(**dict(env_id=HELD_OUT, env_kwargs=task) if held_out else task, eval_episodes=2)
    assert evaluate(run.folder, video=True)["eval"] == run.results["eval"]
    videos = sorted((run.folder / "evaluation").glob("*.mp4"))
    assert [video.stem for video in videos] == ["48-deterministic", "48-stochastic"]
    for video in videos:
        brightness = [frame.mean() for frame in imageio.mimread(video)]
        assert brightness == pytest.approx([64, 127, 191, 255, 64, 127] * 2, abs=5)
