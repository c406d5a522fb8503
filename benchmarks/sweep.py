"""Single operators, in the shapes that real models give them, beside ONNX Runtime."""

import argparse
import os
from statistics import median

import common
import numpy as np
from onnx import TensorProto, helper, numpy_helper

import schedlib
from schedlib.cli.timing import speed_ratio, time_in_turns

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def weights(*shape):
    return normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)


def one(operator, x, *constants, open_axes=(0,), gives=TensorProto.FLOAT, **attributes):
    """`x` is the shape of its input, or a list of arrays. `open_axes` are those of the first."""
    inputs = x if isinstance(x, list) else [normal(*x)]
    return operator, inputs, [*map(np.asarray, constants)], open_axes, gives, attributes


def conv(x, outs, size, stride=1, dilation=1, group=1, pad=None):
    rank = len(x) - 2
    pads = [dilation * (size // 2) if pad is None else pad] * 2 * rank
    kernel = weights(outs, x[1] // group, *[size] * rank)
    steps = {"strides": [stride] * rank, "dilations": [dilation] * rank, "pads": pads}
    return one("Conv", x, kernel, normal(outs), open_axes=range(2, len(x)), group=group, **steps)


def transposed(x, outs, size, stride):
    rank = len(x) - 2
    steps = {"strides": [stride] * rank, "pads": [(size - stride) // 2] * 2 * rank}
    kernel = weights(x[1], outs, *[size] * rank)
    return one("ConvTranspose", x, kernel, normal(outs), open_axes=range(2, len(x)), **steps)


def pool(operator, x, size, stride, pad=0):
    rank = len(x) - 2
    steps = {"strides": [stride] * rank, "pads": [pad] * 2 * rank}
    return one(operator, x, open_axes=range(2, len(x)), kernel_shape=[size] * rank, **steps)


def recurrent(operator, gates, x, hidden):
    matrices = weights(1, gates * hidden, x[2]), weights(1, gates * hidden, hidden)
    extra = {"linear_before_reset": 1} if operator == "GRU" else {}
    return one(operator, x, *matrices, normal(1, 2 * gates * hidden), hidden_size=hidden, **extra)


def boxes(count, classes):
    corners = RANDOM.random((1, count, 2), "float32") * 600
    given = [
        np.concatenate([corners, corners + RANDOM.random((1, count, 2), "float32") * 90], -1),
        RANDOM.random((1, classes, count), "float32") * np.float32(0.2503),
    ]
    limits = [100], np.float32([0.5]), np.float32([0.25])
    return one("NonMaxSuppression", given, *limits, open_axes=(), gives=TensorProto.INT64)


IMAGE, TOKENS = (1, 64, 56, 56), (4, 128, 384)
CASES = {
    "conv 3x3": conv(IMAGE, 64, 3),
    "conv 3x3, stride 2": conv(IMAGE, 128, 3, 2),
    "conv 3x3, dilation 4": conv((1, 128, 33, 33), 128, 3, dilation=4),
    "conv 1x1": conv(IMAGE, 256, 1),
    "conv 7x7 of 3 channels": conv((1, 3, 224, 224), 64, 7, 2),
    "conv 5x5 of 1 channel": conv((1, 1, 128, 128), 16, 5),
    "conv 3x3 to 3 channels": conv((1, 32, 128, 128), 3, 3),
    "conv in 32 groups": conv((1, 128, 56, 56), 128, 3, group=32),
    "depthwise 3x3": conv((1, 144, 56, 56), 144, 3, group=144),
    "depthwise 7x7": conv((1, 96, 56, 56), 96, 7, group=96),
    "depthwise 5x5, stride 2": conv((1, 72, 56, 56), 72, 5, 2, group=72),
    "conv1d 3": conv((1, 192, 400), 192, 3),
    "conv1d 7, dilation 3": conv((1, 64, 4000), 64, 7, dilation=3),
    "conv1d 7 to 1 channel": conv((1, 32, 16000), 1, 7),
    "conv1d 10 of 1 channel": conv((1, 1, 16000), 512, 10, 5, pad=0),
    "conv1d 512 of 1 channel": conv((1, 1, 16000), 257, 512, 160, pad=0),
    "conv1d 256, 4 frames": conv((1, 1, 640), 258, 256, 128, pad=0),
    "depthwise 1d 31": conv((1, 256, 400), 256, 31, group=256),
    "transposed 2x2": transposed(IMAGE, 32, 2, 2),
    "transposed 4x4": transposed((1, 128, 28, 28), 64, 4, 2),
    "transposed 1d 16": transposed((1, 256, 200), 128, 16, 8),
    "max pool 3x3": pool("MaxPool", (1, 64, 112, 112), 3, 2, 1),
    "max pool 2x2": pool("MaxPool", IMAGE, 2, 2),
    "max pool 5x5, stride 1": pool("MaxPool", (1, 256, 20, 20), 5, 1, 2),
    "average pool 3x3": pool("AveragePool", IMAGE, 3, 1, 1),
    "max pool 1d": pool("MaxPool", (1, 128, 2000), 2, 2),
    "global average pool": one("GlobalAveragePool", (1, 576, 14, 14), open_axes=(2, 3)),
    **{f"sum along {axis}": one("ReduceSum", TOKENS, [axis]) for axis in range(3)},
    **{f"max along {axis}": one("ReduceMax", TOKENS, axes=[axis]) for axis in range(3)},
    "argmax": one("ArgMax", (40, 6625), axis=1, gives=TensorProto.INT64),
    "softmax of rows": one("Softmax", (12, 128, 128)),
    "softmax of channels": one("Softmax", (1, 21, 128, 128), axis=1),
    "layer norm": one("LayerNormalization", TOKENS, normal(384), normal(384)),
    "instance norm": one("InstanceNormalization", IMAGE, normal(64), normal(64)),
    "cumulative sum": one("CumSum", TOKENS, 1),
    "gather of rows": one("Gather", [normal(5000, 384), RANDOM.integers(0, 5000, 512)]),
    "gather of columns": one("Gather", TOKENS, RANDOM.integers(0, 384, 96), axis=2),
    "pad": one("Pad", IMAGE, [0, 0, 1, 1] * 2, open_axes=(2, 3)),
    "reflecting pad": one("Pad", (4, 16000), [0, 256] * 2, mode="reflect", open_axes=(1,)),
    "cast to int32": one("Cast", TOKENS, to=TensorProto.INT32, gives=TensorProto.INT32),
    "cast of bytes": one("Cast", [RANDOM.integers(0, 256, (1, 224, 224, 3), "uint8")], to=1),
    "transpose": one("Transpose", IMAGE, perm=[0, 2, 3, 1], open_axes=(2, 3)),
    "LSTM, one step": recurrent("LSTM", 4, (1, 1, 128), 128),
    "LSTM": recurrent("LSTM", 4, (100, 1, 256), 256),
    "GRU": recurrent("GRU", 3, (50, 8, 128), 128),
    "suppression of boxes": boxes(8400, 80),
}


def as_model(case, is_open):
    operator, inputs, constants, open_axes, gives, attributes = case
    feed = {f"x{index}": x for index, x in enumerate(inputs)}
    held = [numpy_helper.from_array(x, f"c{index}") for index, x in enumerate(constants)]
    takes = []
    for name, x in feed.items():
        opened = open_axes if is_open and name == "x0" else ()
        shape = [f"n{axis}" if axis in opened else n for axis, n in enumerate(x.shape)]
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        takes.append(helper.make_tensor_value_info(name, kind, shape))
    node = helper.make_node(operator, [*feed, *(x.name for x in held)], ["y"], **attributes)
    result = helper.make_tensor_value_info("y", gives, None)
    graph = helper.make_graph([node], "one", takes, [result], held)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feed


def ratio(case, is_open):
    """(our microseconds, our speed over ONNX Runtime's)"""
    proto, feed = as_model(case, is_open)
    session = common.onnx_session(proto.SerializeToString())
    model = schedlib.load(schedlib.compile(schedlib.from_onnx(proto)))
    runs = {"ours": lambda: model.run(feed), "peer": lambda: session.run(None, feed)}
    got, wanted = (run()[0] for run in runs.values())
    assert np.abs(got - wanted).max() <= 1e-4 * np.abs(wanted).max()
    times = time_in_turns(runs, rounds=9, seconds=0.02)
    return 1e6 * median(times["ours"]), speed_ratio(times, "ours", "peer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="in their names")
    parser.add_argument("--threads", type=int, default=2, help="for each side")
    options, rows = parser.parse_args(), []
    os.environ["TVM_NUM_THREADS"] = str(options.threads)  # Its pool has not yet started.
    for name, case in CASES.items():
        if any(word in name for word in options.only):
            (microseconds, fixed), (_, opened) = ratio(case, False), ratio(case, True)
            rows.append({"operator": name, "µs": microseconds, "fixed": fixed, "open": opened})
    common.report("sweep", rows, ["fixed", "open"])
