"""The README's recipes, run from its own text on smaller budgets."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest

import ppo_continuous
import sac
from harness import ROOT, SMALL, checkpoint, flags, results
from onefile_rl import export, sweep

README = (ROOT / "README.md").read_text("utf-8")
ENVIRONMENT, POLICY, EXPORT, RULES, STUDY = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
QUICK = SMALL[sac] | dict(total_timesteps=48, hidden_sizes=(8,), eval_episodes=1, device="cpu")


@pytest.fixture
def script():
    return sac


def run(recipe, replacements):
    for old, new in replacements.items():
        assert recipe.count(old) == 1
        recipe = recipe.replace(old, new)
    exec(recipe, names := {"QUICK": QUICK})
    return names


def test_own_environment_is_trained_evaluated_and_resumed(main, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_env.py").write_text(ENVIRONMENT)
    commands = re.findall(r"^python sac.py (.*runs/moon.*)", README, re.MULTILINE)
    start, score, resume, tune = (shlex.split(line, comments=True) for line in commands)
    main(*start, *flags(QUICK))
    capsys.readouterr()
    main(*score)
    (trained,) = results("runs/moon")["eval"]["deterministic"]
    assert f"{trained:.2f}" in capsys.readouterr().out
    main(*(word.replace("25_000", "64") for word in resume))
    saved = checkpoint("runs/moon")
    assert (saved["attributes"]["timesteps"], saved["args"]["env_kwargs"]) == (64, {"g": 1.6})
    main(*tune)
    assert checkpoint("runs/mars")["args"]["env_kwargs"] == {"g": 3.7}


def test_one_command_gives_a_figure_with_a_rule(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_env.py").write_text(ENVIRONMENT)
    Path("rules.py").write_text(RULES)
    (command,) = re.findall(r"^onefile-rl-sweep --seeds.*\n.*", README, re.MULTILINE)
    words = shlex.split(command.replace("\\\n", "").replace("1 2 3", "1"))
    quick = SMALL[ppo_continuous] | dict(total_timesteps=24, eval_episodes=1)
    monkeypatch.setattr(sys, "argv", words + flags(quick))
    sweep.main()
    printed = capsys.readouterr().out
    assert "| ppo_continuous gamma=0.995 |" in printed and "| do nothing |" in printed
    assert Path("runs/horizon/figure.png").exists()


def test_policy_is_trained_loaded_and_exported_as_one_file(monkeypatch):
    policy = run(POLICY, {"total_timesteps=5_000": "**QUICK"})["policy"]
    (command,) = re.findall(r"^onefile-rl-export .*", README, re.MULTILINE)
    monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
    export.main()
    actions = run(EXPORT, {})["actions"]
    np.testing.assert_allclose(actions, [policy([1.0, 0.0, 0.5])], atol=1e-5, strict=True)
    assert [path.name for path in Path().glob("policy*")] == ["policy.onnx"]


def test_study_prunes_and_names_its_best_policy(monkeypatch, capsys):
    monkeypatch.setattr(optuna.pruners.MedianPruner, "prune", lambda _, study, x: x.number == 1)
    study = run(STUDY, {"=2_500": "=24, **QUICK", "n_trials=20": "n_trials=3"})["study"]
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    for trial, end in zip(study.trials, [48, 24, 48], strict=True):
        folder = Path("runs/study", str(trial.number))
        saved = checkpoint(folder)
        assert saved["attributes"]["timesteps"] == trial.last_step == end
        assert trial.params.items() <= saved["args"].items()
        assert [trial.value] == results(folder)["eval"]["deterministic"]
    best = sac.load_policy(capsys.readouterr().out.split()[-1])
    assert best.agent.args.q_lr == study.best_params["q_lr"]
