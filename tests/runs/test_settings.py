"""A setting that is given wins, then a saved run's, and then the preset's."""

from dataclasses import fields, replace

import numpy as np
import pytest

import ppo_continuous
import sac
from harness import SCRIPTS, checkpoint, only, rate_flag, results, settings


def class_defaults(script):
    return {field.name: field.default for field in fields(script.Args)}


@only(*(script for script in SCRIPTS if hasattr(script, "PRESETS")))
def test_setting_at_its_class_default_wins_over_a_preset(script, parsed):
    defaults, tried = class_defaults(script), 0
    for preset, values in script.PRESETS.items():
        given = {name: defaults[name] for name in values if values[name] != defaults[name]}
        for make in (script.Args, parsed):
            assert vars(make(preset=preset)).items() >= values.items()
            assert vars(make(preset=preset, **given)).items() >= given.items()
        tried += len(given)
    assert tried > 0


def test_setting_at_its_class_default_wins_over_a_saved_run(script, train, main, parsed):
    rate = rate_flag(script)
    defaults = class_defaults(script)
    changed = {"seed": 7, rate: 0.5, "anneal_lr": not defaults["anneal_lr"]}
    given = {name: defaults[name] for name in changed}
    folder = train(**changed).folder
    for make in (script.Args, parsed):
        assert vars(make(resume=folder)).items() >= changed.items()
        assert vars(make(resume=folder, **given)).items() >= given.items()
    assert parsed("--seed=1", resume=folder).seed == 1
    assert replace(script.Args(resume=folder), threads=2).seed == 7
    main(resume=folder, total_timesteps=72, **{rate: defaults[rate]})
    saved = checkpoint(folder)
    assert (saved["attributes"]["timesteps"], saved["args"]["seed"]) == (72, 7)
    assert saved["args"][rate] == defaults[rate]


@only(ppo_continuous, sac)
def test_run_of_the_papers_preset_opens_with_no_other_flag(script, main, capsys):
    main(**settings(script, {"lengths": [2]}, preset="paper", run_dir="a"))
    trained = checkpoint("a")["args"]
    main(evaluate="a")
    assert "deterministic return 2.00" in capsys.readouterr().out
    main(resume="a")
    main(init_from="a", run_dir="b")
    assert script.evaluate(script.Args(evaluate="a"))["deterministic"] == [2] * 10
    assert script.train(script.Args(resume="a")) == results("a")
    script.train(script.Args(init_from="a", run_dir="c"))
    assert checkpoint("a")["args"] == trained
    assert checkpoint("b")["args"] == checkpoint("c")["args"] == trained | {"init_from": "a"}


def test_env_kwargs_on_resume_change_only_the_keys_that_they_name(script, train):
    run = train({"lengths": [5], "rewards": [2]})
    changed = script.Args(resume=run.folder, env_kwargs={"rewards": [3]})
    assert changed.env_kwargs == run.args.env_kwargs | {"rewards": [3]}
    assert script.Args(resume=run.folder, env_id="Other-v1").env_kwargs == {}


def test_numpy_values_from_a_sweep_are_plain_ones(train):
    run = train(norm_obs=np.False_, convolutions=np.str_("none"), gamma=np.float64(0.5))
    saved = checkpoint(run.folder)["args"]
    assert (saved["norm_obs"], saved["convolutions"], saved["gamma"]) == (False, "none", 0.5)


def test_misspelt_setting_is_refused(script):
    with pytest.raises(TypeError, match="gama"):
        script.Args(gama=0.5)
