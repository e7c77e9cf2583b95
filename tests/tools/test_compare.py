"""The command that compares any runs, mostly on folders that are written here."""

import importlib
import json
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

import sac
from harness import ROOT, settings
from onefile_rl import compare as tool
from onefile_rl.compare import estimates, groups, plots, runs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def write(name, score=1.0, step=400, ends=(), **changes):
    """A run with a budget of 400, whose episodes of 10 steps each pay `score`."""
    (folder := Path("my runs", name)).mkdir(parents=True)
    args = dict(algorithm="sac", env_id="Task-v0", total_timesteps=400, seed=1)
    args |= {"env_kwargs": {"g": 1}} | changes
    returns = dict.fromkeys(runs.MODES, [] if score is None else [score])
    results = {"global_step": step, "train_seconds": 60, "eval": returns}
    (folder / "args.json").write_text(json.dumps(args))
    (folder / "results.json").write_text(json.dumps(results))
    if ends:
        with SummaryWriter(str(folder)) as writer:
            for end in ends:
                writer.add_scalar("charts/episodic_return", score or 0, end)
                writer.add_scalar("charts/episodic_length", 10, end)
    return folder


def grouped():
    return groups.grouped(tool.gather(["my runs"]))


@pytest.fixture
def compare(monkeypatch, capsys):
    def call(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["onefile-rl-compare", *map(str, words)])
        tool.main()
        return capsys.readouterr().out

    return call


def test_real_runs_are_grouped_and_their_best_folders_are_not_runs(compare):
    for seed, often in {1: 10, 2: 0}.items():
        given = dict(total_timesteps=20, eval_episodes=1, eval_frequency=often, seed=seed)
        sac.train(sac.Args(**settings(sac, {"lengths": [5]}, run_dir=f"my runs/{seed}", **given)))
    assert Path("my runs/1/best/args.json").exists()
    printed = compare("my runs", "my runs/1", "--plot", "new folder/plot")
    row = "| probes:Probe-v0 | sac | 5.0 | 5.0 / 5.0 | 5.0 | 5.0 |"
    assert row in printed and "sac: 'my runs/1' 'my runs/2'\n" in printed
    assert Path("new folder/plot.png").read_bytes().startswith(b"\x89PNG")


def test_only_what_changes_learning_makes_a_group():
    write("a", 9, tau=1, device="cpu")
    write("b", 9, tau=1.0, seed=7, device="cuda", checkpoint_frequency=5)
    write("c", 8, tau=0.123412)
    write("d", 7, tau=0.123491)
    write("older", 4)
    write("other script", 3, algorithm="dqn", tau=0.5)
    write("other arguments", 6, env_kwargs={"g": 2})
    write("scored with them", 5, eval_env_kwargs={"g": 2})
    write("other task", 99, env_id="Z-v0", tau=0.5)
    write("shorter", 98, env_id="Z-v0", tau=0.5, total_timesteps=200)
    assert [(x.task, x.label, len(x.runs)) for x in grouped()] == [
        ("Task-v0 g=1", "sac tau=1", 2),
        ("Task-v0 g=1", "sac tau=0.1234", 1),
        ("Task-v0 g=1", "sac tau=0.1235", 1),
        ("Task-v0 g=1", "sac", 1),
        ("Task-v0 g=1", "dqn", 1),
        ("Task-v0 g=2", "sac env.g=2", 1),
        ("Task-v0 g=2", "sac env.g=1", 1),
        ("Z-v0", "sac total_timesteps=400", 1),
        ("Z-v0", "sac total_timesteps=200", 1),
    ]


def test_null_setting_differs_from_a_number_and_from_an_absent_one():
    write("a", 3, v_min=None, frame_stack=4)
    write("b", 2, v_min=-10.0, frame_stack=4)
    write("c", 1, frame_stack=4)
    assert [x.label for x in grouped()] == ["sac v_min=null", "sac v_min=-10.0", "sac"]


def test_edited_script_makes_a_group_and_a_repeated_seed_gets_a_warning(compare):
    for name, text in {"a": b'"A"\nx = 1', "b": b'"B"\r\nx = 1  # why', "c": b"x = 2"}.items():
        (write(name) / "script.py").write_bytes(text)
    assert [(x.label[:11], len(x.runs)) for x in grouped()] == [
        ("sac source=", 2),
        ("sac source=", 1),
    ]
    assert compare("my runs").count("repeats a seed") == 1


