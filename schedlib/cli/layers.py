"""A model with each of its layers as an output, and what its own framework gives for those."""

from pathlib import Path
from typing import Any

import numpy as np
from tvm import ir

import schedlib


def onnx_layers(path: Path, inputs: dict[str, np.ndarray]) -> tuple[ir.IRModule, list[Any]]:
    import onnx
    import onnxruntime

    from schedlib.frontends.onnx.files import read
    from schedlib.frontends.onnx.graphs import needed_nodes

    def return_only(names: list[str]) -> None:
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)

    model = read(path)
    nodes = needed_nodes(model.graph.node, [output.name for output in model.graph.output])
    return_only(names := [node.output[0] for node in nodes if node.output[0]])
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    values = onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, inputs)
    tensors = {n: x for n, x in zip(names, values, strict=True) if isinstance(x, np.ndarray)}
    return_only(list(tensors))
    shapes = {name: list(x.shape) for name, x in inputs.items()}
    return schedlib.from_onnx(model, shapes), list(tensors.values())


def pytorchs_layers(path: Path, inputs: dict[str, np.ndarray]) -> tuple[ir.IRModule, list[Any]]:
    import torch

    from schedlib.frontends.torch.programs import Saved, outputs_of

    model, arrays = Saved(path, gives_layers=True), list(inputs.values())
    return schedlib.from_torch(model, tuple(map(torch.tensor, arrays))), outputs_of(model, arrays)
