"""Scores a saved policy, with the task's own measures, on its own task or on another.

onefile-rl-evaluate runs/a --video
onefile-rl-evaluate runs/a/best --env-kwargs '{"g": 3.7}' --output scores/mars
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import tyro

from ..scripts import ToolError, open_policy
from .episodes import measures_of, success_rate
from .videos import prepare_to_render, video_writer
from .watching import MODES, Watcher

OWN_TASK = "evaluation"  # the folder, inside a run's, of the results on its own task


def evaluate(
    run_dir: str | Path,
    *,
    env_id: str | None = None,
    env_kwargs: dict | None = None,
    make_env: Callable | None = None,
    episodes: int | None = None,
    max_steps: int | None = None,
    video: bool = False,
    output: str | Path | None = None,
    script: str | Path | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """As the command. It gives what results.json holds.

    `make_env()` builds the task, and `env_id` is then its name. If the run's task came from a
    function too, it is taken for the same task unless it has another name.
    """
    run = Path(run_dir).expanduser().resolve()
    module, _ = open_policy(run, script)
    saved = module.load(run)
    if episodes is None:
        episodes = saved["args"]["eval_episodes"] or 10
    if episodes < 1:
        raise ToolError(f"--episodes is {episodes}, and must be 1 or more.")
    if not isinstance(env_kwargs, dict | None):
        raise ToolError("--env-kwargs must be a JSON object.")
    if make_env and env_kwargs:
        raise ToolError("env_kwargs would not reach make_env. Give them in that function.")
    if make_env and not env_id and not saved["args"]["env_id"].startswith("make_env:"):
        env_id = module.Args.env_id  # what an unnamed function has in training too
    changes = dict(env_id=env_id, env_kwargs=env_kwargs, eval_max_steps=max_steps)
    given = {name: value for name, value in changes.items() if value is not None}
    given |= dict(eval_episodes=episodes, num_envs=1, device=device)
    try:
        args = module.checked(module.Args(evaluate=str(run), **given), make_env)
        settings = module.settings_of(args)
        folder = Path(output or run / folder_name(settings, saved["args"])).expanduser().resolve()
        require_no_run_in(folder)
        results = played(module, args, saved, make_env, folder, video)
    except (module.RunError, gym.error.Error) as error:
        raise ToolError(str(error)) from error
    about = dict(settings, algorithm=module.ALGORITHM, scored=path_from(folder, run))
    for name, content in (("args.json", about), ("results.json", results)):
        (folder / name).write_text(json.dumps(content, indent=2))
    report(results)
    print("Wrote", folder)
    return results


def folder_name(settings: dict, trained: dict) -> str:
    """Each task has its own, so that one's results never replace another's."""
    task = [settings["env_id"], settings["env_kwargs"]]
    if task == [trained["env_id"], trained["env_kwargs"]]:
        return OWN_TASK
    return f"{OWN_TASK}-{hashlib.sha256(json.dumps(task).encode()).hexdigest()[:7]}"


def require_no_run_in(folder: Path) -> None:
    """An earlier evaluation is all that may be replaced."""
    if any((folder / name).exists() for name in ("policy.pt", "checkpoint.pt")):
        raise ToolError(f"{folder} holds a run. Give another --output, or none.")
    try:
        is_evaluation = "scored" in json.loads((folder / "args.json").read_bytes())
    except (OSError, TypeError, ValueError):
        is_evaluation = False
    if not is_evaluation and any((folder / x).exists() for x in ("args.json", "results.json")):
        raise ToolError(f"{folder} holds other results. Give another --output.")


def path_from(folder: Path, run: Path) -> str:
    """Relative, so that it holds from any working folder, and when both are moved."""
    same_drive = folder.anchor == run.anchor
    return Path(os.path.relpath(run, folder) if same_drive else run).as_posix()


def played(module: Any, args: Any, saved: dict, make: Any, folder: Path, video: bool) -> dict:
    """The script's own scores, with the measures of the same episodes."""
    with chdir("."), ExitStack() as stack:  # a simulator may change the working folder
        if video:
            prepare_to_render()
            make = make or partial(rendering_env, module, args)
        envs = module.Environments(args, make, stack)
        if video and envs.vector.render_mode != "rgb_array":
            raise ToolError('A video needs a task whose render_mode is "rgb_array".')
        agent = module.saved_agent(envs, saved)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ToolError(f"cannot write {folder}: {error}. Give another --output.") from error

        def film_for(mode: str) -> Any:
            path = folder / f"{agent.timesteps}-{mode}.mp4"
            return stack.enter_context(video_writer(path, envs.vector))

        longest = agent.results["longest_episode"]
        watcher = Watcher(envs, longest, module.EVALUATION_SEED, film_for if video else None)
        results = module.score(agent, watcher) | {"measures": {}, "success_rate": {}}
    for mode in MODES:
        episodes = watcher.episodes(mode, results["eval"][mode])
        results["measures"][mode] = measures_of(episodes)
        if (rate := success_rate(episodes)) is not None:
            results["success_rate"][mode] = rate
    return results