def test_unfinished_runs_count_only_toward_the_part_of_the_curve_that_they_reached(compare):
    write("whole", 2, ends=[10, 400])
    write("pruned", 4, 100, ends=[10, 100], seed=2)
    write("stopped", None, 30, seed=3)
    (write("just begun", seed=4) / "results.json").unlink()
    write("unscored", None, seed=5)
    each = "2.0 / 4.0 at 100 / unfinished at 30 / unfinished at 0 / not scored"
    assert f"| sac | 2.0 | {each} | 2.0 | 2.0 | 1.0 |" in compare("my runs")
    expected = [[3, 3 - 12.706, 3 + 12.706]] * 10 + [[2, np.nan, np.nan]] * 30
    band = estimates.band([run.curve for run in grouped()[0].runs])
    np.testing.assert_allclose(band.T, expected, atol=1e-3)


def test_run_has_no_curve_before_its_charts_begin():
    curve = runs.read(write("branch", ends=[210, 400])).curve
    assert np.isnan(curve[:20]).all() and (curve[20:] == 1).all()


def test_success_rate_and_small_returns_are_shown(compare):
    path = write("a", -0.0123) / "results.json"
    results = json.loads(path.read_text()) | {"success_rate": {"deterministic": 0.7}}
    path.write_text(json.dumps(results))
    printed = compare("my runs")
    assert "| Success |" in printed and "| −0.012 |  | 1.0 | 70% |" in printed


def test_older_runs_own_measures_are_shown(compare):
    path = write("a") / "results.json"
    measures = {"deterministic": {"cost": {"sum": [2, 4], "last": [None, 1]}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"measures": measures}))
    printed = compare("my runs")
    assert "| cost (last) | cost (sum) |" in printed and "| 1.0 | 1.0 | 3.0 |" in printed


def test_seeds_share_the_timesteps_of_their_evaluations_though_each_is_a_few_late():
    for seed, steps in {1: (100, 203, 301, 400, 431), 2: (102, 200, 303, 402, 415)}.items():
        path = write(str(seed), seed=seed, eval_frequency=100, num_envs=4) / "results.json"
        scores = [{"global_step": x, "eval": dict.fromkeys(runs.MODES, [x])} for x in steps]
        path.write_text(json.dumps(scores[-1] | {"evaluations": scores}))
    (group,) = grouped()
    steps, curves = plots.curves_of(group, "evaluation")
    assert steps == [100, 200, 300, 400] and curves == [[100, 203, 301, 431], [102, 200, 303, 415]]
    assert group.values("deterministic").tolist() == [431, 415]


def test_functions_task_is_not_the_id_that_it_is_named_after():
    write("a")
    write("b", env_id="make_env:Task-v0")
    assert [x.task for x in grouped()] == ["Task-v0", "make_env:Task-v0"]


def test_many_groups_with_any_text_are_all_drawn(compare):
    for index in range(9):
        write(str(index), index or None, env_id="$^$", pay=f"$_{index}|^$")
    assert r'| \$^\$ | sac pay="\$_8\|^\$" | 8.0 |' in compare("my runs", "--plot", "all.svg")
    drawn = Path("all.svg").read_text("utf-8")
    assert all(f"$_{index}|^$" in drawn for index in range(9))


def test_released_runs_are_read_through_links_beside_other_files(compare):
    shutil.copytree(ROOT / "tests/released_runs", "old")
    Path("links").mkdir()
    Path("links/args.json").write_text("[]")
    Path("links/old").symlink_to(Path("old").resolve())
    Path("links/loop").symlink_to(Path("links").resolve())
    printed = compare("links", "links/args.json")
    shown = printed.count("not scored") + printed.count("unfinished at")
    results = [json.loads(x.read_text()) for x in Path("old").glob("*/*/results.json")]
    assert shown == sum(not x["eval"]["deterministic"] for x in results)
    assert "an older release scored" in printed
    with pytest.raises(SystemExit, match="older release.*onefile-rl-evaluate"):
        compare(write("older"), "--baseline", "rule=builtins:len")


