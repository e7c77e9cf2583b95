"""A module as the bytes of a file, and as the model that loads from those."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from .deployed import Deployed


def mapped(function: Callable, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: mapped(function, part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(mapped(function, part) for part in value)
    return function(value)


def any_batch(inputs: Any) -> Any:
    return mapped(lambda _: {0: torch.export.Dim.DYNAMIC}, inputs)


class InOrder(nn.Module):
    """Takes by position just the inputs that a policy has, so that a state needs no mask."""

    def __init__(self, module: Deployed, names: list[str]) -> None:
        super().__init__()
        self.policy = module
        self.names = names

    def forward(self, *inputs: Any) -> Any:
        return self.policy(**dict(zip(self.names, inputs, strict=True)))


def as_program(module: Deployed, inputs: dict[str, Any]) -> tuple[bytes, Callable]:
    values = tuple(inputs.values())
    program = torch.export.export(
        InOrder(module, list(inputs)), values, dynamic_shapes=[any_batch(values)]
    )
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes:  # type: ignore[union-attr]
            node.meta.pop("stack_trace", None)  # which has this machine's paths
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def as_onnx(module: Deployed, inputs: dict[str, Any]) -> tuple[bytes, Callable]:
    import onnxruntime
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    names = ["actions", "next_state"] if module.state_size else ["actions"]
    shapes = any_batch(inputs)
    program: Any = torch.onnx.export(
        module, (), kwargs=inputs, dynamic_shapes=shapes, output_names=names, verbose=False
    )
    ClearMetadataAndDocStringPass()(program.model)  # its stack traces have this machine's paths
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content)

    def model(*given: Any) -> Any:
        arrays: list[np.ndarray] = []
        mapped(lambda tensor: arrays.append(tensor.numpy()), given)
        feed = dict(zip([x.name for x in session.get_inputs()], arrays, strict=True))
        outputs = tuple(map(torch.from_numpy, session.run(None, feed)))
        return outputs if module.state_size else outputs[0]

    return content, model
