"""The benchmark of the time to a score: its clock, its runs and its table."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

import ppo_discrete
from benchmarks.programs import Finished
from benchmarks.records import RESULTS, read_rows
from benchmarks.time_to_score import race, racers
from benchmarks.time_to_score.goals import GOALS
from harness import ROOT

# Every episode of CartPole lasts 8 steps or more, and none more than 500.
SHORT = replace(GOALS["rainbow-acrobot"], env_id="CartPole-v1", frequency=20, episodes=2, budget=70)


@pytest.mark.parametrize(
    "scores, reached, ended",
    [([7, 8], True, 30), ([9, 6, 7, 7], True, 60), ([7, 6, 7, 6, 7], False, 70)],
)
def test_clock_stops_for_evaluations_and_ends_at_a_goal_held_twice_or_the_limit(
    scores, reached, ended, monkeypatch
):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(racers, "time", SimpleNamespace(time=lambda: clock.now))
    judge = racers.Judge(replace(SHORT, score=7, minutes=1))

    def score(act):
        clock.now += 1000
        return scores[len(judge.scores)]

    judge.score = score
    with pytest.raises(Finished):
        for timesteps in range(15, 1000, 15):
            clock.now += 10
            judge.check(timesteps, None)
    assert (judge.reached, judge.ended) == (reached, ended)


@pytest.mark.parametrize("score, timesteps, evaluations", [(8, 40, 2), (501, 70, 3)])
def test_script_runs_to_the_goal_or_its_budget(score, timesteps, evaluations):
    judge = racers.Judge(replace(SHORT, score=score))
    with pytest.raises(Finished) if score == 8 else nullcontext():
        racers.ours(judge.goal, 1, judge)
    assert (judge.timesteps, len(judge.scores)) == (timesteps, evaluations)


def test_ppo_is_judged_once_it_has_learned_from_a_whole_rollout(spy):
    judge = racers.Judge(replace(SHORT, script="ppo_discrete", score=501, frequency=1024))
    updates = spy(ppo_discrete.Agent, "update")
    judged = spy(judge, "score", lambda *_: len(updates))
    racers.ours(replace(judge.goal, budget=3 * 1024), 1, judge)
    assert judged == [1, 2, 3]


@pytest.mark.parametrize(
    "peer, cells",
    [
        ("1,90 1,30 0,900", "90 s (2k) / 30 s (2k) / not by 900 s (2k) | 4.5× |"),
        ("1,90 0,910 0,900", "90 s (2k) / not by 910 s (2k) / not by 900 s (2k) | over 45.0× |"),
        ("1,90 1,30", "90 s (2k) / 30 s (2k) |  |"),
    ],
)
def test_table_compares_medians_and_names_runs_that_missed(peer, cells):
    rows = []
    for library, outcomes in {"ours": "1,10 1,50 1,20", "sb3": peer}.items():
        for seed, outcome in enumerate(outcomes.split(), 1):
            values = ["sac-hopper", library, seed, *outcome.split(","), 2000, "abc", "", ""]
            rows.append(dict(zip(race.COLUMNS, values, strict=True)))
    table = race.table(rows)
    assert f"| 10 s (2k) / 50 s (2k) / 20 s (2k) | {cells} abc |" in table
    assert "| −100 | not run | not run |  |" in table


def test_published_table_is_of_the_committed_runs():
    rows = read_rows(RESULTS / "time-to-score.csv", race.COLUMNS)
    assert race.table(rows) in (ROOT / "benchmarks/README.md").read_text("utf-8")