@pytest.mark.parametrize(
    "words, cause",
    [
        ([], "give one or more run folders"),
        (["absent"], "no folder absent"),
        (["my runs/a", "empty"], "empty holds no run"),
        (["my runs/cut"], "cannot read .*results.json"),
        (["my runs/odd"], "odd is damaged"),
        (["my runs/a", "--plot", "a.doc"], "cannot write a.doc"),
        (["my runs/a", "--plot", "a.png", "--draw", "info/cost"], "no 'info/cost' to draw"),
        (["my runs/a", "--draw", "final"], "give --plot"),
    ],
)
def test_bad_request_gets_one_line(compare, words, cause):
    Path("empty").mkdir()
    write("a")
    (write("cut") / "results.json").write_text("{")
    (write("odd") / "results.json").write_text('{"eval": 3}')
    with pytest.raises(SystemExit, match=rf"^error: .*{cause}.*\Z"):
        compare(*words)


def test_only_the_plot_needs_matplotlib(compare, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "| Task-v0 | sac | 1.0 |" in compare(write("a"))
    with pytest.raises(SystemExit, match="--plot needs the plot extra"):
        compare("my runs", "--plot", "a.png")


def test_command_and_every_script_are_installed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    module, name = project["project"]["scripts"]["onefile-rl-compare"].split(":")
    assert getattr(importlib.import_module(module), name) is tool.main
    assert project["tool"]["setuptools"]["py-modules"] == sorted(x.stem for x in ROOT.glob("*.py"))


def test_curve_worked_values():
    steps, returns = np.array([11, 20, 21, 45, 53]), np.array([1.0, 3, 7, 10, 20])
    assert runs.curve(steps, returns, budget=50, points=5) == [2, 2, 7, 7, 15]


def test_interval_of_three_seeds_covers_the_mean_19_times_in_20():
    samples = np.random.default_rng(0).normal(size=(1000, 3))
    covered = [low < 0 < high for low, high in map(estimates.interval, samples)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


def test_difference_and_probability_of_improvement_worked_values(compare):
    for seed, (ours, theirs) in enumerate([(3, 1), (5, 3), (7, 5)]):
        write(f"a{seed}", ours, seed=seed, tau=1)
        write(f"b{seed}", theirs, seed=seed, tau=2)
    printed = compare("my runs", "--baseline", "rule=4")
    # 2 ± 2.776 √(8 / 3). Of 9 pairs it wins 6, and ties 2. Against the rule, 1 ± 4.303 √(4 / 3).
    assert "| sac tau=1 | sac tau=2 | 2.0 (−2.53 to 6.53) | 78% of 9 pairs |" in printed
    assert "| sac tau=1 | rule | 1.0 (−3.97 to 5.97) | 67% of 3 pairs |" in printed


def test_runs_whose_episodes_were_cut_differently_are_not_pooled():
    for name, (limit, cut) in dict(a=(100, True), b=(100, False), c=(200, False)).items():
        path = write(name, eval_max_steps=limit) / "results.json"
        results = json.loads(path.read_text()) | {"cut": {"deterministic": [cut]}}
        path.write_text(json.dumps(results))
    assert [(x.label, len(x.runs)) for x in grouped()] == [
        ("sac cut_at=100", 2),
        ("sac cut_at=200", 1),
    ]
    shutil.rmtree("my runs/a")
    assert [(x.label, len(x.runs)) for x in grouped()] == [("sac", 2)]


def test_figure_has_a_legend_each_seed_and_the_panels_that_are_asked_for(compare, spy):
    from matplotlib.figure import Figure

    for seed in (1, 2):
        with SummaryWriter(str(write(str(seed), seed=seed, ends=[10, 400]))) as writer:
            writer.add_scalar("info/cost", 10 * seed, 400)
    figures = spy(Figure, "savefig", lambda arguments, _: arguments[0])
    compare("a long name=my runs", "--plot", "a.png", "--draw", "info/cost", "final")
    (figure,) = figures
    assert [axes.get_ylabel() for axes in figure.axes] == ["info/cost", "final return"]
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == [10, 20, 15]
    assert [x.get_text() for x in figure.legends[0].texts] == ["A: a long name (2 seeds)"]
