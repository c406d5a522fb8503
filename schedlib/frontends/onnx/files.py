"""Reading an ONNX file and its weights, with one-line errors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from schedlib.base.errors import SchedlibError, summarize
from schedlib.frontends.onnx.graphs import domain_of, opsets_of, subgraphs


def read(path: Path) -> onnx.ModelProto:
    """The model is never serialized again, so its weights may exceed protobuf's 2 GB."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise SchedlibError(f"Cannot read {path}: {error.strerror}.") from error
    except (DecodeError, ValueError) as error:
        raise SchedlibError(f"{path} is not an ONNX model: {summarize(error)}") from error
    if not model.graph.output:
        raise SchedlibError(f"{path} is not an ONNX model: it has no graph.")
    _check_opsets(model, str(path))
    files = ", ".join(names := _weights_files(model))
    if missing := [str(path.parent / name) for name in names if not (path.parent / name).exists()]:
        raise SchedlibError(f"The weights file of {path} is missing: {', '.join(missing)}.")
    try:
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise SchedlibError(f"Cannot read the weights in {files}: {summarize(error)}") from error
    return model


def checked(model: Any) -> onnx.ModelProto:
    if not isinstance(model, onnx.ModelProto):
        raise SchedlibError(f"Expected a path or an onnx.ModelProto, not {type(model).__name__}.")
    if not model.graph.output:
        raise SchedlibError("The ONNX model has no outputs.")
    _check_opsets(model, "The ONNX model")
    if names := _weights_files(model):
        raise SchedlibError(
            f"The model's weights are still in {', '.join(names)}. Give the model's path instead."
        )
    return model


def _check_opsets(model: onnx.ModelProto, subject: str) -> None:
    """They end a file, so one that is cut short may still parse. The oldest files have none."""
    is_standard = any(not domain_of(node) for node in model.graph.node)
    if is_standard and model.ir_version >= 3 and "" not in opsets_of(model):
        raise SchedlibError(f"{subject} does not name its opset. Was it cut short?")


def _weights_files(model: onnx.ModelProto) -> list[str]:
    external = filter(uses_external_data, _tensors(model.graph))
    return sorted({ExternalDataInfo(tensor).location for tensor in external})


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in subgraphs(node):
            yield from _tensors(inner)
