"""DQN's equations, and all that dqn.py and rainbow.py promise alike."""

import json
from itertools import groupby

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import tensor

import dqn
import probes
import rainbow
from bare_agents import agent_of, replay_of, transition
from harness import charts, checkpoint, one_step, only, ready_slots, stored, weights


@pytest.fixture(params=[dqn, rainbow], ids=["dqn", "rainbow"])
def script(request):
    return request.param


def greedy(script):
    return {"noisy": False} if script is rainbow else {}


def test_td_target():
    rewards, discounts, next_qs = tensor([1.0, 1]), tensor([0.99, 0]), tensor([[2.0, 3], [2, 3]])
    targets = dqn.td_target(rewards, discounts, next_qs, next_qs.argmax(1))
    assert targets.tolist() == pytest.approx([3.97, 1])


@pytest.mark.parametrize(("double", "target"), [(False, 3.97), (True, 2.98)])
def test_double_picks_with_the_online_network_and_values_with_the_target(
    script, train, spy, double, target
):
    plain = dict(distributional=False, dueling=False, noisy=False, n_step=1)
    run = train(double=double, norm_reward=False, **(plain if script is rainbow else {}))
    for network, qs in ((run.agent.online, [5.0, 4]), (run.agent.target, [2.0, 3])):
        *_, weight, bias = network.parameters()
        weight.data.zero_()
        bias.data.copy_(tensor(qs))
    targets = spy(script, "huber_loss", lambda arguments, _: arguments[1].tolist())
    run.agent.update(run.experience, 0)
    assert targets == [pytest.approx([target] * 8)]


def test_loss_is_robust(script, train):
    probe = {"rewards": [1000], "lengths": [1], "observations": "constant"}
    scalar = dict(distributional=False, prioritized=False) if script is rainbow else {}
    agent = train(probe, huber_delta=10, norm_reward=False, **scalar).agent
    assert agent.charts["losses/td_loss"] == pytest.approx(10 * (1000 - 5), rel=0.01)


@pytest.mark.parametrize("reward", [1, 1e6])
def test_by_default_neither_the_error_nor_the_gradient_is_clipped(script, reward):
    scalar = dict(distributional=False, dueling=False) if script is rainbow else {}
    agent = agent_of(script, script.Args(device="cpu", **scalar), Discrete(2))
    batch = [[0.0]], [0], [-1e3 * reward], [0.0], [[0.0]], *([[1.0]] if scalar else [])
    agent.learn(*map(torch.tensor, batch))
    bias = agent.online.advantage.output.bias if scalar else agent.online[-1].bias
    assert bias.grad[0] == pytest.approx(1e3 * reward, rel=0.01)


def test_game_presets_keep_their_papers_clips_and_exploration(script):
    for preset in script.PRESETS.keys() - {"vector"}:
        args = script.Args(preset=preset)
        assert (args.huber_delta, args.max_grad_norm, args.max_hold) == (1, 10, 1)
        assert getattr(args, "noisy_e", 0) == 0


def test_gradient_is_clipped(train):
    agent = train({"pays_for_action": True}, max_grad_norm=1e-3).agent
    gradient = torch.cat([x.grad.flatten() for x in agent.online.parameters()])
    assert gradient.norm() == pytest.approx(1e-3, 1e-3)


def test_target_period_is_in_timesteps(script, train, spy):
    steps = spy(script.Environments, "step")
    copies = spy(script, "polyak_update", lambda *_: len(steps))
    train(
        total_timesteps=1010, learning_starts=490, target_network_frequency=501, train_frequency=10
    )
    assert copies == [501, 1002]


@pytest.mark.parametrize("tau", [1, 0.25])
def test_target_copy(train, tau):
    start = train(total_timesteps=16).agent
    after = train(total_timesteps=20, tau=tau, learning_rate=0.1).agent
    networks = (start.target, after.online, after.target)
    for old, online, new in zip(*(x.parameters() for x in networks), strict=True):
        assert not torch.equal(old, online)
        torch.testing.assert_close(new, old.lerp(online, tau))


