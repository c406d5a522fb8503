"""A lone transposed convolution or resize beside ONNX Runtime, channels first as ONNX has them."""

from statistics import median

import common
import numpy as np
from onnx import helper, numpy_helper

import schedlib
from schedlib.cli.models import relative_error
from schedlib.cli.timing import speed_ratio, time_in_turns

RANDOM = np.random.default_rng(0)


def transposed(shape, outs, window, stride, pad, group=1):
    rank = len(shape) - 2
    weights = RANDOM.standard_normal((shape[1], outs // group, *[window] * rank), "float32")
    node = helper.make_node(
        "ConvTranspose",
        ["x", "c"],
        ["y"],
        strides=[stride] * rank,
        pads=[pad] * 2 * rank,
        group=group,
    )
    label = f"transposed convolution to {outs}, window {window}, stride {stride}"
    return label + f", {group} groups" * (group > 1), shape, node, weights


def resize(shape, mode, scale):
    node = helper.make_node("Resize", ["x", "", "c"], ["y"], mode=mode)
    return f"{mode} resize by {scale}", shape, node, np.float32([1, 1, scale, scale])


CASES = [
    transposed((1, 128, 32, 32), 64, 2, 2, 0),
    transposed((1, 32, 128, 128), 16, 2, 2, 0),
    transposed((1, 256, 16, 16), 128, 4, 2, 1),
    transposed((1, 64, 56, 56), 64, 3, 2, 1),
    transposed((1, 64, 64, 64), 3, 4, 2, 1),
    transposed((1, 64, 32, 32), 64, 4, 2, 1, group=64),
    transposed((1, 256, 200), 128, 16, 8, 4),
    resize((1, 64, 64, 64), "linear", 2),
    resize((1, 256, 16, 16), "linear", 8),
    resize((1, 3, 480, 640), "linear", 0.5),
    resize((1, 21, 65, 65), "linear", 3.4),
    resize((1, 128, 40, 40), "nearest", 2),
    resize((1, 3, 200, 200), "cubic", 2),
]


def measure(label, shape, node, constant):
    ends = [[helper.make_tensor_value_info(name, 1, s)] for name, s in (("x", shape), ("y", None))]
    graph = helper.make_graph([node], "lone", *ends, [numpy_helper.from_array(constant, "c")])
    file = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    model = schedlib.load(schedlib.compile(schedlib.from_onnx(file)))
    session, x = (
        common.onnx_session(file.SerializeToString()),
        RANDOM.standard_normal(shape, "float32"),
    )
    aligned = common.tvm.runtime.tensor(x)
    runs = {"ours": lambda: model(aligned)[0], "peer": lambda: session.run(None, {"x": x})[0]}
    error = relative_error(runs["ours"](), runs["peer"]())
    assert error < 1e-4, error
    times = time_in_turns(runs, 7, 0.03)
    row = {"operator": label, "input": "×".join(map(str, shape))}
    return row | {"ms": 1e3 * median(times["ours"]), "speed": speed_ratio(times, "ours", "peer")}


if __name__ == "__main__":
    common.report("upsampling", [measure(*case) for case in CASES], ["speed"])
