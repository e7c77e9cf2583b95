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
    lengths = Counter(len(episode.rewards) for episode in episodes if episode.ended)
    limit = max(lengths, default=0)
    longest = [episode for episode in episodes if episode.ended and len(episode.rewards) == limit]
    # Episodes that end for a reason thin out. At a time limit, they pile up.
    piled_up = limit >= 5 and len(longest) >= 3 + 4 * lengths[limit - 1]
    if not (piled_up and all(episode.terminated for episode in longest)):
        return
    text = f"{len(longest)} of {lengths.total()} episodes are `terminated` at exactly step {limit}"
    if observes_time(longest):
        remedy = "That is right if the task itself ends then. If not, return it as `truncated`."
        yield Finding(f"{text}, and the observation tells the time.", remedy)
    else:
        remedy = (
            "Return truncated=True and terminated=False there. Or, if the task itself ends then, "
            "put the time left in the observation."
        )
        yield Finding(f"{text}: a time limit, which the agent cannot see coming.", remedy, True)


def observes_time(episodes: list[Episode]) -> bool:
    """Whether features that are the same in every episode mark the last step that is acted on."""
    features = np.array([episode.features[:-1] for episode in episodes])  # [E, T, F]
    clocks = features[0][:, (features == features[0]).all((0, 1))]
    return not (clocks[:-1] == clocks[-1]).all(1).any()


def observations(player: Player, episodes: list[Episode]) -> Iterator[Finding]:
    if player.reuses_array:
        remedy = "The scripts copy it, but other code may not. Return a copy."
        yield Finding("`step` changes the array that it returned before: it is reused.", remedy)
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
    """The farthest reward, if it is over 100 times as large as all but 1% of them."""
    paid = np.concatenate([episode.rewards for episode in episodes])
    sizes = abs(paid)
    usual = np.quantile(sizes, 0.99, method="lower")
    if 0 < 100 * usual < sizes.max():  # beside zeros alone, it is only a sparse reward
        return float(paid[sizes.argmax()])
    return None


def repeats(player: Player, episodes: list[Episode], deadline: float) -> Iterator[Finding]:
    """Replays the first episodes: as they were, and then with each part of the action changed."""
    scripts = [(seed, episode.actions[:200]) for seed, episode in enumerate(episodes[:20])]
    while len(scripts) > 1 and sum(len(actions) for _, actions in scripts) > 400:
        scripts.pop()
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
    # The scripts scale both spaces, so these are no matter.
    harmless = ("infinity", "symmetric and normalized", "environment has not been registered")
    for complaint in dict.fromkeys(complaints):
        if not any(words in complaint for words in harmless):
            plain = complaint.replace("\x1b[33mWARN: ", "").replace("\x1b[0m", "")
            yield Finding(f"gymnasium's checker says: {plain[:300]}", "Follow its advice.")
