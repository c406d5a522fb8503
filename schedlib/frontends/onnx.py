"""Reading an ONNX file with one-line errors."""

import contextlib
import io
import math
import os
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tvm import ir, tirx

from schedlib.base.environment import check_bytes
from schedlib.base.errors import SchedlibError, summarize

Shape = list[int | str]  # A name is a length that stays symbolic.


@dataclass(frozen=True)
class OnnxModel:
    path: Path
    mod: ir.IRModule
    shapes: dict[str, Shape]
    dtypes: dict[str, np.dtype]

    def random_inputs(self) -> dict[str, np.ndarray]:
        """Integers are 0 or 1, which suits any index, mask or token type."""
        random, inputs = np.random.default_rng(0), {}
        for name, shape in self.shapes.items():
            if any(isinstance(extent, str) for extent in shape):
                raise SchedlibError(f"Input {name!r} needs a size for each dimension to be run.")
            check_bytes(f"input {name!r}, of shape {shape},", 16 * math.prod(map(int, shape)))
            is_float = self.dtypes[name].kind == "f"
            values = random.standard_normal(shape) if is_float else random.integers(0, 2, shape)
            inputs[name] = np.asarray(values).astype(self.dtypes[name])
        return inputs

    def batches(self, path: Path) -> list[tuple[np.ndarray, ...]]:
        """An .npz file's arrays, cut along their first axis into batches of the model's size."""
        try:
            with np.load(path) as archive:
                arrays = dict(archive)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise SchedlibError(
                f"Cannot read {path} as an .npz file: {summarize(error)}"
            ) from error
        if len(arrays) == len(self.shapes) == 1:
            arrays = dict(zip(self.shapes, arrays.values(), strict=True))
        columns = []
        for name, shape in self.shapes.items():
            if name not in arrays:
                raise SchedlibError(
                    f"{path} lacks the input {name!r}. It has: {', '.join(arrays)}."
                )
            samples = np.atleast_1d(arrays[name])
            if samples.ndim > len(shape):  # It is already a stack of batches.
                columns.append(list(samples))
                continue
            size = shape[0] if shape and isinstance(shape[0], int) else 1
            columns.append(
                [samples[i : i + size] for i in range(0, max(len(samples) - size + 1, 1), size)]
            )
        if len(set(map(len, columns))) > 1:
            raise SchedlibError(f"The arrays in {path} hold different numbers of samples.")
        return list(zip(*columns, strict=True))


def from_onnx(model: Any, shapes: Mapping[str, Sequence[int | str]] | None = None) -> ir.IRModule:
    """Import an ONNX file or `ModelProto`. Open dimensions stay symbolic."""
    proto = _read(Path(model)) if isinstance(model, str | os.PathLike) else model
    from tvm.relax.frontend.onnx import from_onnx as convert

    shapes = {name: list(shape) for name, shape in (shapes or {}).items()}
    names = {extent for shape in shapes.values() for extent in shape if isinstance(extent, str)}
    symbols = {name: tirx.Var(name, "int64") for name in names}
    sizes = {name: [symbols.get(e, e) for e in shape] for name, shape in shapes.items()}  # type: ignore[arg-type]
    chatter = io.StringIO()  # The importer prints the node that it fails on, with its operands.
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(chatter):
            warnings.simplefilter("ignore")
            mod = convert(proto, sizes)
    except Exception as error:
        operator = re.search(r"Error converting operator (\w+)", chatter.getvalue())
        where = f"the operator {operator[1]} in " if operator else ""
        raise SchedlibError(f"TVM cannot import {where}the model: {summarize(error)}") from error
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [i.name for i in proto.graph.input if i.name not in weights]
    main = mod["main"].with_attr("schedlib.input_names", inputs)
    mod["main"] = main.with_attr("schedlib.output_names", [o.name for o in proto.graph.output])
    return mod


def load_onnx(path: Path, shape_options: Sequence[str]) -> OnnxModel:
    model = _read(path)
    from onnx.helper import tensor_dtype_to_np_dtype

    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {i.name: i.type.tensor_type for i in model.graph.input if i.name not in weights}
    shapes = _shapes(inputs, dict(map(_parse_shape, shape_options)))
    dtypes = {name: tensor_dtype_to_np_dtype(tensor.elem_type) for name, tensor in inputs.items()}
    return OnnxModel(path, from_onnx(model, shapes), shapes, dtypes)


def _read(path: Path) -> Any:
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError:
        raise SchedlibError(
            "Reading ONNX models needs the onnx package: pip install onnx"
        ) from None
    try:
        model = onnx.load(path, format="protobuf")
    except OSError as error:
        raise SchedlibError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise SchedlibError(f"{path} is not an ONNX model: {summarize(error)}") from error
    if not model.graph.output:
        raise SchedlibError(f"{path} is not an ONNX model: it has no graph.")
    return model


def _parse_shape(option: str) -> tuple[str, Shape]:
    """NAME=1,3,224,224 or NAME=1x3x224x224. With no name, it is for every input."""
    name, _, text = option.rpartition("=")
    text = text.strip("[]() ")
    parts = re.split("[x×]" if re.fullmatch(r"[\dx×]+", text) else ",", text)
    parts = [part.strip() for part in parts]
    if not all((part.isdecimal() and int(part) > 0) or part.isidentifier() for part in parts):
        raise SchedlibError(f"Bad --shape {option!r}. Write it as NAME=1,3,224,224.")
    return name, [int(part) if part.isdecimal() else part for part in parts]


def _shapes(inputs: dict[str, Any], given: dict[str, Shape]) -> dict[str, Shape]:
    """Each input's shape. An option names an input, or a dimension that the model has named."""
    declared = {
        name: [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in t.shape.dim]
        for name, t in inputs.items()
    }
    dimensions = {dim for shape in declared.values() for dim in shape if isinstance(dim, str)}
    for name in given.keys() - inputs.keys() - {""}:
        if name not in dimensions or len(given[name]) != 1:
            raise SchedlibError(f"The model has no input {name!r}. It has: {', '.join(inputs)}.")
    sizes: dict[int | str, int | str] = {
        n: given[n][0] for n in given.keys() - inputs.keys() - {""}
    }
    shapes = {}
    for name, dims in declared.items():
        is_open = not inputs[name].HasField("shape") or any(isinstance(d, str) for d in dims)
        shape = given.get(name) or (given.get("") if is_open or len(inputs) == 1 else None)
        if shape is None:
            if not inputs[name].HasField("shape") or set(dims) & dimensions - sizes.keys():
                raise SchedlibError(
                    f"Input {name!r} has no fixed shape: {dims}. Give --shape {name}=SIZE,SIZE,…"
                )
            shape = [sizes.get(dim, dim) for dim in dims]
        elif inputs[name].HasField("shape") and len(shape) != len(dims):
            raise SchedlibError(f"Input {name!r} has {len(dims)} dimensions, {dims}, not {shape}.")
        shapes[name] = shape
    return shapes
