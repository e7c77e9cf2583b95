"""Wrappers for what only some environments need.

A vector environment in another autoreset mode than gymnasium's default:

    train(args, make_env=lambda: NextStep(MyVectorEnv()))

Evaluation, and so the choice of best/, on data that training never sees:

    python sac.py --env-id onefile_rl.wrappers:HeldOut-v0 --env-kwargs '{
        "env_id": "my_env:Shop-v0",
        "env_kwargs": {"stores": 3, "year": 2023},
        "eval_env_kwargs": {"year": 2024}}'

    train(args, make_env=lambda: HeldOut(Shop(year=2023), Shop(year=2024)))
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

EVALUATION_SEED = 2**30  # a script's evaluations give this seed and up, and its training lower ones
HELD_OUT = "onefile_rl.wrappers:HeldOut-v0"
FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")


class NextStep(VectorWrapper):
    """Gives a vector environment the next-step autoreset mode, with the same transitions.

    At an ending, it gives the true last observation. The next call steps nothing: it gives the
    first observation in the rows that ended, and info["discard_step"] in the others, whose
    actions the caller must give again. An environment that declares no mode is taken as same-step.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.SAME_STEP))
        self.metadata = env.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.ended = np.zeros(self.num_envs, bool)  # the rows that the next call starts again
        self.latest: tuple = ()  # the observations and infos that the environment last gave

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple:
        self.ended = np.zeros(self.num_envs, bool)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> tuple:
        if self.ended.any():
            return self.start_again()
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        if self.mode == AutoresetMode.NEXT_STEP:
            return observations, rewards, terminated, truncated, infos
        self.ended = np.logical_or(terminated, truncated)
        infos = dict(infos)
        finals = {key: infos.pop(key) for key in FINAL_KEYS if key in infos}
        self.latest = observations, infos
        if self.mode == AutoresetMode.SAME_STEP and self.ended.any():
            observations = self.with_last(observations, finals.get("final_obs"))
            if "final_info" in finals:  # ALE has none
                infos = spliced(self.ended, finals["final_info"], infos)
        return observations, rewards, terminated, truncated, infos

    def with_last(self, observations: Any, last: Any) -> Any:
        """The batch, with their last observations in the rows that ended."""
        if last is None:
            raise ValueError(
                f'An episode of {self.env} ended with no info["final_obs"], so its last '
                "observation is lost. Give that, or declare the right metadata['autoreset_mode']."
            )
        if not isinstance(last, np.ndarray | list):  # a batch of a Dict or a Tuple
            last = list(iterate(self.observation_space, last))
        rows = list(iterate(self.observation_space, observations))
        for row in np.flatnonzero(self.ended):
            rows[row] = last[row]
        return batched(self.single_observation_space, rows)

    def start_again(self) -> tuple:
        # The rows that wait keep their infos, or a count such as "lives" would seem to have fallen.
        observations, infos = self.latest
        ended = self.ended
        if self.mode == AutoresetMode.DISABLED:
            observations, first_infos = self.env.reset(options={"reset_mask": ended})
            infos = spliced(ended, first_infos, infos)
        waiting = np.logical_or(~ended, infos.get("discard_step", False))
        infos = infos | {"discard_step": waiting, "_discard_step": waiting}
        self.ended = np.zeros(self.num_envs, bool)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        return observations, np.zeros(self.num_envs), terminated, truncated, infos


def batched(space: Any, rows: list) -> Any:
    empty: Any = create_empty_array(space, len(rows))
    return concatenate(space, rows, empty)


def spliced(rows: np.ndarray, chosen: dict, others: dict) -> dict:
    """Batched infos that have `chosen`'s values in these rows, and `others`' in the rest."""
    infos: dict = {}
    both = others | chosen
    for key, sample in both.items():
        if str(key).startswith("_") and key[1:] in both:  # gymnasium's mask of the rows with a key
            continue
        if isinstance(sample, dict):
            infos[key] = spliced(rows, chosen.get(key, {}), others.get(key, {}))
        elif isinstance(sample, np.ndarray) and sample.shape[:1] == rows.shape:
            blank = np.zeros_like(sample)
            infos[key] = picked(rows, chosen.get(key, blank), others.get(key, blank))
        else:  # it is of the whole batch
            infos[key] = sample
            continue
        has_it = [source.get(f"_{key}", key in source) for source in (chosen, others)]
        infos[f"_{key}"] = np.where(rows, *has_it)
    return infos


def picked(rows: np.ndarray, chosen: np.ndarray, others: np.ndarray) -> np.ndarray:
    if chosen.shape == others.shape:
        return np.where(rows, chosen.T, others.T).T
    return np.fromiter((a if row else b for row, a, b in zip(rows, chosen, others)), object)


class HeldOut(gym.Wrapper):
    """Plays `eval_env` in a script's evaluations, and `env` in its training.

    It tells them apart by the seed of a reset. A reset with no seed stays where it is. Both are
    single environments with the same spaces, though the bounds of their observations may differ.
    """

    def __init__(self, env: gym.Env, eval_env: gym.Env) -> None:
        super().__init__(env)
        if not isinstance(eval_env, gym.Env):
            raise TypeError(f"HeldOut takes two single environments, and not {eval_env}.")
        same = outline(env.observation_space) == outline(eval_env.observation_space)
        if not (same and outline(env.action_space, True) == outline(eval_env.action_space, True)):
            raise ValueError(
                f"Training's spaces are {env.observation_space} and {env.action_space},\n"
                f"and the held-out ones are {eval_env.observation_space} and "
                f"{eval_env.action_space}."
            )
        self.training_env = env
        self.eval_env = eval_env
        self.observation_space = env.observation_space
        self.action_space = env.action_space

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The held-out one's, as a script reads only the time limit of evaluation here."""
        return self.eval_env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        if seed is not None:
            self.env = self.eval_env if seed >= EVALUATION_SEED else self.training_env
        return self.env.reset(seed=seed, options=options)

    def close(self) -> None:
        try:
            self.training_env.close()
        finally:
            self.eval_env.close()

    def __str__(self) -> str:
        return f"<HeldOut{self.training_env}{self.eval_env}>"


def outline(space: Any, with_bounds: bool = False) -> Any:
    """What two spaces must share. Unlike ==, it has a Dict's order."""
    if isinstance(space, spaces.Dict):
        return [(key, outline(part, with_bounds)) for key, part in space.items()]
    if isinstance(space, spaces.Tuple):
        return tuple(outline(part, with_bounds) for part in space)
    if isinstance(space, spaces.Box) and not with_bounds:
        return {space.shape: space.dtype}
    return space


def merged(old: Any, new: Any) -> Any:
    """`new`, with whichever keys of `old` it does not name, at every depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value) for key, value in new.items()}
    return new


def make_held_out(
    env_id: str,
    env_kwargs: dict | None = None,
    eval_env_id: str | None = None,
    eval_env_kwargs: dict | None = None,
    render_mode: str | None = None,
) -> HeldOut:
    """HeldOut-v0. The held-out task is training's, but for the id and the keys that are given.

    Each is built by gym.make alone, so a game gets none of a script's preprocessing or presets.
    """
    kwargs = dict(env_kwargs or {})
    if render_mode:
        kwargs["render_mode"] = render_mode
    eval_kwargs = merged(kwargs, eval_env_kwargs or {})
    return HeldOut(gym.make(env_id, **kwargs), gym.make(eval_env_id or env_id, **eval_kwargs))


# gym.make has already put its own checks around each of the two.
gym.register(
    "HeldOut-v0", f"{__name__}:make_held_out", order_enforce=False, disable_env_checker=True
)