def rendering_env(module: Any, args: Any) -> Any:
    kwargs = args.env_kwargs | {"render_mode": "rgb_array"}
    try:
        return module.make_env(module.Args(**vars(args) | {"env_kwargs": kwargs}))
    except TypeError as error:
        if not re.search("keyword argument 'render_mode'|takes no arguments", str(error)):
            raise  # a fault in the environment's own code
        raise ToolError("A video needs a task that takes a render_mode.") from error


def report(results: dict[str, Any]) -> None:
    """After the returns, which the script has printed."""
    for mode, rate in results["success_rate"].items():
        print(f"{mode} success {rate:.0%}")
    if names := results["measures"]["deterministic"]:
        print("Measures:", ", ".join(names))


def command(
    run_dir: Annotated[str, tyro.conf.arg(metavar="RUN")],
    /,
    env_id: Annotated[str | None, tyro.conf.arg(metavar="ID")] = None,
    env_kwargs: Annotated[str, tyro.conf.arg(metavar="JSON")] = "{}",
    episodes: Annotated[int | None, tyro.conf.arg(metavar="INT")] = None,
    max_steps: Annotated[int | None, tyro.conf.arg(metavar="INT")] = None,
    video: bool = False,
    output: Annotated[str | None, tyro.conf.arg(metavar="FOLDER")] = None,
    script: Annotated[str | None, tyro.conf.arg(metavar="PATH")] = None,
    device: str = "auto",
) -> None:
    """Play the episodes of the script's --evaluate, and keep the returns and the task's measures.

    results.json has `eval`, `cut`, the `measures` (each number in `info`, as an episode's sum and
    as its last value) and the `success_rate` (of info["is_success"] at the last step).
    onefile-rl-compare shows them, until the run trains on.

    Args:
        run_dir: a run's folder, or its best/
        env_id: another task with the same spaces, which takes none of the run's --env-kwargs
        env_kwargs: the arguments that differ from the run's
        episodes: of each kind; by default, the run's --eval-episodes, or else 10
        max_steps: in place of the run's --eval-max-steps, for a task with no time limit
        video: also record the episodes; needs the video extra
        output: the folder for the results; by default, RUN/evaluation, with a suffix for another
            task
        script: the edited copy that made the run
        device: auto (CUDA if there is any), cpu, cuda, cuda:1, ...
    """
    try:
        kwargs = json.loads(env_kwargs)
    except ValueError as error:
        raise ToolError(f"--env-kwargs is not JSON: {error}") from error
    evaluate(
        run_dir,
        env_id=env_id,
        env_kwargs=kwargs,
        episodes=episodes,
        max_steps=max_steps,
        video=video,
        output=output,
        script=script,
        device=device,
    )


def main() -> None:
    try:
        tyro.cli(command)
    except ToolError as error:
        sys.exit(f"error: {error}")
