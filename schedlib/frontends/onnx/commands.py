"""A model as the commands see it: its `--shape` options, and data to run it on."""

import math
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tvm import ir

from schedlib.base.environment import check_bytes
from schedlib.base.errors import SchedlibError, summarize
from schedlib.frontends.onnx.inputs import Shape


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


def parse_shape(option: str) -> tuple[str, Shape]:
    """NAME=1,3,224,224 or NAME=1x3x224x224. With no name, it is for every input."""
    name, _, text = option.rpartition("=")
    text = text.strip("[]() ")
    parts = re.split("[x×]" if re.fullmatch(r"[\dx×]+", text) else ",", text)
    parts = [part.strip() for part in parts]
    if not all((part.isdecimal() and int(part) > 0) or part.isidentifier() for part in parts):
        raise SchedlibError(f"Bad --shape {option!r}. Write it as NAME=1,3,224,224.")
    return name, [int(part) if part.isdecimal() else part for part in parts]
