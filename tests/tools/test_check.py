"""onefile-rl-check names each fault that is planted in a small environment, and no other."""

import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import ppo_recurrent
from benchmarks.odd_tasks import Bet
from broken import BREACHES, SOUND, Breaching
from harness import only
from onefile_rl import check
from onefile_rl.check import findings, random_play
from planted import Needle, Planted, Wall


@pytest.fixture(autouse=True)
def briefly(monkeypatch, request):
    if "time_and_memory" not in request.node.name:
        monkeypatch.setattr(check, "costs", lambda *_: "")
    monkeypatch.setattr(check, "STEPS", 3_000)
    for module in (findings, random_play):
        monkeypatch.setattr(module, "LONGEST", 1_000)


@pytest.fixture
def command(monkeypatch, capsys):
    """Its exit status, and what it printed."""

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["onefile-rl-check", *words])
        try:
            check.main()
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return call


@pytest.mark.parametrize(
    "fault, words, fails",
    [
        ("limit", "at exactly step 20, and random play cannot tell why", False),
        ("swapped", "`truncated` at", False),
        ("last seed", "training would see only that one", True),
        ("seed 0", "training would see only that one", True),
        ("vector reward", "Weigh a vector's parts", True),
        ("None at the end", "it is None", True),
        ("edits action", "edits its action in place", False),
        ("limit and falls", "`terminated` at exactly step 20: a time limit", True),
        ("NaN reward", "Non-finite reward", True),
        ("NaN observation", "Non-finite observation", True),
        ("misshapen", "is not in Box", True),
        ("clock", "the observation tells the time", False),
        ("endless", "had not ended after 1,000 steps", False),
        ("unseeded", "do not repeat", False),
        ("reused", "it is reused", False),
        ("outside", "outside its space", False),
        ("constant", "constant, counting from 0: 2", False),
        ("outlier", "1e+06 in feature 2", False),
        ("same reward", "always the same, 0. Random play found nothing", False),
        ("rare reward", "very rare", False),
        ("idle", "actions change nothing", False),
        ("half idle", "parts of the action change nothing: 1", False),
    ],
)
def test_planted_fault_is_named(fault, words, fails):
    report = check.check(make_env=lambda: Planted(fault))
    (finding,) = (x for x in report.findings if not x.text.startswith("gymnasium's"))
    assert words in finding.text and finding.remedy and report.passed != fails


@only(ppo_recurrent)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("breach", BREACHES)
def test_what_stops_a_script_is_a_fault_with_its_cause(train, breach):
    (finding,) = check.check("broken:Breaching-v0", {"breach": breach}).findings
    assert finding.is_fault and BREACHES[breach].words in finding.text
    with pytest.raises(Exception):  # noqa: B017, as any loud error will do
        train(**Breaching.settings(breach))


@only(ppo_recurrent)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("breach", SOUND)
def test_what_a_script_takes_is_no_fault(train, monkeypatch, breach):
    monkeypatch.setattr(check, "STEPS", 100)
    assert check.check("broken:Breaching-v0", {"breach": breach}).passed
    assert train(**Breaching.settings(breach)).agent.updates


@pytest.mark.parametrize(
    "make_env, words",
    [
        (lambda: gym.wrappers.NormalizeObservation(Planted()), "NormalizeObservation"),
        (lambda: Breaching("four values"), "terminated, truncated"),  # with no wrapper to unpack it
    ],
)
def test_breach_in_what_a_function_builds_is_named(make_env, words):
    (finding,) = check.check(make_env=make_env).findings
    assert finding.is_fault and words in finding.text


def test_sound_environment_gets_its_return_and_a_command(command):
    status, printed = command("Planted-v0", "--env-kwargs", '{"fault": "it\'s fine"}')
    assert status == 0 and "No fault" in printed and "random policy's return is -" in printed
    words = shlex.split(printed.partition("To train: ")[2])
    assert words[2:] == [
        *("ppo_continuous", "--env-id", "Planted-v0", "--env-kwargs", '{"fault": "it\'s fine"}')
    ]


@pytest.mark.parametrize("discrete, script", [(True, "rainbow"), (False, "sac")])
def test_very_rare_loss_gets_a_script_that_counts_it(discrete, script):
    report = check.check(make_env=lambda: Bet(discrete))
    assert report.command.startswith(script) and "A rare reward, -2500" in str(report)


def test_wall_that_skill_passes_is_only_a_note():
    report = check.check(make_env=Wall)
    assert report.passed and "To train" in str(report)
    assert "If it is a death" in report.findings[0].remedy


def test_one_paying_action_and_a_rounded_reading_are_nothing_wrong():
    texts = [finding.text for finding in check.check(make_env=Needle).findings]
    assert [text.partition(":")[0] for text in texts] == ["Rewards are very rare"]


@pytest.mark.parametrize(
    "env_id, words",
    [
        (
            "Taxi-v4",
            ["ppo_discrete.py's 100,000 timesteps", "rainbow.py's replay would take 203 MB"],
        ),
        ("Pendulum-v1", ["ppo_continuous.py's 150,000", "36 MB with all its 1,000,000"]),
    ],
)
def test_time_and_memory_are_estimated(env_id, words):
    costs = check.check(env_id).costs
    assert all(x in costs for x in words), costs
    assert not list(Path().iterdir())


def test_fault_sets_the_status_and_an_exception_keeps_its_traceback(command):
    status, printed = command("Planted-v0", "--env-kwargs", '{"fault": "limit and falls"}')
    assert status == 1 and "FAULT" in printed and "To train" not in printed
    with pytest.raises(ZeroDivisionError):
        command("Planted-v0", "--env-kwargs", '{"fault": "raises"}')


@pytest.mark.parametrize(
    "env_id, ending",
    [
        ("CartPole-v1", "ppo_discrete --env-id CartPole-v1"),
        ("Blackjack-v1", "ppo_discrete --env-id Blackjack-v1"),
        ("Taxi-v4", "--action-masks"),
        ("CartPoleNoVel-v1", "ppo_recurrent --env-id CartPoleNoVel-v1"),
    ],
)
def test_gymnasiums_tasks_pass(command, env_id, ending):
    status, printed = command(env_id)
    assert status == 0 and printed.strip().endswith(ending)


@pytest.mark.parametrize(
    "words, cause",
    [
        (["Nonsense-v0"], "module:Name-v0"),
        (["nowhere:Thing-v0"], "No module named 'nowhere'"),
        (["external_env:External-v0"], "is a vector environment"),
        (["CartPole-v1", "--env-kwargs", "{a:1}"], "not JSON"),
        (["CartPole-v1", "--env-kwargs", "[1]"], "JSON object"),
        (["CartPole-v1", "--env-kwargs", '{"gravty": 1}'], "gravty"),
        (["CartPole-v1", "--seconds", "0"], "--seconds"),
    ],
)
def test_bad_arguments_are_refused(command, words, cause):
    status, _ = command(*words)
    assert status.startswith("error: ") and cause in status
