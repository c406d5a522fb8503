"""ONNX's own node tests, run through `from_onnx` and `compile`."""

import argparse
import os
import re
import warnings
from collections import Counter
from functools import cache

if __name__ == "__main__":
    os.environ["TVM_NUM_THREADS"] = "1"  # TVM's workers do not survive a fork.

import numpy as np
import onnx
import tvm
from forked import add_log_options, verdicts_of
from tvm import relax

import schedlib
from schedlib import from_onnx


@cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def outcome(case):
    """("passed", "refused" or "wrong", and why). Any error but a refusal at import is raised.

    The tests feed axes, scales and the like as inputs, where real models have constants. A case
    that is refused for this is tried again with them bound, and may then have "passed bound".
    """
    inputs, outputs = ([as_array(x) for x in values] for values in case.data_sets[0])
    model, verdict = onnx.ModelProto.FromString(case.model.SerializeToString()), "passed"
    try:
        mod = from_onnx(model)
    except schedlib.SchedlibError as error:
        if "constant" not in str(error):
            return "refused", str(error)
        for declared, values in zip(model.graph.input[1:], inputs[1:]):
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, declared.name))
        inputs, verdict = inputs[:1], "passed bound"
        try:
            mod = from_onnx(model)
        except schedlib.SchedlibError as error:
            return "refused", str(error)
    if len(mod["main"].params) > len(inputs):
        return "random", ""
    main = relax.VirtualMachine(schedlib.compile(mod), tvm.cpu())["main"]
    results = main(*(tvm.runtime.tensor(x.copy(order="C")) for x in inputs))
    got, wanted = list(_leaves(results)), list(_leaves(outputs))
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in wanted]:
        return "wrong", f"gave {[(x.shape, str(x.dtype)) for x in got]}"
    for ours, theirs in zip(got, wanted):
        # A sum of 16-bit floats depends on its order, to a few units in the last place.
        rounding = {"float16": 2e-3, "bfloat16": 2e-2}.get(str(theirs.dtype), 0)
        tolerances = max(case.rtol, rounding), max(case.atol, 1e-5, rounding)
        if "float" not in str(theirs.dtype):
            agrees = np.array_equal(ours, theirs)
        else:
            agrees = np.allclose(np.float64(ours), np.float64(theirs), *tolerances, equal_nan=True)
        if not agrees:
            return "wrong", f"gave {ours.ravel()[:8]} for {theirs.ravel()[:8]}"
    return verdict, ""


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def _leaves(value):
    if isinstance(value, np.ndarray | tvm.runtime.Tensor):
        yield value if isinstance(value, np.ndarray) else value.numpy()
    else:
        for item in value:
            yield from _leaves(item)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    add_log_options(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = {case.name: case for case in all_cases() if re.search(options.pattern, case.name)}
    print(dict(Counter(verdicts_of(lambda name: outcome(cases[name]), cases, options).values())))
