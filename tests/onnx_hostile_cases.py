"""The graphs of ONNX's node tests, on hostile values, beside ONNX Runtime.

    python tests/onnx_hostile_cases.py [--each 3] [PATTERN]

Each is run with NaN, infinities, a type's ends and ties planted in its data, in float16, and with
an empty first axis. ONNX's reference evaluator is right too, since the standard is often silent.
"""

import argparse
import os
import random
import re
import warnings
from collections import Counter

if __name__ == "__main__":
    os.environ["TVM_NUM_THREADS"] = "1"  # TVM's workers do not survive a fork.

import numpy as np
import onnx
from forked import add_log_options, verdicts_of
from onnx.reference import ReferenceEvaluator
from onnx_node_cases import all_cases, as_array

import schedlib

# Their second input is data too. Any other's is a weight, an index or a setting.
PAIRWISE = re.compile(
    "Add|Sub|Mul|Div|Mod|Pow|Max|Min|Sum|Mean|Equal|Less.*|Greater.*|Bitwise.*|PRelu|Concat|MatMul"
)
# These take sizes, or are undefined beyond the range of their result.
UNDEFINED = re.compile("Cast.*|.*Quantize.*|Range|ConstantOfShape|NonMax.*|.*Window|MelWeight.*")
# As in PyTorch, their float32 sums overflow on huge inputs. The reference evaluator's do not.
OVERFLOWS = ("GlobalLpPool", "MeanVarianceNormalization")


def _model(case, inputs, data):
    """With these inputs' types and shapes. All but the first `data` are constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    names, graph = [value.name for value in model.graph.input], model.graph
    del graph.input[:], graph.value_info[:]
    for position, (name, x) in enumerate(zip(names, inputs)):
        if position < data:
            code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
        else:
            graph.initializer.append(onnx.numpy_helper.from_array(x, name))
    for output in graph.output:
        output.ClearField("type")
    return model


def _planted(x, chance, is_first):
    x, is_float = x.copy(), x.dtype.kind == "f"
    if x.dtype.kind not in "fiu" or not x.size:
        return x
    ends = np.finfo(x.dtype) if is_float else np.iinfo(x.dtype)
    kinds = [[np.nan], [np.inf, -np.inf], [0.0, -0.0], [x.flat[0]]] if is_float else [[x.flat[0]]]
    # Both ends of a float at once would make a sum depend on its order.
    kinds += [[ends.min], [ends.max]] if is_float else [[ends.min, ends.max]]
    values = chance.choice(kinds)
    for place in chance.sample(range(x.size), -(-x.size // 4)):
        x.flat[place] = chance.choice(values)
    if (
        is_first
        and x.ndim > 1
        and chance.random() < 0.3
        and not (is_float and values == [ends.max])
    ):
        x[(0,) * (x.ndim - 1)] = -np.inf if is_float else ends.min
    return x


def _session(model):
    import onnxruntime  # not before a fork, since it starts threads

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), settings)


def _answer(peer, model, feed):
    """None if the peer refuses."""
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in peer(model).run(None, feed)]
    except Exception:  # noqa: BLE001 - Theirs have no common base.
        return None


def _difference(got, answers, is_huge):
    """Where huge but finite inputs give a peer no number, it has overflowed, and has no answer."""
    want = answers[0]
    if got.dtype != want.dtype or all(got.shape != answer.shape for answer in answers):
        return f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
    agrees = np.zeros(got.shape, bool)
    for right in (answer for answer in answers if answer.shape == got.shape):
        agrees |= got == right
        if got.dtype.kind == "f":
            tolerance = 1e-2 if got.dtype == "float16" else 1e-3
            agrees |= np.isclose(np.float64(got), np.float64(right), tolerance, tolerance, True)
            agrees |= ~np.isfinite(right) & is_huge
    return "" if agrees.all() else f"{got[~agrees][:3]} at {np.argwhere(~agrees)[0]}"


def outcome(case, seed=0):
    """("right", "refused", "wrong" or "not run", and why). ONNX Runtime decides what is run.

    For a graph that it lacks, such as one of the newest opset, the reference evaluator does.
    """
    inputs, chance = [as_array(x) for x in case.data_sets[0][0]], random.Random(seed)
    outputs = [as_array(y) for y in case.data_sets[0][1]]
    operator = case.model.graph.node[0].op_type
    if not inputs or not all(isinstance(x, np.ndarray) for x in inputs + outputs):
        return "not run", "it does not take and give tensors"
    data = 2 if PAIRWISE.fullmatch(operator) else 1
    halves = [x.astype("float16") if x.dtype == "float32" else x for x in inputs]
    empty = [x[:0] if i < data and x.ndim else x for i, x in enumerate(inputs)]
    # ONNX Runtime ends the process on a GRU of no steps.
    variants = (
        [inputs]
        + [halves] * (inputs[0].dtype == "float32")
        + [empty] * (inputs[0].ndim > 0 and operator != "GRU")
    )
    verdict, ordinary = ("not run", "no peer runs it"), _model(case, inputs, data)
    feed = {value.name: x for value, x in zip(ordinary.graph.input, inputs)}
    peer = ReferenceEvaluator if _answer(_session, ordinary, feed) is None else _session
    for variant in variants:
        model, ours = _model(case, variant, data), None
        for turn in range(1 if UNDEFINED.fullmatch(operator) or variant is empty else 8):
            given = [
                _planted(x, chance, not i) if turn else x for i, x in enumerate(variant[:data])
            ]
            feed = {value.name: x for value, x in zip(model.graph.input, given)}
            if (wanted := _answer(peer, model, feed)) is None:
                continue
            try:
                ours = ours or schedlib.load(schedlib.compile(schedlib.from_onnx(model)))
                results = ours.run(feed)
            except schedlib.SchedlibError as error:
                if re.search("TVM cannot|a bug in", str(error)):
                    raise
                verdict = verdict if verdict[0] == "right" else ("refused", str(error))
                break
            also = _answer(ReferenceEvaluator, model, feed) or wanted
            if operator == "Sign":  # The standard is silent on NaN, and PyTorch gives 0.
                also = [np.nan_to_num(wanted[0])]
            is_huge = all(np.isfinite(x).all() for x in given) and (np.abs(given[0]) > 1e30).any()
            if is_huge and operator in OVERFLOWS:
                continue
            for got, *answers in zip(results, wanted, also):
                if fault := _difference(got, answers, is_huge):
                    return "wrong", f"{fault} on {[(str(x.dtype), x.shape) for x in given]}"
            verdict = "right", ""
    return verdict


def chosen(cases, each):
    """So many of each operator, spread over its cases."""
    groups = {}
    for case in cases:
        if len(case.model.graph.node) == 1 and "expanded" not in case.name:
            groups.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return [case for group in groups.values() for case in group[:: -(-len(group) // each)]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--each", type=int, default=3)
    add_log_options(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = {
        c.name: c for c in chosen(all_cases(), options.each) if re.search(options.pattern, c.name)
    }
    print(dict(Counter(verdicts_of(lambda name: outcome(cases[name]), cases, options).values())))
