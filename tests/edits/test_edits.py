"""What works in any torch tutorial works in a copy of a script, changed only in its first part."""

import importlib.util
import itertools
import math
import re
import signal
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from pickle import UnpicklingError

import numpy as np
import pytest
import torch
from torch import nn

import dqn
import editing
import ppo_continuous
import probes
import rainbow
import sac
from harness import PPOS, ROOT, charts, checkpoint, one_of_each, only, settings, weights
from onefile_rl.compile import compiled
from onefile_rl.workers import in_workers

PROBE = {"lengths": [5], "pays_for_action": True}


class Copy:
    """An edited script, imported from a file of its own."""

    def __init__(self, script, changes, monkeypatch):
        source = editing.Source(Path(script.__file__).read_text("utf-8"), script.ALGORITHM)
        for change in changes:
            change(source)
        path = Path("lone_copy.py").resolve()
        path.write_text(str(source), "utf-8")
        # An earlier copy of the same size and second would be loaded from its bytecode.
        Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        self.module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, self.module)
        spec.loader.exec_module(self.module)
        self.script, self.numbers = script, itertools.count()
        self.Args = getattr(self.module, "MoreArgs", self.module.Args)
        self.make_run, self.module.Run = self.module.Run, self.keep_run
        self.value_network = source.anchors["value network"].removeprefix("self.")

    def keep_run(self, *given):
        self.run = self.make_run(*given)
        self.first_weights = {x: x.detach().clone() for x in self.run.agent.parameters()}
        return self.run

    def train(self, probe=PROBE, compile=False, on_evaluation=None, **changes):
        probes.opened.clear()
        if "resume" not in changes:
            changes = settings(self.script, probe, run_dir=f"copy {next(self.numbers)}", **changes)
        with compiled(self.module) if compile else nullcontext():
            self.module.train(self.Args(**changes), on_evaluation)
        return self.run

    def train_with_a_stop(self, **changes):
        """A run that was stopped and resumed, which must equal the unbroken one made after it."""
        at_an_ending = dict(eval_frequency=30, eval_episodes=1, on_evaluation=press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            self.train(**changes | at_an_ending)
        assert self.run.agent.timesteps == 30 and self.run.agent.updates > 0
        resumed = self.train(resume=self.run.folder, device="cpu")
        assert torch.equal(weights(resumed.folder), weights(self.train(**changes).folder))
        return resumed


def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def edited(script, monkeypatch):
    return lambda *changes: Copy(script, changes, monkeypatch)


def inside(agent, kind):
    """The layers of one kind, in all of an agent's networks but the target."""
    found = [x for name, x in agent.named_modules() if isinstance(x, kind) and "target" not in name]
    assert found
    return found


def optimisers(agent):
    return [x for x in vars(agent).values() if isinstance(x, torch.optim.Optimizer)]


def check_hooked_layers(copy):
    agent = copy.run.agent
    layers = [layer for layer in inside(agent, nn.Linear) if hasattr(layer, "passes")]
    assert {layer.passes.item() for layer in layers} == {agent.updates}
    for weight in (x for layer in layers for x in layer.parameters() if x.ndim == 2):
        assert not torch.equal(weight, copy.first_weights[weight])


def check_batch_norm(copy):
    agent = copy.run.agent
    for layer in inside(agent, nn.BatchNorm1d):
        assert layer.num_batches_tracked == agent.updates and layer.running_mean.any()
    for name, target in agent.named_children():
        if "target" in name:
            online = getattr(agent, copy.value_network)
            torch.testing.assert_close(list(target.buffers()), list(online.buffers()))


def check_new_parts(agent):
    assert agent.offset > 0 and agent.head_optimizer.state[agent.offset]["step"] == agent.updates
    in_a_call = math.prod(getattr(agent.args, x, 1) for x in ("num_minibatches", "update_epochs"))
    steps = agent.updates // in_a_call
    assert agent.schedule.last_epoch == steps
    assert float(agent.head_optimizer.param_groups[0]["lr"]) == pytest.approx(0.01 * 0.9**steps)


def check_gradients(copy):
    adamws = [x for x in optimisers(copy.run.agent) if isinstance(x, torch.optim.AdamW)]
    assert adamws
    for adamw in adamws:
        read = [copy.module.GRADIENTS[weight] for weight in adamw.state]
        torch.testing.assert_close(read, [state["exp_avg"] for state in adamw.state.values()])
        assert any(gradient.any() for gradient in read)


def squared_weights(copy, agent):
    return sum(x.square().sum().item() for x in getattr(agent, copy.value_network).parameters())


def first_charts(script):
    """A run that ends as the losses are first charted, and learns only then."""
    late = dict(num_steps=1000) if script in PPOS else dict(learning_starts=990)
    return late | dict(total_timesteps=1000)


def ending_on_a_target_copy(script):
    return (
        {"target_network_frequency": 8} if hasattr(script.Args, "target_network_frequency") else {}
    )


@pytest.mark.parametrize("home", ["nn.utils", "nn.utils.parametrizations"])
def test_hook_fires_and_spectral_norm_learns(edited, home):
    copy = edited(editing.hook, partial(editing.spectral_norm, home=home))
    copy.train_with_a_stop()
    check_hooked_layers(copy)


def test_dropout_is_off_while_acting(edited):
    copy = edited(editing.dropout)
    run = copy.train_with_a_stop()
    policy = copy.module.load_policy(run.folder)
    unchanged = []  # a small network's best action can survive dropout, so its layers are watched

    def watch(layer, inputs, output):
        unchanged.append(torch.equal(*inputs, output))

    def act(observation):
        policy.reset()
        return policy([observation])

    for agent in (policy.agent, run.agent):  # as loaded, and as training left it
        policy.agent = agent
        for layer in inside(agent, nn.Dropout):
            layer.register_forward_hook(watch)
        first, again = ([*map(act, np.linspace(-9, 9, 20))] for _ in range(2))
        assert np.array_equal(first, again)
    assert set(unchanged) == {True}
    run.agent.train()
    act(1.0)
    assert False in unchanged


def test_batch_norm(script, edited):
    copy = edited(editing.batch_norm)
    run = copy.train_with_a_stop(**ending_on_a_target_copy(script))
    check_batch_norm(copy)
    assert run.envs.actions.space.contains(copy.module.load_policy(run.folder)([1.0]))


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_another_optimiser(edited, train, name):
    copy = edited(partial(editing.optimiser, name=name))
    ours = optimisers(copy.train_with_a_stop(anneal_lr=True).agent)
    plain = train(PROBE, anneal_lr=True)
    for new, adam in zip(ours, optimisers(plain.agent), strict=True):
        assert type(new).__name__ == name
        assert {state["step"].item() for state in new.state.values()} == {plain.agent.updates}
        rate = new.param_groups[0]["lr"]
        assert rate == adam.param_groups[0]["lr"] < new.defaults["lr"]


def test_new_parts_are_restored(edited):
    copy = edited(editing.new_parts)
    resumed, whole = copy.train_with_a_stop().agent, copy.run.agent
    check_new_parts(resumed)
    assert resumed.offset == whole.offset and resumed.head.weight == whole.head.weight


@one_of_each
def test_plain_tensor_number_and_dict_are_restored(edited):
    copy = edited(editing.multiplier)
    resumed, whole = copy.train_with_a_stop().agent, copy.run.agent
    assert resumed.multiplier == resumed.price == resumed.tally["calls"] == whole.price > 1


@only(dqn)
@pytest.mark.parametrize(
    "value",
    [
        "gym.wrappers.utils.RunningMeanStd()",
        "import_module('collections').deque([1.0], 5)",
        "[nn.Linear(1, 1), nn.Linear(1, 1)]",
        "np.zeros(3)",
    ],
    ids=["RunningMeanStd", "deque", "list of modules", "array"],
)
def test_what_cannot_be_saved_is_refused_at_the_start_by_its_name(edited, value):
    copy = edited(partial(editing.attribute, name="novelty", value=value))
    with pytest.raises(copy.module.RunError, match="novelty"):
        copy.train()
    assert len(probes.opened[0].seen) <= 1


@only(dqn)
def test_state_that_a_resume_could_not_load_is_refused_at_the_start(edited):
    copy = edited(editing.statistics_in_numpy)
    with pytest.raises((UnpicklingError, copy.module.RunError), match="numpy|statistics"):
        copy.train()
    assert len(probes.opened[0].seen) <= 1


@only(dqn)
def test_dict_that_gains_tuple_keys_is_restored(edited):
    """It is empty at the start, so no refusal could come in time."""
    copy = edited(editing.visit_counts)
    resumed, whole = copy.train_with_a_stop().agent, copy.run.agent
    assert resumed.visits == whole.visits and len(whole.visits) == 5


@only(dqn)
def test_list_of_networks_is_in_the_policy(edited):
    copy = edited(editing.ensemble)
    run = copy.train()
    loaded = copy.module.load_policy(run.folder).agent
    assert [head.weight for head in loaded.heads] == [head.weight for head in run.agent.heads]


@only(dqn)
@pytest.mark.parametrize("count", [1, 3])
def test_network_that_only_the_policy_or_the_script_has_is_named(edited, count):
    folder = edited(editing.ensemble).train().folder
    copy = edited(partial(editing.ensemble, count=count))
    with pytest.raises((RuntimeError, copy.module.RunError), match=r"heads\.\d\.weight"):
        copy.module.load_policy(folder)


def test_second_parameter_group_keeps_its_own_rate(edited):
    agent = edited(editing.second_group).train_with_a_stop(anneal_lr=True).agent
    (optimizer,) = (x for x in optimisers(agent) if len(x.param_groups) == 2)
    ours, added = optimizer.param_groups
    assert ours["lr"] < optimizer.defaults["lr"] and added["lr"] == 0.5


def test_scheduler_sets_each_groups_rate_across_a_resume(edited):
    copy = edited(editing.second_group, editing.scheduler)
    schedule = copy.train_with_a_stop(anneal_lr=False).agent.schedule
    ours, added = schedule.optimizer.param_groups
    share = 0.9**schedule.last_epoch
    assert schedule.last_epoch > 1
    assert [ours["lr"], added["lr"]] == pytest.approx([share * ours["initial_lr"], share * 0.5])


@pytest.mark.parametrize(
    "script, name, value",
    [
        (sac, "norm_reward", False),
        (sac, "autotune", False),
        (sac, "learning_starts", 5000),
        (sac, "preset", "paper"),
        (ppo_continuous, "preset", "paper"),
        (dqn, "preset", "minatar"),
        (dqn, "env_id", "ALE/Pong-v5"),
        (rainbow, "norm_reward", False),
        (rainbow, "distributional", False),
    ],
)
def test_edited_default_is_the_same_as_its_flag(script, edited, name, value):
    copy = edited(partial(editing.default, name=name, value=value))
    assert vars(copy.Args()) == vars(script.Args(**{name: value})) != vars(script.Args())


@only(sac)
def test_squashing_changes_in_one_place(edited):
    copy = edited(lambda source: source.replace("return u.tanh(),", "return 0.01 * u.tanh(),"))
    assert abs(copy.module.load_policy(copy.train().folder)([9.0], deterministic=False)) <= 0.01


def test_grad_is_the_gradient(edited):
    copy = edited(editing.read_gradients)
    copy.train_with_a_stop()
    check_gradients(copy)


def test_new_loss_term_and_its_chart(script, edited, train):
    copy = edited(editing.loss_term)
    penalty = squared_weights(copy, copy.train_with_a_stop().agent)
    assert penalty < squared_weights(copy, train(PROBE).agent)
    run = copy.train(**first_charts(script))
    expected = pytest.approx(squared_weights(copy, run.agent), rel=0.02)
    assert charts(run.folder)["losses/penalty"] == [expected]


def test_shaped_rewards_leave_returns_raw(edited, spy):
    copy = edited(editing.small_rewards)
    experience = type(copy.train_with_a_stop().experience)
    steps = spy(experience, "add", lambda arguments, _: arguments[1])
    run = copy.train({"lengths": [5], "rewards": [10]}, eval_episodes=1)
    assert {step.rewards.item() for step in steps if step.valid} == {0.25}
    assert set(charts(run.folder)["charts/episodic_return"]) == {50}
    assert run.agent.results["eval"] == {"deterministic": [50], "stochastic": [50]}


@one_of_each
def test_normalize_observation_is_refused(edited):
    copy = edited(editing.normalize_observation)
    with pytest.raises(copy.module.RunError, match="NormalizeObservation"):
        copy.train()


def check_cost_critic(copy):
    assert [0, 0.5] in copy.module.COSTS
    guesses = copy.run.agent.cost_critic.weight.flatten().tolist()
    assert guesses == pytest.approx([0, 0.5], abs=0.05)


def test_second_critic_learns_from_info(edited):
    copy = edited(editing.cost_critic)
    copy.train_with_a_stop(env_id="costs:Costly-v0", num_envs=2)
    check_cost_critic(copy)


@one_of_each
def test_second_critic_learns_from_the_info_of_workers(edited):
    copy = edited(editing.cost_critic)
    with in_workers(copy.module):
        copy.train(env_id="costs:Costly-v0", num_envs=2)
    check_cost_critic(copy)


@only(dqn)
def test_new_setting_may_be_negative(edited):
    last = "torch's CPU threads\n"
    copy = edited(lambda source: source.replace(last, f"{last}    floor: float = -1.0\n"))
    assert checkpoint(copy.train().folder)["args"]["floor"] == -1


@one_of_each
def test_subclass_of_args(edited):
    copy = edited(editing.args_subclass)
    run = copy.train_with_a_stop(width=3, eval_episodes=1)
    assert run.agent.args.width == checkpoint(run.folder)["args"]["width"] == 3
    assert copy.module.load_policy(run.folder).agent.extra.out_features == 3


@one_of_each
@pytest.mark.parametrize("subclass", [[], [editing.args_subclass]], ids=["Args", "subclass"])
def test_post_init_runs(edited, subclass):
    run = edited(*subclass, editing.post_init).train_with_a_stop(seed=5)
    assert checkpoint(run.folder)["args"]["hidden_sizes"] == (5, 5)


@only(dqn)
def test_readme_diff_is_munchausen_dqn(edited):
    (diff,) = re.findall(r"```diff\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    copy = edited(lambda source: source.patch(diff))
    targets = copy.module.munchausen_target(
        copy.Args(),
        rewards=torch.ones(3),
        discounts=torch.tensor([0.5, 0.5, 0]),
        qs=torch.tensor([[1, 1], [2, 0], [0, 0.03 * math.log(3)]]),  # π(a) is 1/2, about 0, and 1/4
        actions=torch.tensor([0, 1, 0]),
        next_qs=torch.tensor([[2.0, 2], [1, 3], [5, 5]]),
    )
    # With τ ln 2 = 0.020794: 1 - 0.9 × 0.020794 + 2.020794 / 2; 1 - 0.9 + 3 / 2; 1 - 1.8 × 0.020794
    assert targets.tolist() == pytest.approx([1.99168, 1.6, 0.96257], abs=1e-5)

    # One step, which pays the action. DQN would learn 0 and 1; here the worse one loses α too.
    quick = dict(total_timesteps=400, train_frequency=1, learning_rate=0.02, end_e=1.0)
    quick |= dict(norm_reward=False, layer_norm=False)
    agent = copy.train(PROBE | {"lengths": [1]}, **quick).agent
    assert agent.online(torch.zeros(1, 1))[0].tolist() == pytest.approx([-0.9, 1], abs=0.02)
    copy.train_with_a_stop()


@pytest.mark.parametrize(  # compiling is slow, and the other scripts are built like these
    "script, pieces",
    [(dqn, False), (ppo_continuous, False), (sac, False), (dqn, True)],
    ids=["dqn", "ppo_continuous", "sac", "in pieces"],
)
def test_edits_hold_under_compile(script, edited, pieces, request, capsys):
    """One copy has every edit that goes into the graph but dropout, whose masks would differ."""
    layers = (editing.batch_norm, editing.hook)
    learning = [editing.read_gradients, editing.loss_term]
    if pieces:  # a scheduler wraps its optimiser's step
        learning.insert(1, editing.new_parts)
    if pieces or script is not dqn:  # building C++ takes a minute, so only one does
        request.getfixturevalue("tracing_only")
    copy = edited(
        *layers, *learning, editing.small_rewards, editing.cost_critic, editing.args_subclass
    )
    changes = ending_on_a_target_copy(script) | dict(env_id="costs:Costly-v0", width=3)
    if script is sac:  # batch norm magnifies rounding, update by update
        changes["updates_per_timestep"] = 0.25
    plain, fast = copy.train(**changes), copy.train(compile=True, **changes)
    check_hooked_layers(copy)
    check_batch_norm(copy)
    check_gradients(copy)
    assert ("in pieces" in "".join(capsys.readouterr())) == pieces
    if pieces:
        check_new_parts(fast.agent)
    close = partial(torch.testing.assert_close, rtol=1e-2, atol=1e-4)
    close(*(run.agent.charts["losses/penalty"] for run in (fast, plain)))
    close(weights(fast.folder), weights(plain.folder))
    for run in (plain, fast):
        copy.train(resume=run.folder, total_timesteps=72, compile=False)
    close(weights(fast.folder), weights(plain.folder))
