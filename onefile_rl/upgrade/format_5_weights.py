"""Format 4's networks and optimisers as format 5 holds them. Frozen, as to_format_5.py is."""

from math import ceil
from typing import Any

import torch
from torch import Tensor

from .format_5_spaces import Part
from .to_format_4 import Image

CONVOLUTIONS = {  # filters, kernel and stride of each layer
    "small": [(16, 3, 1)],
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "data-efficient": [(32, 5, 5), (64, 5, 5)],
    "a3c": [(16, 8, 4), (32, 4, 2)],
}
BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
Weights = dict[str, Tensor]


def flattened(name: str, state: Any) -> Weights:
    """A state_dict, or a list or dict of them, under the names that a module would give."""
    if isinstance(state, Tensor):
        return {name: state}
    if isinstance(state, list):
        state = dict(enumerate(state))
    if not isinstance(state, dict):
        return {}
    inner = [flattened(f"{name}.{key}", x) for key, x in state.items()]
    return {key: x for weights in inner for key, x in weights.items()}


def under(prefix: str, weights: Weights) -> list[str]:
    return [name for name in weights if name.startswith(prefix)]


class Networks:
    """Where each of a run's tensors goes. `old` has them as NETWORK.KEY, by their former names."""

    def __init__(
        self, algorithm: str, settings: dict[str, Any], parts: list[Part], old: Weights
    ) -> None:
        self.algorithm = algorithm
        self.settings = settings
        self.parts = parts
        self.old = old
        self.images = [i for i, part in enumerate(parts) if part.image]
        self.others = [i for i, part in enumerate(parts) if not part.image]
        self.encoders, self.readers = self.encoders_and_readers()

    def encoders_and_readers(self) -> tuple[list[str], list[str]]:
        """The new names of the encoders, and of the layers that read their features of images."""
        if self.algorithm == "sac":
            critics = ["critics", "target_critics"]
            twins = [f"{name}.twins.{i}.0" for name in critics for i in range(2)]
            return ["actor.0", *(f"{name}.encoder" for name in critics)], ["actor.1", *twins]
        if self.algorithm == "dqn":
            return ["online.0", "target.0"], ["online.1", "target.1"]
        if self.algorithm == "rainbow":
            layers = ["torso.1"]
            if len(self.settings["hidden_sizes"]) == 1:
                layers = ["advantage.hidden", "value.hidden"]
            readers = [f"{name}.{layer}" for name in ("online", "target") for layer in layers]
            return ["online.torso.0", "target.torso.0"], readers
        return ["features.0"], ["features.1"]

    def module_name(self, old: str) -> str:
        """A tensor's new name, but for its place inside an encoder."""
        if self.algorithm == "sac":
            if old.startswith("actor.layers."):  # the encoder now comes before them
                index, _, rest = old.removeprefix("actor.layers.").partition(".")
                return f"actor.{int(index) + 1}.{rest}"
            prefixes = {"actor.encoder.": "actor.0.", "temperature.": ""}
        elif self.algorithm.startswith("ppo"):
            prefixes = dict.fromkeys(["actor.mean.", "actor.logits.", "actor.layers."], "actor.")
            prefixes["actor.log_std"] = "log_std"
            prefixes["encoder."] = "features." if self.images else "features.0."
            prefixes["memory.inputs."] = "features."
            prefixes["memory.lstm."] = "lstm."
        else:
            return old
        for before, after in prefixes.items():
            if old.startswith(before):
                return after + old.removeprefix(before)
        return old

    def name(self, old: str) -> str:
        """A tower was numbered among the images, and now is among all the parts."""
        name = self.module_name(old)
        for prefix in (f"{encoder}.towers." for encoder in self.encoders):
            if name.startswith(prefix):
                index, _, rest = name.removeprefix(prefix).partition(".")
                return f"{prefix}{self.images[int(index)]}.{rest}"
        return name

    def weights(self) -> Weights:
        new = {}
        for old, tensor in self.old.items():
            new[self.name(old)] = self.reordered(self.name(old), tensor)
        networks = {name.partition(".")[0] for name in new}
        for encoder in self.encoders:
            if encoder.partition(".")[0] in networks | {"features"}:  # PPO's may hold nothing
                prefix = f"{encoder}.normalizers"
                old_ones = {x.removeprefix(f"{prefix}."): new.pop(x) for x in under(prefix, new)}
                new |= flattened(prefix, self.normalizers(old_ones))
        return new

    def normalizers(self, old: Weights) -> list[Weights]:
        """There was one for each image, and then one for all the rest. Now each part has one."""
        if not self.settings["norm_obs"]:  # they only divide
            divisors = [part.brightest for part in self.parts] if self.images else [1.0]
            zero = torch.zeros(())
            return [dict(count=zero, mean=zero, std=torch.tensor(x)) for x in divisors]

        def numbered(index: int) -> Weights:
            return {name: old[f"{index}.{name}"] for name in ("count", "mean", "std")}

        if not self.images:
            return [numbered(0)]
        new = {place: numbered(index) for index, place in enumerate(self.images)}
        if self.others:
            rest = numbered(len(self.images))
            widths = [self.feature_count(self.parts[i]) for i in self.others]
            pieces = zip(self.others, rest["mean"].split(widths), rest["std"].split(widths))
            new |= {i: dict(count=rest["count"], mean=mean, std=std) for i, mean, std in pieces}
        return [new[i] for i in sorted(new)]

    def reordered(self, name: str, tensor: Tensor) -> Tensor:
        """The images' features came first, and now keep their places among the parts."""
        layer, _, kind = name.rpartition(".")
        old_order = self.images + self.others
        if layer not in self.readers or "weight" not in kind or old_order == sorted(old_order):
            return tensor
        widths = [self.feature_count(self.parts[i]) for i in old_order]
        *blocks, actions = tensor.split([*widths, tensor.shape[1] - sum(widths)], 1)  # a critic's
        by_part = dict(zip(old_order, blocks))
        return torch.cat([*(by_part[i] for i in sorted(by_part)), actions], 1)

    def feature_count(self, part: Part) -> int:
        if part.image:
            return convolved_size(part.image, self.settings)
        return part.width * self.settings["frame_stack"]

    def trained_by(self, optimizer: str) -> list[str]:
        """The old names of an optimiser's parameters, in its old order."""
        networks = {"actor_optimizer": ["actor"], "critic_optimizer": ["critics"]}
        networks["optimizer"] = ["online"]
        if self.algorithm.startswith("ppo"):
            networks["optimizer"] = ["actor", "critic", "encoder", "memory"]
        names = [
            x for network in networks.get(optimizer, []) for x in under(f"{network}.", self.old)
        ]
        return [x for x in names if ".normalizers." not in x and not x.endswith(BATCH_NORM_BUFFERS)]

    def optimizer(self, name: str, old: dict[str, Any]) -> dict[str, Any]:
        """Adam's moments follow their parameters. Any that an edit added stay at the end."""
        names = list(map(self.name, self.trained_by(name)))
        order = names
        if self.algorithm.startswith("ppo"):
            modules = ["log_std", "features", "lstm", "actor", "critic"]
            order = sorted(names, key=lambda x: modules.index(x.partition(".")[0]))
        state = {}
        for index, moments in old["state"].items():
            if index >= len(names):
                state[index] = moments
                continue
            state[order.index(names[index])] = {
                key: x if key == "step" else self.reordered(names[index], x)
                for key, x in moments.items()
            }
        return {"state": state, "param_groups": old.get("param_groups", [])}


def convolved_size(image: Image, settings: dict[str, Any]) -> int:
    height, width = sides = image.sides
    name = settings["convolutions"].replace("auto", "nature" if min(sides) >= 36 else "small")

    def side_after(side: int, kernel: int, stride: int) -> int:
        padding = ceil((kernel - side) % stride / 2) * settings["pad_images"]
        return (side + 2 * padding - kernel) // stride + 1

    for _, kernel, stride in CONVOLUTIONS[name]:
        height = side_after(height, kernel, stride)
        width = side_after(width, kernel, stride)
    filters = CONVOLUTIONS[name][-1][0]
    return filters * height * width