@pytest.mark.parametrize("envs", [1, 3, 8])
def test_schedules_follow_timesteps_not_vector_steps(script, train, spy, envs):
    copies = spy(script, "polyak_update")
    epsilons = spy(script, "epsilon_at", lambda arguments, result: (arguments[1], result))
    rates = spy(script.Agent, "learn", lambda call, _: call[0].optimizer.param_groups[0]["lr"])
    samples = spy(script.Replay, "sample")
    exploration = dict(exploration_fraction=0.5, end_e=0.2, learning_starts=24, **greedy(script))
    run = train(num_envs=envs, total_timesteps=240, learning_rate=0.01, **exploration)
    assert (run.results["updates"], len(copies)) == (54, 22)
    assert [dict(epsilons)[t] for t in (0, 48, 120, 216)] == pytest.approx([1, 0.68, 0.2, 0.2])
    progress, slack = np.arange(28, 241, 4) / 240, 1.001 * envs / 240
    assert rates == pytest.approx(0.01 * (1 - progress), abs=0.01 * slack)
    if script is rainbow:
        betas = [beta for _, _, beta in samples]
        assert betas == pytest.approx(0.4 + 0.6 * progress, abs=0.6 * slack)


@pytest.mark.parametrize(
    "script, apex, epsilons",
    [(dqn, {}, [0.3] * 2), (rainbow, {}, [0.3] * 2), (dqn, {"apex_epsilons": True}, [0.4, 0.4**8])],
)
def test_share_of_random_actions_is_epsilon(script, train, apex, epsilons):
    agent = train(end_e=0.3, **apex, **greedy(script)).agent
    actions = torch.stack([agent.act(torch.zeros(2, 1)) for _ in range(1500)])
    changed = actions != agent.act(torch.zeros(2, 1), deterministic=True)
    assert (2 * changed.float().mean(0)).tolist() == pytest.approx(epsilons, abs=0.06)


@pytest.mark.parametrize(
    "max_hold, epsilon, shares",
    [(10_000, 1, [1 / 2, 1 / 6]), (2, 1, [1 / 2, 1 / 2]), (10_000, 0.5, [7 / 8, 5 / 72])],
)
def test_random_action_is_held_longer_while_epsilon_is_high(
    script, monkeypatch, max_hold, epsilon, shares
):
    """P(length ≥ n) is n^(-1/ε). A greedy action has the length 1."""
    monkeypatch.setattr(script, "epsilon_at", lambda *_: epsilon)
    agent = agent_of(script, script.Args(device="cpu", max_hold=max_hold), Discrete(50))
    script.seed_process(0)
    holds = [[] for _ in range(3000)]
    first, lengths = agent.act(torch.zeros(3000, 1), holds=holds), np.array(list(map(len, holds)))
    assert [np.mean(lengths == left) for left in (0, 1)] == pytest.approx(shares, abs=0.03)
    repeated = (agent.act(torch.zeros(3000, 1), holds=holds) == first).numpy()
    assert repeated[lengths > 0].all() and repeated[lengths == 0].mean() < 0.5


@pytest.mark.parametrize("length, longest", [(200, range(30, 1000)), (1, range(18))])
def test_training_holds_an_action_but_never_past_its_episode(train, length, longest):
    train({"lengths": [length]}, total_timesteps=1000, learning_starts=1000)
    assert max(len(list(run)) for _, run in groupby(probes.opened[0].seen)) in longest


def test_actions_that_start_below_zero(script, train):
    run = train({"actions": "from -1", "lengths": [9]}, eval_episodes=1, **greedy(script))
    assert set(probes.opened[0].seen[:16]) == {-1, 0, 1}  # the probe checks the rest itself
    assert run.results["eval"] == {"deterministic": [9], "stochastic": [9]}


def test_frozen_lake_is_one_hot(train):
    observations = stored(train(env_id="FrozenLake-v1", eval_episodes=1))[0]
    assert observations.shape[1] == 16 and (observations.sum(1) == 1).all()


