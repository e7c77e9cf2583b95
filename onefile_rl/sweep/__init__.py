"""Trains every combination of some settings, tasks and seeds, and compares them in a figure.

    onefile-rl-sweep --seeds 1 2 3 --vary gamma=0.9,0.995 -- ppo_continuous.py --run-dir runs/gamma
    onefile-rl-sweep study.toml

Each is an ordinary run, in a folder below --run-dir, with its output in log.txt and the
libraries' versions in versions.txt. A wrong flag is refused before any starts. A run that fails is
reported, and the others go on. Ctrl-C saves them all.

The same command carries on, more seeds or values add only the missing runs, and a larger
budget extends them. It is refused once other flags, the script or your environment's module have
changed. With no seeds and nothing varied, --run-dir is itself the one run.

The script may be an edited copy, and may have tools before it: `-- onefile-rl-workers sac.py`.

In a study's file, any key but those shown here is a flag of the script, as `total-timesteps` is.
A task's settings win over those at the top, a variant's over a task's, and `vary` over all:

    seeds = [1, 2, 3]
    run-dir = "runs/study"     # the default is runs/ and the file's name
    script = "rainbow.py"      # a path from this file, or an installed script
    compile = true             # or workers, or track
    total-timesteps = 100_000

    [tasks.lander]
    env-id = "LunarLander-v3"
    env-kwargs = { enable_wind = true }

    [variants.Rainbow]

    [variants."no dueling"]
    dueling = false

    [variants.DQN]
    script = "dqn.py"
    tasks = ["lander"]         # if not all

    [vary]
    gamma = [0.99, 0.999]

    [baselines]
    "do nothing" = "rules:rest"

With --slurm, the runs are one job array, and this waits for them, so start it under nohup or tmux:
stopping it cancels them. Each asks for 24 hours and 12 GB, and is warned 5 minutes before its
limit, when it saves and is requeued. SBATCH_TIMELIMIT, SBATCH_MEM_PER_NODE, SBATCH_PARTITION,
SBATCH_GRES and sbatch's other variables change that. The nodes must share this folder and Python.
"""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import tyro

from ..compare import Place, compare, print_any_text
from ..compare.baselines import parse
from ..compare.groups import Group
from ..compare.plots import AXES, is_measure
from ..evaluate import evaluate
from ..scripts import ALGORITHMS, ToolError
from .jobs import Job, jobs_for
from .running import Launched, processes, watch
from .study import Study, study_at, study_in, trials_of, values_in, with_underscores


def sweep(
    study: str | Path | Sequence[str | Path],
    *,
    seeds: Sequence[int] = (),
    vary: dict[str, Sequence] | None = None,
    run_dir: str | Path | None = None,
    jobs: int | None = None,
    compile: bool = False,
    slurm: bool = False,
    baselines: dict[str, float | Callable] | None = None,
    draw: Sequence[str] = (),
    plot: str | Path | None = None,
) -> list[Group]:
    """As the command. `study` is a TOML file, or a list of a script and its flags."""
    plan = opened(study)
    plan.seeds = list(seeds or plan.seeds)
    plan.vary |= {with_underscores(name): list(x) for name, x in (vary or {}).items()}
    plan.run_dir = str(run_dir or plan.run_dir)
    if compile:
        plan.settings["compile"] = True
    rules = dict(parse(f"{name}={rule}") for name, rule in plan.baselines.items())
    if jobs is not None and jobs < 1:
        raise ToolError(f"--jobs must be 1 or more, not {jobs}.")
    if not find_spec("matplotlib"):
        raise ToolError("The figure needs the plot extra: pip install matplotlib")
    if plot and Path(plot).suffix not in ("", ".png", ".svg", ".pdf"):
        raise ToolError(f"{plot} must be a .png, .svg or .pdf file.")
    for kind in draw:
        if not (kind in AXES or is_measure(kind) or "/" in kind):
            remedy = f'For a number in `info`, give info/{kind} or "{kind} (sum)".'
            raise ToolError(f"--draw {kind} is none of {list(AXES)}. {remedy}")
    if slurm and not find_spec("submitit"):
        raise ToolError("--slurm needs the slurm extra: pip install submitit")

    everything = jobs_for(trials_of(plan))
    folder = Path(plan.run_dir).expanduser()
    failed = train(everything, jobs, folder if slurm else None)
    groups = []
    if finished := [job for job in everything if job not in failed]:
        if any(map(is_measure, draw)):
            print("Evaluating the runs, for their measures.", flush=True)
            with redirect_stdout(io.StringIO()):
                for job in finished:
                    evaluate(job.folder, script=job.script)
        runs = [Place(job.folder, job.variant, job.task) for job in finished]
        files = plot or folder / "figure.png", folder / "table.csv"
        try:
            groups = compare(runs, *files, rules | (baselines or {}), draw=draw)
        except Exception as error:  # a rule's own, with its traceback
            error.add_note("The runs are saved, and the same command will not train them again.")
            raise
    if failed:
        folders = "".join(f"\n  {job.folder}" for job in failed)
        raise ToolError(f"{len(failed)} of {len(everything)} runs failed:{folders}")
    return groups


