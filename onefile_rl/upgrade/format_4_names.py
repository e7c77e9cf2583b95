"""What the networks of format 4 call their tensors, in order. Frozen, as to_format_4.py is."""

from typing import Any

CONVOLUTION_LAYERS = {"small": 1, "nature": 3, "data-efficient": 2, "a3c": 2}
LINEAR = ["weight", "bias"]  # a convolution and a LayerNorm have the same
NOISY_LINEAR = [*LINEAR, "weight_std", "bias_std"]
BATCH_NORM = [*LINEAR, "running_mean", "running_var", "num_batches_tracked"]


def tensor_names(
    algorithm: str, settings: dict[str, Any], image_sides: tuple[int, int] | None
) -> dict[str, list[str]]:
    """For each part of a run of format 1 or 2, which saw one image or one vector."""
    encoder = encoder_names(settings, image_sides)
    depth = len(settings["hidden_sizes"])
    if algorithm == "dqn":
        network = dqn_names(encoder, depth, settings["layer_norm"])
        return {"online": network, "target": network}
    if algorithm == "rainbow":
        network = rainbow_names(encoder, depth, settings)
        return {"online": network, "target": network, "support": ["atoms"]}
    if algorithm == "sac":
        return sac_names(encoder, depth, settings["crossq"])

    if image_sides:  # PPO's actor and critic then share every hidden layer
        encoder = under(0, encoder) + linear_layers(depth, first=1)
        depth = 0
    head = linear_layers(depth + 1)
    if algorithm == "ppo_continuous":
        actor = ["log_std", *under("mean", head)]
    else:
        actor = under("logits", head)
    return {"encoder": encoder, "actor": actor, "critic": head}


def under(module: str | int, names: list[str]) -> list[str]:
    return [f"{module}.{name}" for name in names]


def linear_layers(count: int, first: int = 0) -> list[str]:
    """Of an nn.Sequential, in which an activation follows each."""
    return [name for i in range(count) for name in under(first + 2 * i, LINEAR)]


def encoder_names(settings: dict[str, Any], image_sides: tuple[int, int] | None) -> list[str]:
    names = []
    if settings["norm_obs"]:
        names += under("normalizers.0", ["count", "mean", "std"])
    if image_sides:
        kind = settings["convolutions"]
        if kind == "auto":
            kind = "nature" if min(image_sides) >= 36 else "small"
        names += under("towers.0", linear_layers(CONVOLUTION_LAYERS[kind]))
    return names


def dqn_names(encoder: list[str], depth: int, layer_norm: bool) -> list[str]:
    names = under(0, encoder) + linear_layers(depth, first=1)
    if layer_norm:
        return names + under(2 * depth, LINEAR) + under(2 * depth + 2, LINEAR)
    return names + under(2 * depth + 1, LINEAR)


def rainbow_names(encoder: list[str], depth: int, settings: dict[str, Any]) -> list[str]:
    layer = NOISY_LINEAR if settings["noisy"] else LINEAR
    stream = under("hidden", layer)
    if settings["layer_norm"]:
        stream += under("norm", LINEAR)
    stream += under("output", layer)
    names = under("torso", under(0, encoder) + linear_layers(depth - 1, first=1))
    names += under("advantage", stream)
    if settings["dueling"]:
        names += under("value", stream)
    return names


def sac_names(encoder: list[str], depth: int, crossq: bool) -> dict[str, list[str]]:
    if crossq:  # batch norm follows each activation
        twin = []
        for i in range(depth):
            twin += under(3 * i, LINEAR) + under(3 * i + 2, BATCH_NORM)
        twin += under(3 * depth, LINEAR)
    else:
        twin = linear_layers(depth + 1)
    critics = under("encoder", encoder) + under("twins.0", twin) + under("twins.1", twin)
    return {
        "actor": under("encoder", encoder) + under("layers", linear_layers(depth + 1)),
        "critics": critics,
        "target_critics": critics,
        "temperature": ["log_alpha"],
    }