def test_users_own_images(script, train):
    kinds = ("picture", "picture, channels first")
    runs = [train({"observations": kind, "lengths": [5]}, eval_episodes=1) for kind in kinds]
    frames = runs[0].experience.frames
    image = script.as_images(torch.from_numpy(frames[:1, None]), runs[0].envs.spaces[0])
    assert (frames.dtype, image.shape[1:]) == (np.uint8, (3, 12, 14))
    assert image[0, :, 0, 0].tolist() == [0, 1, 2]
    assert torch.equal(*(weights(run.folder) for run in runs))


def test_convolutions_that_do_not_fit(train):
    with pytest.raises(RuntimeError, match="Kernel size can't be greater than actual input size"):
        train({"observations": "picture"}, convolutions="nature")


def test_lost_life_stops_the_bootstrap_and_the_game_goes_on(script, train):
    atari = dict(terminal_on_life_loss=True, clip_rewards=True)
    run = train(env_id="probes:Lives-v0", gamma=0.5, **atari, **one_step(script, 24))
    observations, _, rewards, discounts, _ = stored(run)
    assert charts(run.folder)["charts/episodic_return"] == [30] * 4
    assert observations[:, 0].tolist() == [0, 1, 2, 3, 4, 5] * 4
    assert (rewards.tolist(), discounts.tolist()) == ([0, 1] * 12, [0.5, 0] * 12)


def test_preset_follows_the_environment_and_flags_win(script, main):
    pytest.importorskip("minatar", reason="needs the minatar extra")
    vector, atari = script.Args(), script.Args(env_id="ALE/Pong-v5")
    assert (vector.clip_rewards, atari.clip_rewards, atari.learning_rate) == (False, True, 6.25e-5)
    assert script.Args(preset="atari", buffer_size=vector.buffer_size).buffer_size == 100_000
    short = dict(total_timesteps=40, learning_starts=20, eval_episodes=1, eval_max_steps=20)
    main(env_id="MinAtar/Breakout-v1", batch_size=vector.batch_size, run_dir="a", **short)
    main(resume="a", total_timesteps=50)
    with open("a/args.json") as file:
        saved = json.load(file)
    assert (saved["preset"], saved["target_network_frequency"], saved["batch_size"]) == (
        "minatar",
        {"dqn": 1_000, "rainbow": 500}[script.__name__],
        vector.batch_size,
    )
    assert saved["learning_starts"] == 20


def test_named_preset_wins_over_the_environment_and_survives_resuming(script, main):
    pytest.importorskip("minatar", reason="needs the minatar extra")
    for preset, clips in (("vector", False), ("atari", True)):
        short = dict(env_id="MinAtar/Breakout-v1", buffer_size=100, eval_episodes=0)
        main(preset=preset, run_dir=preset, total_timesteps=5, **short)
        main(resume=preset, total_timesteps=10, **short)
        saved = checkpoint(preset)["args"]
        assert (saved["preset"], saved["clip_rewards"]) == (preset, clips)
        assert tuple(saved["hidden_sizes"]) == script.Args(preset=preset).hidden_sizes


@pytest.mark.parametrize("shape", [(8, 8, 12), (12, 8, 8)])
def test_board_with_more_channels_than_rows(script, shape):
    frames = torch.zeros(1, 1, 12 * 8 * 8)
    assert script.as_images(frames, Box(0, 1, shape, bool)).shape == (1, 12, 8, 8)


