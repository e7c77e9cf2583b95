"""What random play can show to be wrong with an environment, each with its remedy."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from .random_play import LONGEST, Episode, Player


@dataclass(frozen=True)
class Finding:
    text: str
    remedy: str
    is_fault: bool = False  # and not only a note


def listed(items: Any) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:8]) + (f" and {len(words) - 8} more" if len(words) > 8 else "")


def endings(player: Player, episodes: list[Episode]) -> Iterator[Finding]:
    endless = [len(x.rewards) for x in episodes if len(x.rewards) == LONGEST and not x.ended]
    has_limit = player.env.spec and player.env.spec.max_episode_steps
    if not has_limit and (endless or not any(episode.ended for episode in episodes)):
        steps = max(endless or [len(episode.rewards) for episode in episodes])
        remedy = "Register it with max_episode_steps, or return truncated=True at a time limit."
        yield Finding(f"An episode had not ended after {steps:,} steps.", remedy)
    ended = [episode for episode in episodes if episode.ended and not episode.is_lost]
    lengths = Counter(len(episode.rewards) for episode in ended)
    if len(lengths) > 2 and not any(episode.terminated for episode in ended):
        text = (
            f"Episodes are `truncated` at {len(lengths)} different steps, and never `terminated`."
        )
        remedy = (
            "If a fall or a goal ends them, the two flags are swapped: `step` returns terminated "
            "first, and truncated is only for a time limit."
        )
        yield Finding(text, remedy)
    limit = max(lengths, default=0)
    longest = [episode for episode in ended if len(episode.rewards) == limit]
    # Episodes that end for a reason thin out. At a time limit they pile up, as they do at a wall.
    piled_up = limit >= 5 and len(longest) >= 3 + 4 * lengths[limit - 1]
    if not (piled_up and all(episode.terminated for episode in longest)):
        return
    text = f"{len(longest)} of {lengths.total()} episodes are `terminated` at exactly step {limit}"
    if observes_time(longest):
        remedy = "That is right if the task itself ends then. If not, return it as `truncated`."
        yield Finding(f"{text}, and the observation tells the time.", remedy)
    elif all(episode.truncated for episode in longest):  # so it says itself that the time is up
        remedy = (
            "Return truncated=True and terminated=False there. Or, if the task itself ends then, "
            "put the time left in the observation."
        )
        yield Finding(f"{text}: a time limit, which the agent cannot see coming.", remedy, True)
    else:
        remedy = (
            "If it is a death that better play avoids, that is right. If it is a time limit, it is "
            "a fault that spoils every value: return truncated=True and terminated=False there."
        )
        yield Finding(f"{text}, and random play cannot tell why.", remedy)


def observes_time(episodes: list[Episode]) -> bool:
    """Whether features that are the same in every episode mark the last step that is acted on."""
    features = np.array([episode.features[:-1] for episode in episodes])  # [E, T, F]
    clocks = features[0][:, (features == features[0]).all((0, 1))]
    return not (clocks[:-1] == clocks[-1]).all(1).any()


def observations(player: Player, episodes: list[Episode]) -> Iterator[Finding]:
    if player.reuses_array:
        remedy = "The scripts copy it, but other code may not. Return a copy."
        yield Finding("`step` changes the array that it returned before: it is reused.", remedy)
    if player.edits_action:
        remedy = "The scripts give it a copy, but other code may not. Edit a copy of your own."
        yield Finding("`step` edits its action in place.", remedy)
    if player.outside:
        value, space = player.outside
        remedy = "The scripts allow that. If it is no slip, widen the bounds."
        yield Finding(f"It observed {value:g}, which is outside its space, {space}.", remedy)
    # A one-hot's or a picture's numbers are often constant, or rare, with nothing wrong.
    plain = [isinstance(x, spaces.Box) and x.dtype not in (np.uint8, bool) for x in player.parts]
    chosen = np.repeat(plain, player.widths)[player.kept]
    everything = np.concatenate([episode.features for episode in episodes]).astype(float)
    features, names = everything[:, chosen], player.kept[chosen]
    if not np.ptp(everything, axis=0).any():
        yield Finding("The observation is constant.", "Put in it what the best action depends on.")
    elif len(constant := names[np.ptp(features, axis=0) == 0]):
        remedy = "See that they are filled in, unless only good play moves them."
        yield Finding(f"These features are constant, counting from 0: {listed(constant)}.", remedy)
    found = [(name, outlier(column)) for name, column in zip(names, features.T, strict=True)]
    if outliers := [f"{value:g} in feature {name}" for name, value in found if value is not None]:
        remedy = "The scripts shrink these. If one is a code for no reading, give it a flag."
        yield Finding(f"There are outliers: {listed(outliers)}.", remedy)


def outlier(values: np.ndarray) -> float | None:
    """The farthest value, if it is over 100 times as far out as nearly all the distinct others."""
    distinct = np.unique(values)
    distances = np.abs(distinct - np.median(distinct))
    usual = np.quantile(distances, 0.95, method="lower")
    if len(distinct) > 2 and distances.max() > 100 * usual:
        return float(distinct[distances.argmax()])
    return None


def rewards(episodes: list[Episode]) -> Iterator[Finding]:
    paid = np.concatenate([episode.rewards for episode in episodes])
    ((commonest, count),) = Counter(paid.tolist()).most_common(1)
    others = len(paid) - count
    shaping = "Pay for progress toward the goal, or start some episodes near it."
    if others == 0:
        text = f"The reward is always the same, {commonest:g}."
        if commonest and len({len(x.rewards) for x in episodes if x.terminated}) > 1:
            yield Finding(text, "That is enough if how long an episode lasts is what matters.")
        else:
            yield Finding(f"{text} Random play found nothing to learn from.", shaping)
    elif others < len(paid) / 500:
        text = f"Rewards are very rare: only {others:,} of {len(paid):,} are not {commonest:g}."
        yield Finding(text, shaping)
    if (value := rare_reward(episodes)) is not None:
        remedy = (
            "If it is real, use rainbow.py or sac.py, which count it in full once it has recurred. "
            "PPO's clipped objective can ignore it."
        )
        yield Finding(f"A rare reward, {value:g}, is far larger than the others.", remedy)


def rare_reward(episodes: list[Episode]) -> float | None:
    """The farthest reward, if under one episode in 20 has any 100 times the size of most."""
    paid = np.concatenate([episode.rewards for episode in episodes])
    large = 100 * np.quantile(abs(paid), 0.99, method="lower")
    share = np.mean([np.abs(episode.rewards).max() > large for episode in episodes])
    if large and 0 < share < 1 / 20:  # beside zeros alone, it is only a sparse reward
        return float(paid[abs(paid).argmax()])
    return None


def repeats(player: Player, episodes: list[Episode], deadline: float) -> Iterator[Finding]:
    """Replays some episodes: as they were, and then with each part of the action changed."""
    scripts = [(seed, episode.actions[:200]) for seed, episode in enumerate(episodes[:20])]
    while len(scripts) > 1 and sum(len(actions) for _, actions in scripts) > 400:
        scripts.pop()
    # If few actions pay, only an episode that met one can show that they matter.
    usual = np.median(np.concatenate([episode.rewards for episode in episodes]))
    surprises = [abs(np.array(episode.rewards) - usual) for episode in episodes]
    rarest = int(np.argmax([surprise.max() for surprise in surprises]))
    scripts.append((rarest, episodes[rarest].actions[: 1 + surprises[rarest].argmax()]))
    firsts = [player.play(seed, deadline, actions) for seed, actions in scripts]

    def unchanged(change: Any) -> bool:
        for first, (seed, actions) in zip(firsts, scripts, strict=True):
            if not first.matches(player.play(seed, deadline, map(change, actions))):
                return False
        return True

    if not unchanged(lambda action: action):
        if time.monotonic() < deadline:  # or else the replay was only cut short
            remedy = "Call super().reset(seed=seed), and draw only from self.np_random."
            yield Finding("The same seed and actions do not repeat an episode.", remedy)
        return
    if player.has_masks:  # another action may not be allowed
        return
    space, remedy = player.action_space, "See that `step` reads it, and that it has an effect."
    if unchanged(lambda action: space.sample()):
        yield Finding("The actions change nothing that is observed or paid.", remedy)
    elif space.shape and np.prod(space.shape) > 1:
        parts = range(np.prod(space.shape))
        if idle := [i for i in parts if unchanged(lambda x, i=i: redrawn(space, x, i))]:
            yield Finding(f"These parts of the action change nothing: {listed(idle)}.", remedy)


def reseeding(player: Player, deadline: float) -> Iterator[Finding]:
    """Training gives `reset` a seed once. After that, its episodes must still differ."""
    seeded = []
    for seed in range(20):
        first, second, third = (player.play_alike(x, deadline, 30) for x in (seed, None, None))
        if time.monotonic() > deadline or not second.matches(third):
            return
        seeded.append(first)
    # With one start far likelier than the rest, those pairs could have matched by chance.
    if max(sum(map(episode.matches, seeded)) for episode in seeded) <= 15:
        text = "With no seed, `reset` repeats an episode, so training would see only that one."
        remedy = "Call super().reset(seed=seed), and seed nothing again when seed is None."
        yield Finding(text, remedy, is_fault=True)


def redrawn(space: Any, action: np.ndarray, index: int) -> np.ndarray:
    changed = action.copy()
    changed.flat[index] = space.sample().flat[index]
    return changed


def gymnasiums_own(player: Player) -> Iterator[Finding]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_env(player.env.unwrapped, skip_render_check=True, skip_close_check=True)
            complaints = []
        except Exception as error:  # random play has passed, so this would not stop a run
            complaints = [str(error)]
    complaints += [str(warning.message) for warning in caught]
    # The scripts scale both spaces, and random play has judged the bounds and the rewards.
    harmless = ["infinity", "symmetric and normalized", "environment has not been registered"]
    harmless += ["not within the observation space", "The reward returned by"]
    if player.edits_action:  # it takes that for a seed that does not repeat
        harmless += ["Deterministic step"]
    for complaint in dict.fromkeys(complaints):
        if not any(words in complaint for words in harmless):
            plain = complaint.replace("\x1b[33mWARN: ", "").replace("\x1b[0m", "")
            yield Finding(f"gymnasium's checker says: {plain[:300]}", "Follow its advice.")
