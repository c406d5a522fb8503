"""Reading an ONNX file and its weights, with one-line errors."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from schedlib.base.errors import SchedlibError, summarize
from schedlib.frontends.onnx.graphs import all_nodes, domain_of, opsets_of, subgraphs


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
    external = list(filter(uses_external_data, _tensors(model)))
    try:
        files = {name: _weights_file(path, name) for name in _weights_files(model)}
        for tensor in external:
            _load(tensor, files)
    except (OSError, ValueError) as error:
        raise SchedlibError(f"Cannot read the weights of {path}: {summarize(error)}") from error
    return model


def _weights_file(model: Path, location: str) -> Path:
    """ONNX's own reader refuses every link, and Hugging Face's cache is made of them."""
    folders = model.absolute().parent.resolve(), model.resolve().parent
    is_inside = (
        not Path(location).is_absolute() and ".." not in Path(os.path.normpath(location)).parts
    )
    real = [(folder / location).resolve() for folder in folders] if is_inside else []
    found = next(filter(Path.is_file, real), None)
    if is_inside and not found:
        raise SchedlibError(f"The weights file of {model} is missing: {model.parent / location}.")
    if not found or not any(map(found.is_relative_to, folders)):
        raise SchedlibError(
            f"The weights of {model} are in {location!r}, which is outside the model's folder."
        )
    return found


def _load(tensor: onnx.TensorProto, files: dict[str, Path]) -> None:
    info = ExternalDataInfo(tensor)
    start, size = info.offset or 0, (path := files[info.location]).stat().st_size
    if start + (info.length or 0) > size:
        raise ValueError(f"{info.location} ends before the weight {tensor.name!r} does.")
    with path.open("rb") as file:
        file.seek(start)
        tensor.raw_data = file.read(info.length)
    tensor.ClearField("data_location")
    del tensor.external_data[:]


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
    external = filter(uses_external_data, _tensors(model))
    return sorted({ExternalDataInfo(tensor).location for tensor in external})


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for owner in (model.graph, *model.functions):
        for node in all_nodes(owner.node):
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
            yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)
