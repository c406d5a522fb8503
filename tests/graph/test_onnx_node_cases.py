"""The onnx package's own cases for the operators that the families cover."""

import importlib
import re

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as cases
from support import SCALE, run_model
from tvm.relax.frontend.onnx import from_onnx

import schedlib

OPERATORS = [
    "add",
    "argmax",
    "averagepool",
    "batch_normalization",
    "clip",
    "concat",
    "conv",
    "convtranspose",
    "erf",
    "exp",
    "gather",
    "gelu",
    "gemm",
    "globalaveragepool",
    "layernormalization",
    "logsoftmax",
    "matmul",
    "maxpool",
    "pad",
    "reducemax",
    "reducemean",
    "reducesum",
    "relu",
    "rmsnormalization",
    "sigmoid",
    "softmax",
    "tanh",
    "transpose",
]


def cases_of(operator):
    start = len(cases._NodeTestCases)
    importlib.import_module(f"{cases.__name__}.{operator}")
    found = [
        case for case in cases._NodeTestCases[start:] if not re.search("expanded|bool", case.name)
    ]
    return found[:: max(len(found) // (5 * SCALE), 1)]


def bound(case):
    """Inputs that say how to compute, such as axes and pads, must be constants for TVM."""
    model, (inputs, outputs) = (
        onnx.ModelProto.FromString(case.model.SerializeToString()),
        case.data_sets[0],
    )
    data = []
    for declared, values in zip(list(model.graph.input), map(np.asarray, inputs), strict=True):
        if declared.name in ("axes", "pads", "value"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, declared.name))
            model.graph.input.remove(declared)
        else:
            data.append(values)
    return model, data, outputs


def agrees(built, inputs, outputs):
    """On the first output. TVM's importer leaves the optional ones blank."""
    results = run_model(built, *inputs)
    got, wanted = results[0] if isinstance(results, list) else results, outputs[0]
    return got.shape == wanted.shape and np.allclose(got, wanted, 1e-3, 1e-5, equal_nan=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("operator", OPERATORS)
def test_node_cases(operator):
    passed = 0
    for case in cases_of(operator):
        model, inputs, outputs = bound(case)
        try:
            mod = from_onnx(model)
        except (ValueError, TypeError, RuntimeError, NotImplementedError, AssertionError):
            continue  # TVM's importer does not cover this case.
        if agrees(schedlib.compile(mod), inputs, outputs):
            passed += 1
        else:
            assert not agrees(mod, inputs, outputs), f"{case.name} is right with stock TVM"
    assert passed
