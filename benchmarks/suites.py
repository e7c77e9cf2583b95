"""The learning runs, by suite."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parent / "results"


@dataclass(frozen=True)
class Setup:
    """A script's defaults, with only the environment, the budget and `flags` given."""

    label: str
    script: str
    env_id: str
    timesteps: int
    seeds: int  # how many; they are numbered from 1
    flags: tuple[str, ...] = ()
    evaluation_flags: tuple[str, ...] = ()  # if any, the score is onefile-rl-evaluate's with these
    compiled: bool = False  # trained through onefile-rl-compile
    patch: str = ""  # if any, a copy of the script with this patch is trained

    @property
    def task(self) -> str:
        return self.env_id.split(":")[-1]  # less the module that registers it

    def name(self, seed: int) -> str:
        """A run's folder among the runs, and its file among the results."""
        task, label = (x.replace("/", "-").replace(" ", "-") for x in (self.task, self.label))
        return f"{task}_{self.timesteps}/{label.lower()}_{seed}"

    def command(self, seed: int) -> list[str]:
        given = ["--env-id", self.env_id, "--total-timesteps", str(self.timesteps)]
        return [f"{self.script}.py", *given, "--seed", str(seed), *self.flags]


def both(*settings: Any) -> list[Setup]:
    return [Setup(label, label.lower(), *settings) for label in ("DQN", "Rainbow")]


def compiled(setups: list[Setup]) -> list[Setup]:
    return [replace(setup, compiled=True) for setup in setups]


def time_limit(label: str, *flags: str) -> Setup:
    short, long = (("--env-kwargs", f'{{"max_episode_steps": {n}}}') for n in (20, 200))
    return Setup(label, "sac", "Pendulum-v1", 10_000, 5, (*short, *flags), long, compiled=True)


def memory(module: str, task: str, ppo: str) -> list[Setup]:
    """Four ways to meet a task that hides state. Ours have ppo_recurrent.py's default budget."""
    env_id, budget = f"{module}:{task}", 200_000
    own_id = env_id.removeprefix(f"{HIDDEN}:")  # these are built into ppo_recurrent.py
    return [
        Setup("PPO recurrent", "ppo_recurrent", own_id, budget, 3),
        Setup("PPO", ppo, env_id, budget, 3),
        # RepeatPreviousEasy asks for the fourth latest observation, counting the present one.
        Setup("PPO 4 frames", ppo, env_id, budget, 3, ("--frame-stack", "4")),
        Setup("SB3 RecurrentPPO", "benchmarks/sb3_recurrent", env_id, 100_000, 3),  # the Zoo's
    ]


HIDDEN = "benchmarks.hidden_velocity"
ABLATIONS = {
    "no double": ("--no-double",),
    "no priorities": ("--no-prioritized",),
    "no dueling": ("--no-dueling",),
    "no noise": ("--no-noisy",),
    "no distribution": ("--no-distributional",),
    "no multi-step": ("--n-step", "1"),
}
ABLATION_TASK = ("MinAtar/SpaceInvaders-v1", 250_000, 3)
CLASSIC = {"CartPole-v1": 100_000, "Acrobot-v1": 100_000, "LunarLander-v3": 300_000}
PPO_DISCRETE = [
    ("CartPole-v1", 100_000, 5),
    ("Acrobot-v1", 200_000, 5),
    ("LunarLander-v3", 500_000, 5),
    ("MinAtar/Breakout-v1", 1_000_000, 3),
]
MUJOCO = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
CHEAPER = ("--num-envs", "8")  # the same work for each timestep, in less time
MINATAR = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
MINATAR_FLAGS = ("--eval-episodes", "100")
SAC_FLAGS = ("--num-envs", "4")
SHORT_BUDGET = ("--preset", "short-budget", *SAC_FLAGS)
PAPER = ("--preset", "paper")
PINK_NOISE: dict[str, Any] = dict(
    flags=("--pink-noise", "--initial-std", "1"), patch="tests/patches/pink_noise.patch"
)
GAMES = ("Breakout", "Pong", "Qbert", "Seaquest", "SpaceInvaders")

SUITES: dict[str, list[Setup]] = {
    "classic": compiled([x for task in CLASSIC.items() for x in both(*task, 3, CHEAPER)]),
    "minatar": compiled(
        [x for game in MINATAR for x in both(f"MinAtar/{game}-v1", 500_000, 3, MINATAR_FLAGS)]
    ),
    "ablation": compiled(
        both(*ABLATION_TASK, MINATAR_FLAGS)
        + [Setup(x, "rainbow", *ABLATION_TASK, MINATAR_FLAGS + ABLATIONS[x]) for x in ABLATIONS]
    ),
    "ppo": compiled([Setup("PPO", "ppo_continuous", env, 1_000_000, 3) for env in MUJOCO]),
    "ppo-paper": compiled(
        [Setup("PPO paper", "ppo_continuous", env, 1_000_000, 3, PAPER) for env in MUJOCO]
    ),
    "ppo-ant": compiled(
        [
            Setup("PPO", "ppo_continuous", "Ant-v5", 1_000_000, 3),
            Setup("PPO paper", "ppo_continuous", "Ant-v5", 1_000_000, 3, PAPER),
        ]
    ),
    "ppo-discrete": [Setup("PPO", "ppo_discrete", *task) for task in PPO_DISCRETE],
    "memory": memory(HIDDEN, "CartPoleNoVel-v1", "ppo_discrete")
    + memory(HIDDEN, "PendulumNoVel-v1", "ppo_continuous")
    + memory("popgym", "popgym-RepeatPreviousEasy-v0", "ppo_discrete"),
    "sac-1m": [
        Setup("SAC", "sac", env, 1_000_000, 2, SAC_FLAGS, compiled=True)
        for env in ("HalfCheetah-v5", "Walker2d-v5")
    ],
    "sac-short-budget": [
        Setup("SAC short budget", "sac", env, 100_000, 3, SHORT_BUDGET, compiled=True)
        for env in MUJOCO
    ],
    "mountain-car": [
        Setup("SAC", "sac", "MountainCarContinuous-v0", 50_000, 3, compiled=True),
        Setup("PPO", "ppo_continuous", "MountainCarContinuous-v0", 200_000, 3, **PINK_NOISE),
    ],
    "time-limits": [
        time_limit("bootstrapped"),
        time_limit("taken for an ending", "--no-bootstrap-timelimit"),
    ],
    "atari-100k": [
        Setup("Rainbow", "rainbow", f"ALE/{game}-v5", 100_000, 1, ("--preset", "atari-100k"))
        for game in ("RoadRunner", "KungFuMaster")
    ],
    # Full length, for people who have the machines.
    "atari-50m": [setup for game in GAMES for setup in both(f"ALE/{game}-v5", 50_000_000, 3)],
}
