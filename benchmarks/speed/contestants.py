"""Trains one library on one workload and prints its timings. race.py starts these."""

import importlib
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onefile_rl.compile import compiled

from ..programs import Finished
from .workloads import (
    BUFFER,
    EPSILON,
    LEARNING_STARTS,
    MEMORY,
    SUPPORT,
    TARGET_PERIOD,
    WORKLOADS,
    Stopwatch,
    Workload,
)

FOREVER = 10**8  # the stopwatch ends each run


def our_args(work: Workload, **changes: Any) -> Any:
    kind = importlib.import_module(work.script).Args
    # A turn should meet a run as it is for most of its length: learning, and with ε at its end.
    settled: dict[str, Any] = dict(learning_starts=LEARNING_STARTS, start_e=EPSILON, end_e=EPSILON)
    settled["target_kl"] = None  # every epoch, as in the peers, so that the work is equal
    given = {name: x for name, x in settled.items() if hasattr(kind, name)}
    given |= dict(env_id=work.env_id, total_timesteps=FOREVER, device=work.device)
    if work.native:
        given["num_envs"] = work.envs
    return kind(**given | ({} if work.defaults else as_the_peers(work)) | changes)


def as_the_peers(work: Workload) -> dict[str, Any]:
    """The workload's sizes, and nothing turned on that the peers lack."""
    replay = dict(buffer_size=BUFFER, batch_size=work.batch, norm_obs=False, norm_reward=False)
    q_learning = replay | dict(
        train_frequency=round(1 / work.updates_per_timestep),
        target_network_frequency=TARGET_PERIOD,
        layer_norm=False,
    )
    ppo = dict(
        num_steps=work.rollout,
        num_minibatches=work.rollout // work.batch,
        update_epochs=work.epochs,
    )
    recurrent = ppo | dict(memory_size=MEMORY, sequence_length=work.rollout // work.envs)  # uncut
    ppo |= dict(recompute_advantages=False, norm_obs=work.normalized, norm_reward=work.normalized)
    rainbow = q_learning | dict(n_step=3, v_min=-SUPPORT, v_max=SUPPORT)
    by_script: dict[str, Any] = dict(ppo_continuous=ppo, ppo_discrete=ppo, ppo_recurrent=recurrent)
    by_script |= dict(sac=replay, dqn=q_learning, rainbow=rainbow)
    return by_script[work.script] | dict(hidden_sizes=work.hidden, num_envs=work.envs)


def ours(work: Workload, clock: Stopwatch, compile: bool = False) -> None:
    script = importlib.import_module(work.script)
    make_env = clock.make_native if work.native else clock.make_env
    make_run = script.Run

    def watched_run(*given: Any) -> Any:
        run = make_run(*given)
        clock.count_updates = lambda: run.agent.updates
        if work.script.startswith("ppo"):  # its rollouts may run a few timesteps over
            clock.may_pause = lambda: run.experience.transitions == 0
        return run

    with compiled(script) if compile else nullcontext(), patch.object(script, "Run", watched_run):
        script.train(our_args(work), make_env=make_env)


def baselines_model(library: Any, work: Workload, clock: Stopwatch, hidden: tuple[int, int]) -> Any:
    """Stable-Baselines3 and SBX share an interface."""
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = DummyVecEnv([clock.make_env] * work.envs)
    network = {"net_arch": list(hidden)}
    common = dict(batch_size=work.batch, policy_kwargs=network, device=work.device)
    if work.script.startswith("ppo"):
        common |= dict(n_steps=work.rollout // work.envs, n_epochs=work.epochs)
        return library.PPO("MlpPolicy", VecNormalize(envs) if work.normalized else envs, **common)
    common |= dict(learning_starts=LEARNING_STARTS, buffer_size=BUFFER)
    if work.script == "sac":
        return library.SAC("MlpPolicy", envs, **common)
    return library.DQN(
        "MlpPolicy",
        envs,
        train_freq=round(1 / work.updates_per_timestep),
        target_update_interval=TARGET_PERIOD,
        exploration_initial_eps=EPSILON,
        exploration_final_eps=EPSILON,
        **common,
    )


def adam_steps(optimizer: Any) -> int:
    return int(next(iter(optimizer.state.values()))["step"]) if optimizer.state else 0


def sb3(work: Workload, clock: Stopwatch) -> None:
    model = baselines_model(importlib.import_module("stable_baselines3"), work, clock, work.hidden)
    learner = model.critic if work.script == "sac" else model.policy
    clock.count_updates = lambda: adam_steps(learner.optimizer)
    model.learn(FOREVER)


def sb3_contrib(work: Workload, clock: Stopwatch) -> None:
    """Our network: a layer, one LSTM, and two heads. Here the critic's gradient stops at its head.

    A minibatch has exactly `batch` steps here, and in ours whole sequences of as many on average.
    """
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    class InputLayer(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, MEMORY)
            self.linear = torch.nn.Linear(space.shape[0], MEMORY)

        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            return self.linear(observations).tanh()

    core = dict(lstm_hidden_size=MEMORY, shared_lstm=True, enable_critic_lstm=False)
    model = RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(DummyVecEnv([clock.make_env] * work.envs)),
        n_steps=work.rollout // work.envs,
        batch_size=work.batch,
        n_epochs=work.epochs,
        policy_kwargs=core | dict(features_extractor_class=InputLayer, net_arch=list(work.hidden)),
        device=work.device,
    )
    clock.count_updates = lambda: adam_steps(model.policy.optimizer)
    model.learn(FOREVER)


def sbx(work: Workload, clock: Stopwatch) -> None:
    # SBX's DQN has one width for both layers; 100 × 100 has about the weights of 120 × 84.
    hidden = (100, 100) if work.script == "dqn" else work.hidden
    model = baselines_model(importlib.import_module("sbx"), work, clock, hidden)
    state = "actor_state" if work.script == "ppo_continuous" else "qf_state"
    clock.count_updates = lambda: getattr(model.policy, state).step
    model.learn(FOREVER)


def tianshou(work: Workload, clock: Stopwatch) -> None:
    from tianshou.algorithm import RainbowDQN
    from tianshou.algorithm.modelfree.c51 import C51Policy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, PrioritizedVectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.trainer import OffPolicyTrainerParams
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.discrete import NoisyLinear

    args, env = our_args(work), clock.make_env()
    stream = {"hidden_sizes": work.hidden[1:], "linear_layer": NoisyLinear}
    network = Net(
        state_shape=env.observation_space.shape or (),
        action_shape=2,
        hidden_sizes=work.hidden[:1],
        softmax=True,
        num_atoms=args.n_atoms,
        dueling_param=(stream, stream),
    )
    policy = C51Policy(network, env.action_space, None, args.n_atoms, -SUPPORT, SUPPORT)
    algorithm = RainbowDQN(
        policy=policy,
        optim=AdamOptimizerFactory(lr=args.learning_rate),
        n_step_return_horizon=args.n_step,
        target_update_freq=TARGET_PERIOD // args.train_frequency,
    ).to(work.device)
    clock.count_updates = lambda: adam_steps(algorithm.optim._optim)
    buffer = PrioritizedVectorReplayBuffer(BUFFER, 1, alpha=0.5, beta=0.4)
    collector: Any = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer)
    collector.collect(n_step=LEARNING_STARTS, reset_before_collect=True)
    algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=FOREVER,
            collection_step_num_env_steps=args.train_frequency,
            update_step_num_gradient_steps_per_sample=work.updates_per_timestep,
            batch_size=work.batch,
            show_progress=False,
        )
    )


