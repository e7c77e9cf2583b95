"""What every script promises about seeds, run folders, stopping, resuming and evaluation."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import dqn
import ppo_continuous
import probes
from harness import (
    PPOS,
    ROOT,
    charts,
    checkpoint,
    finish,
    flags,
    one_of_each,
    results,
    settings,
    start,
    wait_until,
    weights,
)
from probes import RANDOM

PPO_CHARTS = "policy_loss value_loss entropy approx_kl clipfrac explained_variance"
CHARTS = {
    **{script.ALGORITHM: PPO_CHARTS for script in PPOS},
    "sac": "qf_loss actor_loss q_values alpha entropy",
    "dqn": "td_loss q_values",
    "rainbow": "td_loss q_values clipped_mass noise_scale priority_spread",
}


def rate_flag(script):
    return "q_lr" if script.ALGORITHM == "sac" else "learning_rate"


def test_same_seed_same_weights_with_or_without_evaluation(train):
    first = weights(train(RANDOM).dir)
    assert torch.equal(weights(train(RANDOM).dir), first)
    evaluated = train(RANDOM, eval_episodes=2, eval_frequency=10)
    assert len(charts(evaluated.dir)["eval/stochastic_return"]) == 5
    assert torch.equal(weights(evaluated.dir), first)
    assert not torch.equal(weights(train(RANDOM, seed=2).dir), first)


@one_of_each
def test_worker_processes_give_the_same_weights(train):
    runs = [train(RANDOM, num_envs=2, async_envs=workers) for workers in (False, True)]
    assert len(runs[1].envs.vector.unwrapped.processes) == 2
    assert torch.equal(weights(runs[0].dir), weights(runs[1].dir))


def test_neighbouring_seeds_and_evaluation_share_no_stream(train):
    draws = []
    for seed in (0, 1):
        train(RANDOM, num_envs=4, seed=seed, eval_episodes=4)
        # Both kinds of evaluation play the same episodes, so the last reset repeats one.
        draws += [draw for probe in probes.opened for draw in probe.draws[:-1]]
    assert len(set(draws)) == len(draws) == 2 * 4 * (3 + 1)


def test_number_of_environments_changes_no_update_count(train):
    counts = {train(num_envs=n, total_timesteps=96).results["updates"] for n in (1, 3, 8)}
    assert len(counts) == 1 and counts.pop() > 0


def test_run_folder(script, train):
    few_updates = dict(num_steps=500) if script in PPOS else dict(learning_starts=990)
    run = train(RANDOM, eval_episodes=3, run_dir=None, total_timesteps=1000, **few_updates)
    assert run.dir.match(f"runs/probes-Probe-v0__{script.ALGORITHM}__1__*")
    assert results(run.dir) == run.results
    assert list(run.results) == ["global_step", "updates", "train_seconds", "eval"]
    assert [len(run.results["eval"][mode]) for mode in ("deterministic", "stochastic")] == [3, 3]
    saved = json.loads((run.dir / "args.json").read_text())
    assert (saved["total_timesteps"], saved["versions"]["numpy"]) == (1000, np.__version__)
    for name in ("policy.pt", "checkpoint.pt"):
        assert torch.load(run.dir / name, weights_only=True)["format"] == 4
    expected = {f"losses/{name}" for name in CHARTS[script.ALGORITHM].split()}
    scales = {"rainbow": "v_min v_max", "ppo_continuous": "reward_scale gamma"}
    expected |= {f"charts/{x}" for x in scales.get(script.ALGORITHM, "reward_scale").split()}
    expected |= {"charts/clipped_observations"}
    expected |= {"charts/SPS", "charts/episodic_return", "charts/episodic_length"}
    assert set(charts(run.dir)) == expected | {
        "eval/deterministic_return",
        "eval/stochastic_return",
    }


@one_of_each
def test_threads_reach_torch(train, spy):
    threads = spy(probes.Probe, "step", lambda *_: torch.get_num_threads())
    for count in (2, 1):
        train(threads=count, total_timesteps=2)
        assert threads[-1] == count


def test_stopped_and_resumed_equals_never_stopped(script, train):
    probe = {"lengths": [5], "pays_for_action": True}
    whole = train(probe, total_timesteps=96)
    with pytest.raises(KeyboardInterrupt):
        train(probe | {"fault": "stop at reset", "fault_at": 35}, total_timesteps=96, run_dir="a")
    assert checkpoint("a")["global_step"] == 35
    resumed = train(resume="a", env_kwargs={"fault": None})
    assert resumed.results["updates"] == whole.results["updates"]
    assert torch.equal(weights("a"), weights(whole.dir))
    assert charts("a")["charts/episodic_return"] == charts(whole.dir)["charts/episodic_return"]


def test_new_learning_rate_is_used_on_resume(script, train):
    folder, name = train().dir, rate_flag(script)
    branches = [
        train(resume=folder, run_dir=f"rate {rate}", total_timesteps=72, **{name: rate}).dir
        for rate in (1e-2, 1e-4)
    ]
    assert not torch.equal(*map(weights, branches))
    assert checkpoint(folder)["global_step"] == 48


def test_checkpoint_frequency(script, train, spy):
    files = spy(script, "write_file")
    train(checkpoint_frequency=20)
    saves = [content["global_step"] for path, content in files if path.name == "checkpoint.pt"]
    assert saves == [1, 20, 40, 48]  # the first shows at once that the run can be saved


def test_evaluation_does_not_favour_short_episodes(train):
    together = train({"lengths": [1, 100]}, num_envs=4, eval_episodes=4)
    assert together.results["eval"]["deterministic"] == [1, 1, 100, 100]
    in_turn = train({}, env_id="probes:ShortOrLong-v0", eval_episodes=4)
    assert sorted(in_turn.results["eval"]["deterministic"]) == [1, 1, 100, 100]


def test_run_trained_without_evaluation_can_be_evaluated(script, train):
    returns = script.evaluate(script.Args(evaluate=train({"lengths": [2]}).dir))
    assert returns == {"deterministic": [2] * 10, "stochastic": [2] * 10}


def test_policy_needs_only_its_own_file(script, train, tmp_path):
    shutil.copy(train(RANDOM).dir / "policy.pt", tmp_path)
    before = torch.get_rng_state()
    policy = script.load_policy(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
    assert len({str(policy.reset() or policy([0.5])) for _ in range(20)}) == 1
    assert len({str(policy([0.5], deterministic=False)) for _ in range(500)}) > 1
    with pytest.raises(script.RunError, match="size 2"):
        policy([0.5, 0.5])


@one_of_each
def test_every_video_moves_and_is_not_black(train):
    imageio = pytest.importorskip("imageio.v2", reason="needs the video extra")
    videos = sorted((train(RANDOM, eval_episodes=2, capture_video=True).dir / "videos").iterdir())
    assert len(videos) == 2  # one for each kind of evaluation
    for video in videos:
        brightness = [frame.mean() for frame in imageio.mimread(video)]
        assert brightness == pytest.approx([64, 127, 191, 255, 64] * 2, abs=5)


@one_of_each
def test_evaluating_a_run_keeps_its_videos(script, train):
    pytest.importorskip("imageio.v2", reason="needs the video extra")
    folder = train(RANDOM, eval_episodes=1, capture_video=True).dir
    before = {video: video.read_bytes() for video in folder.rglob("*.mp4")}
    script.evaluate(script.Args(evaluate=folder, eval_episodes=2, capture_video=True))
    assert {video: video.read_bytes() for video in before} == before
    assert len(list(folder.rglob("*.mp4"))) == 4


@one_of_each
def test_lone_copy_trains_stops_resumes_and_evaluates(script, tmp_path):
    name = Path(shutil.copy(script.__file__, tmp_path / "my copy.py"))
    env_id = script.Args().env_id
    values = settings(script, env_id=env_id, total_timesteps=10**9, checkpoint_frequency=24)
    process = start(name, *flags(values), "--run-dir", "my run", cwd=tmp_path)
    wait_until(
        lambda: Path("my run/results.json").exists() and results("my run")["global_step"] > 48,
        process,
    )
    process.send_signal(signal.SIGTERM)
    assert "my run" in finish(process, code=143)
    more = flags(dict(total_timesteps=results("my run")["global_step"] + 48, eval_episodes=2))
    trained = finish(start(name, "--resume", "my run", *more, cwd=tmp_path))
    report = finish(start(name, "--evaluate", "my run", cwd=tmp_path))
    assert report in trained
    assert "deterministic" in report


@pytest.mark.parametrize("script, workers", [(dqn, False), (ppo_continuous, True)])
def test_ctrl_c_while_the_environment_hangs(script, tmp_path, workers):
    shutil.copy(ROOT / "tests/envs/probes.py", tmp_path)
    probe = {"fault": "hang", "fault_at": 30, "marker": "hanging"}
    values = settings(script, probe, run_dir="a", async_envs=workers)
    process = start(script.__file__, *flags(values), cwd=tmp_path)
    wait_until(Path("hanging").exists, process)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does: workers get it too
    finish(process, code=130)
    assert checkpoint("a")["global_step"] == 29


def test_signal_during_an_update_waits_for_its_end(script, train, spy):
    spy(script.Agent, "learn", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(run_dir="a")
    first = (24, 4) if script in PPOS else {"sac": (17, 1)}.get(script.ALGORITHM, (20, 1))
    assert (checkpoint("a")["global_step"], checkpoint("a")["updates"]) == first
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_kill_while_saving_leaves_the_previous_checkpoint(script, train):
    folder = train().dir

    def die_halfway(content, file, save=torch.save):
        if "experience" not in content:
            return save(content, file)
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        torch.save = die_halfway
        try:
            train(resume=folder, total_timesteps=72)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert checkpoint(folder)["global_step"] == 48
    assert train(resume=folder, total_timesteps=72).results["global_step"] == 72