def opened(study: str | Path | Sequence[str | Path]) -> Study:
    words = [str(study)] if isinstance(study, str | Path) else list(map(str, study))
    if not words or Path(words[0]).suffix.lower() != ".toml":
        return study_in(words)
    if words[1:]:
        raise ToolError(f"A study's file holds all its flags, so {words[1]} belongs in it.")
    return study_at(Path(words[0]).expanduser())


def train(everything: list[Job], at_once: int | None, slurm_folder: Path | None) -> list[Job]:
    """It gives the jobs that failed."""
    left = [job for job in everything if not job.is_finished()]
    print(f"{len(left)} of {len(everything)} runs are to train.", flush=True)
    if not left:
        return []
    running: list[Launched] = []
    if slurm_folder:
        slurm = import_module(".slurm", __name__)  # which needs an extra
        starts = slurm.submitted(left, at_once or len(left), running, slurm_folder)
    else:
        starts = processes(left, at_once or cores(), running)
    try:
        return watch(everything, running, starts)
    except OSError as error:
        raise ToolError(f"cannot start a run: {error}") from error


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # a batch job has only some of its machine's
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def command(
    seeds: tuple[int, ...] = (),
    vary: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="FLAG=A,B")
    ] = (),
    run_dir: str | None = None,
    jobs: int | None = None,
    compile: bool = False,
    slurm: bool = False,
    baseline: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="NAME=RULE")
    ] = (),
    draw: tuple[str, ...] = (),
    plot: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None,
) -> dict[str, Any]:
    """Give a study's .toml file or, after these options and `--`, a script and its flags.

    Args:
        seeds: each combination is trained with each
        vary: a flag's values, such as gamma=0.9,0.99, dueling=true,false, env-kwargs.g=1.6,3.7 or
            "hidden-sizes=64 64,256". Quote a value that has a comma as JSON does. May be repeated.
        run_dir: the folder of the study, if its file or flags give none
        jobs: runs at a time; by default one for each core or, on Slurm, all
        compile: train through onefile-rl-compile
        slurm: train on a Slurm cluster; needs the slurm extra
        baseline: a number or a rule beside the runs, as for onefile-rl-compare. May be repeated.
        draw: the figure's panels, as for onefile-rl-compare. For a measure, the runs are evaluated
        plot: the figure's .png, .svg or .pdf file, if not figure.png in the study's folder
    """
    options: dict[str, Any] = dict(seeds=seeds, run_dir=run_dir, jobs=jobs, draw=draw, plot=plot)
    options |= dict(compile=compile, slurm=slurm, baselines=dict(map(parse, baseline)))
    options["vary"] = {}
    for name, values in map(values_in, vary):
        options["vary"].setdefault(with_underscores(name), []).extend(values)
    return options


def main() -> None:
    print_any_text()
    words = sys.argv[1:] or ["--help"]
    end = words.index("--") if "--" in words else len(words)
    files = [word for word in words[:end] if word.lower().endswith(".toml")]
    options = [word for word in words[:end] if word not in files]
    if {"-h", "--help"} & set(options):
        print(__doc__)
    try:
        for word in options:
            if word.removesuffix(".py") in ALGORITHMS or (word.endswith(".py") and "=" not in word):
                raise ToolError(f"Put `--` before {word}, to part its flags from the study's.")
        sweep(files + words[end + 1 :], **tyro.cli(command, args=options))
    except ToolError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
