"""One odd number ruins nothing. benchmarks/odd_numbers.py runs these tasks at full size."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

import dqn
import ppo_continuous
import ppo_discrete
import probes
import rainbow
import sac
from benchmarks import odd_numbers
from benchmarks.odd_tasks import Bet, Corridor, Cues, Gamble, Glitches
from harness import PPOS, is_discrete, only, output, value

REPLAY = dict(total_timesteps=500, learning_starts=300, batch_size=32)
Q_LEARNING = REPLAY | dict(train_frequency=1, learning_rate=1e-2)
PPO = dict(total_timesteps=1536, num_envs=8, num_steps=128, update_epochs=4, learning_rate=1e-2)


def succeeds(policy, env, seed):
    policy.reset()
    observation, flags = env.reset(seed=seed)[0], ()
    while not any(flags):
        observation, _, *flags, info = env.step(policy(observation))
    return info["is_success"]


def normalizer_of(script, agent):
    return next(x for x in agent.modules() if isinstance(x, script.Normalizer))


def success_rate(script, train, task, **changes):
    own = {sac: REPLAY | dict(policy_lr=3e-3, q_lr=1e-2), dqn: Q_LEARNING, rainbow: Q_LEARNING}
    budget = own.get(script, PPO) | dict(hidden_sizes=(32,)) | changes
    make_env = partial(task, is_discrete(script))
    policy, env = script.load_policy(train(make_env=make_env, **budget).folder), make_env()
    return np.mean([succeeds(policy, env, seed) for seed in range(20)])


@pytest.mark.parametrize(
    "oddity", [dict(length=10, cost=1_000), dict(shown="sensor")], ids=["cost", "nothing in range"]
)
def test_cue_is_learned_beside_an_odd_number(script, train, oddity):
    changes = {}
    if script is rainbow:
        changes["n_step"] = 1  # or six more cues blur each reward
    assert success_rate(script, train, partial(Cues, **oddity), **changes) >= 0.9


@pytest.mark.parametrize("prize", [100, -100])
def test_rare_reward_that_is_real_is_sought_or_avoided(script, train, prize):
    longer = dict(total_timesteps=3072, num_steps=512, gamma=0.5)
    if script not in PPOS:
        longer = dict(total_timesteps=1200, learning_starts=1000, batch_size=256)
    assert success_rate(script, train, partial(Gamble, prize=prize, length=1), **longer) == 1


@only(dqn, rainbow)
def test_bet_with_a_very_rare_loss_is_valued_in_full_by_default(script):
    given = dict(total_timesteps=22_000, num_envs=8, eval_episodes=0, run_dir="a")
    given["learning_starts"] = 10_000  # ten losses: the odds cannot be read from two or three
    script.train(script.Args(**given), make_env=partial(Bet, True))
    agent = script.load_policy("a").agent
    outputs = agent.online(torch.zeros(1, 1))
    values = agent.value_scale.unscaled(outputs) if script is dqn else agent.q_values(outputs)
    safe, bet = values[0].tolist()
    assert safe == pytest.approx(-2, abs=1) and safe - bet == pytest.approx(3, abs=1.5)


@pytest.mark.parametrize(
    "script, row",
    [
        *itertools.product([dqn, ppo_discrete], ["constants", "units"]),
        (rainbow, "constants"),
        (ppo_discrete, "spikes"),
    ],
    ids=lambda x: getattr(x, "ALGORITHM", x),
)
def test_row_of_the_benchmark_is_learned_by_default(script, row):
    assert odd_numbers.scored(script, odd_numbers.rows(script)[row], seed=1, episodes=20) == "100%"


def test_first_measurement_after_init_from_stands_alone(script, train):
    make = partial(partial, Cues, is_discrete(script))
    parent = train(make_env=make("price", scale=1000))
    once = dict(total_timesteps=24) if script in PPOS else {}
    agent = train(make_env=make("other units"), init_from=parent.folder, **once).agent
    assert normalizer_of(script, agent).std < 2 and agent.value_scale.std < 2


def test_goal_found_late_outranks_values_learned_on_noise(script, train):
    corridor = partial(Corridor, clock=itertools.count(1), opens=600)
    longer = {} if script in PPOS else dict(total_timesteps=1300)
    if script in (dqn, rainbow):
        longer |= dict(end_e=0.5, learning_rate=3e-3)
    assert success_rate(script, train, corridor, **longer) == 1


def test_one_reading_and_one_reward_leave_the_scales_as_they_were(script, train):
    def scales(timesteps):
        env_id = "CartPole-v1" if is_discrete(script) else "Pendulum-v1"
        task = partial(Glitches, env_id, itertools.count(1), timesteps, timesteps)
        once = dict(num_steps=400) if script in PPOS else dict(learning_starts=396)
        agent = train(make_env=task, total_timesteps=400, **once).agent
        inputs = normalizer_of(script, agent)
        return [*inputs.std.tolist(), agent.value_scale.std.item()]

    assert scales((3,)) == pytest.approx(scales(()), rel=0.1)


def test_values_stay_as_they_are_when_rewards_grow(script, train):
    frozen = dict(policy_lr=1e-12, q_lr=1e-12) if script is sac else dict(learning_rate=1e-12)
    if script is rainbow:
        frozen |= dict(distributional=False)
    if script in (dqn, rainbow):
        frozen |= dict(train_frequency=1, target_network_frequency=1000)
    first = train({"lengths": [3]}, norm_obs=False, **frozen)
    agent = train(resume=first.folder, env_kwargs={"rewards": [50]}, total_timesteps=240).agent
    assert agent.value_scale.unit > 10 * first.agent.value_scale.unit
    assert agent.charts["charts/reward_scale"] == agent.value_scale.unit
    assert value(agent, [1]) == pytest.approx(value(first.agent, [1]), abs=1e-3)
    for online, target in (("online", "target"), ("critics", "target_critics")):
        if hasattr(agent, target):
            pair = (getattr(agent, name).state_dict() for name in (online, target))
            torch.testing.assert_close(*pair)


@only(*PPOS)
def test_policy_stays_as_it_is_when_observations_move(script, train):
    first = train({"lengths": [4]}, learning_rate=1e-12, norm_reward=False)
    agent = train(resume=first.folder, env_kwargs={"lengths": [8]}, total_timesteps=96).agent
    assert normalizer_of(script, agent).mean > 3
    for count in (0, 3, 7):
        assert output(agent, [count]) == pytest.approx(output(first.agent, [count]), abs=1e-3)
    if script is ppo_continuous:
        actions = [x.act(torch.tensor([[7.0]]), True).item() for x in (agent, first.agent)]
        assert actions[0] == pytest.approx(actions[1], rel=1e-2)


def test_exploration_ignores_the_rewards_sign(script, train):
    def actions(reward):
        unlearned = dict(num_steps=96) if script in PPOS else dict(learning_starts=96)
        train({"rewards": [reward], "lengths": [20]}, total_timesteps=96, **unlearned)
        return np.ravel(probes.opened[0].seen).tolist()

    assert actions(-1) == actions(0) == actions(1e-6)