def test_atari_stores_each_frame_once_and_rebuilds_what_the_agent_saw(script, train):
    pytest.importorskip("ale_py", reason="needs the atari extra")
    short = dict(eval_episodes=1, eval_max_steps=5, train_frequency=50, **one_step(script, 150))
    run = train(env_id="ALE/Breakout-v5", **short)
    replay = run.experience
    observations, _, _, discounts, _ = stored(run)
    np.testing.assert_equal(observations, [step.observation for step in run.added])
    assert observations.shape == (150, 4 * 84 * 84)
    assert sum(column.nbytes for column in replay.columns().values()) / replay.filled < 7100
    assert (discounts == 0).sum() > len(charts(run.folder).get("charts/episodic_return", []))
    np.testing.assert_equal(stored(train(resume=run.folder)), stored(run))
    ale = script.make_env(run.args).unwrapped.ale
    assert ale.getFloat("repeat_action_probability") == 0
    assert ale.getInt("max_num_frames_per_episode") == 108_000


ENDINGS = st.sampled_from(["on"] * 5 + ["terminated", "truncated", "life lost", "discarded"])


@given(
    script=st.sampled_from([dqn, rainbow]),
    steps=st.lists(st.tuples(st.integers(0, 1), ENDINGS), min_size=30, max_size=120),
    length=st.integers(9, 40),
    history=st.sampled_from([1, 4]),
    n=st.integers(1, 4),
)
def test_replay_equals_whole_episodes_kept_in_lists(script, steps, length, history, n):
    n, extra = (n, {"n_step": n}) if script is rainbow else (1, {})
    args = script.Args(buffer_size=2 * length, num_envs=2, gamma=0.5, frame_stack=history, **extra)
    replay = replay_of(script, args)
    lanes = [[], []]  # each environment's episodes
    written = [0, 1000]  # a frame is its number in its lane, so that no two are alike

    def new_frame(env):
        written[env] += 1
        return written[env]

    def stack(episode, t):
        return tuple(episode["frames"][max(0, i)] for i in range(t - history + 1, t + 1))

    for env, ending in steps:
        lane = lanes[env]
        if not lane or lane[-1]["over"]:
            if ending == "discarded":
                continue
            lane.append({"frames": [new_frame(env)], "discounts": []})
        episode, terminated = lane[-1], ending in ("terminated", "life lost")
        episode["over"] = ending not in ("on", "life lost")
        if ending == "discarded":
            replay.add(transition(script, env=env, envs=2, valid=False, done=True))
        else:
            episode["frames"].append(new_frame(env))
            now, after = (stack(episode, len(episode["discounts"]) + t) for t in (0, 1))
            episode["discounts"].append(0 if terminated else 0.5)
            step = dict(env=env, envs=2, terminated=terminated, done=episode["over"])
            replay.add(transition(script, now, after, action=now[-1] % 7, reward=now[-1], **step))

    allowed, required = set(), set()
    for env, lane in enumerate(lanes):
        for episode in lane:
            frames, discounts = episode["frames"], episode["discounts"]
            for t in range(len(discounts) - (0 if episode["over"] else n - 1)):
                end = min(t + n, len(discounts))
                total = sum(frames[i] * np.prod(discounts[t:i]) for i in range(t, end))
                whole = (frames[t] % 7, total, np.prod(discounts[t:end]))
                row = (*stack(episode, t), *whole, *stack(episode, end))
                allowed.add(row)
                if frames[t] - history + 1 > written[env] - length:
                    required.add(row)
    torch.manual_seed(0)
    slots = ready_slots(replay)
    assume(len(slots) or required)
    rows = np.column_stack(list(replay.transitions(slots).values()))
    assert required <= set(map(tuple, rows)) <= allowed
    drawn = replay.sample(2000) if script is dqn else replay.sample(2000, 1)[0]
    assert set(drawn) == set(slots)


@only(dqn)
def test_default_values_stay_below_the_best_return_on_one_hot_states(script):
    task = dict(env_id="Taxi-v4", total_timesteps=40_000, num_envs=8, eval_episodes=0)
    random_play = dict(end_e=1.0, anneal_lr=False)  # which leaves the most actions unchecked
    script.train(script.Args(**task, **random_play, run_dir="taxi"))
    agent = script.load_policy("taxi").agent
    values = agent.value_scale.mean + agent.value_scale.unit * agent.online(torch.eye(500))
    assert values.amax(1).median() < 20  # a delivery pays 20, and ends the episode