def floor(work: Workload, clock: Stopwatch) -> None:
    """The environment's steps, and our script's matrix products replayed with nothing between."""
    products: list[Callable] = []
    aten = torch.ops.aten

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if rehearsal.steps > work.warm_up:
                if op in (aten.mm.default, aten.addmm.default):
                    products.append(partial(torch.mm, *(x.detach() for x in args[-2:])))
                elif op is aten.linear.default:  # not yet decomposed, in inference mode
                    products.append(partial(torch.mm, args[0], args[1].detach().T))
            return op(*args, **(kwargs or {}))

    class Rehearsal(Stopwatch):
        def end_turn(self) -> None:
            if self.steps > work.warm_up:
                raise Finished

    rehearsal = Rehearsal(work)
    with Recorder(), suppress(Finished):
        ours(work, rehearsal)
    env = clock.make_env()
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(work.turn)]
    with torch.inference_mode():
        while True:
            for action in actions:
                if any(env.step(action)[2:4]):
                    env.reset()
            for product in products:
                product()


CONTESTANTS: dict[str, Callable[[Workload, Stopwatch], None]] = {
    "plain": ours,
    "compiled": partial(ours, compile=True),
    "sb3": sb3,
    "sb3-contrib": sb3_contrib,
    "sbx": sbx,
    "tianshou": tianshou,
    "floor": floor,
}


if __name__ == "__main__":
    torch.set_num_threads(1)
    workload = replace(WORKLOADS[sys.argv[1]], device=sys.argv[3])
    with suppress(Finished):
        CONTESTANTS[sys.argv[2]](workload, Stopwatch(workload))
