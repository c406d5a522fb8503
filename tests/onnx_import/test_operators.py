"""Single ONNX operators against ONNX Runtime, with fixed shapes and with open ones."""

import random

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import SCALE

import schedlib
from schedlib import SchedlibError

RANDOM = np.random.default_rng(0)
MICROSOFT = {"domain": "com.microsoft"}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def whole(low, high, *shape, dtype="int64"):
    return RANDOM.integers(low, high, shape).astype(dtype)


class Input:
    """Any other operand is a constant. The axes that are named here may be left open."""

    def __init__(self, values, **axes):
        self.values, self.names = values, {axis: name for name, axis in axes.items()}


def image(*shape):
    return Input(normal(*shape), batch=0, height=2)


def tokens(*shape):
    return Input(normal(*shape), batch=0, length=1)


def case(operator, *operands, opset=19, outputs=1, **attributes):
    return operator, operands, opset, outputs, attributes


def model_of(case, is_open):
    operator, operands, opset, outputs, attributes = case
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, **attributes)], "g", [], []
    )
    graph.output.extend(map(helper.make_empty_tensor_value_info, results))
    feed = {}
    for name, x in zip(names, operands):
        if isinstance(x, Input):
            shape = [x.names.get(d, n) if is_open else n for d, n in enumerate(x.values.shape)]
            code, feed[name] = helper.np_dtype_to_tensor_dtype(x.values.dtype), x.values
            graph.input.append(helper.make_tensor_value_info(name, code, shape))
        elif name:
            array = np.asarray(x)
            array = array.astype("float32") if array.dtype == "float64" else array
            graph.initializer.append(numpy_helper.from_array(array, name))
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def check(case, is_open):
    model, feed = model_of(case, is_open)
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    results = schedlib.load(schedlib.compile(schedlib.from_onnx(model))).run(feed)
    for got, expected in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, expected, 1e-4, 1e-4, strict=True, err_msg=str(case[4]))


def recurrent(kind, gates, directions, *more, **attributes):
    x = Input(normal(5, 3, 4), length=0, batch=1)
    weights = [normal(directions, gates * 6, n) / 2 for n in (4, 6)] + [
        normal(directions, gates * 12)
    ]
    return case(kind, x, *weights, *more, hidden_size=6, outputs=2 + (gates == 4), **attributes)


def state(directions):
    return Input(normal(directions, 3, 6), batch=1)


LENGTHS = Input(np.int32([5, 2, 4]), batch=0)
IDS = Input(whole(0, 9, 2, 5, dtype="int32"), batch=0, length=1)
MASK = Input(np.int32([[1, 1, 1, 0, 0], [1] * 5]), batch=0, length=1)
BYTES = Input(whole(0, 256, 2, 4, 7, 6, dtype="uint8"), batch=0)
KERNEL = whole(-60, 60, 3, 4, 3, 3, dtype="int8")
CASES = {
    "conv same": case("Conv", image(2, 3, 8, 7), normal(4, 3, 3, 2), strides=[2, 2], auto_pad="SAME_LOWER"),
    "conv dilated": case("Conv", Input(normal(1, 2, 9), batch=0), normal(4, 1, 3), normal(4), group=2, dilations=[2], pads=[2, 1]),
    "transposed to a shape": case("ConvTranspose", Input(normal(1, 2, 4, 4), batch=0), normal(2, 3, 3, 3), strides=[2, 3], output_shape=[8, 13]),
    "transposed, dilated": case("ConvTranspose", image(1, 4, 4, 3), normal(4, 3, 2, 3), normal(6), group=2, dilations=[2, 1], strides=[2, 2]),
    "max pool's indices": case("MaxPool", image(2, 2, 7, 6), kernel_shape=[3, 2], pads=[1, 0, 1, 1], outputs=2),
    "by columns": case("MaxPool", image(2, 2, 7, 6), kernel_shape=[2, 2], storage_order=1, outputs=2),
    "columns to image": case("Col2Im", Input(normal(2, 8, 9), batch=0), [5, 4], [2, 2], strides=[2, 1], pads=[1, 0, 0, 0]),
    "local response": case("LRN", image(2, 7, 3, 2), size=3, alpha=0.3),
    "upsample 7": case("Upsample", image(1, 2, 3, 3), scales=[1.0, 1.0, 2.0, 3.0], opset=7),
    "upsample 9": case("Upsample", image(1, 2, 3, 4), [1, 1, 2.0, 1.5], mode="linear", opset=9),
    "resize 10": case("Resize", image(1, 2, 7, 5), [1, 1, 0.6, 0.6], opset=10),
    "nearest, on a tie": case("Resize", image(1, 1, 2, 2), None, None, [1, 1, 7, 9]),
    "suppression": case("NonMaxSuppression", Input(normal(2, 30, 4), batch=0, boxes=1), Input(normal(2, 3, 30), batch=0, boxes=2), Input(np.int64([25])), [0.1]),
    "softmax 11": case("Softmax", tokens(2, 3, 4), axis=1, opset=11),
    "hardmax 11": case("Hardmax", Input(normal(2, 3, 4), batch=0), axis=1, opset=11),
    "clip 6": case("Clip", tokens(2, 3), min=-0.5, max=0.2, opset=7),
    "slice 1": case("Slice", tokens(4, 6), starts=[1], ends=[-1], axes=[1], opset=9),
    "pad 2": case("Pad", tokens(4, 6), pads=[0, 2, 1, 0], value=1.5, opset=9),
    "split 2": case("Split", Input(normal(4, 6), batch=0), split=[2, 4], axis=1, outputs=2, opset=9),
    "squeeze 11": case("Squeeze", Input(normal(3, 1, 1), batch=0), axes=[1], opset=11),
    "top 1": case("TopK", tokens(3, 6), k=2, outputs=2, opset=9),
    "sum 11": case("ReduceSum", tokens(3, 6, 2), axes=[1], keepdims=0, opset=11),
    "gather": case("Gather", tokens(3, 5, 2), Input(whole(-5, 5, 2, 4), count=1), axis=1),
    "last token": case("Gather", tokens(3, 5, 2), -1, axis=1),
    "gather elements": case("GatherElements", tokens(3, 5), Input(whole(-5, 5, 3, 2), batch=0), axis=1),
    "gather by points": case("GatherND", tokens(3, 5, 2), Input(whole(-3, 3, 4, 2), count=0)),
    "one hot": case("OneHot", Input(whole(-4, 6, 2, 3), batch=0), 4, [7, 9], axis=1),
    "reverse": case("ReverseSequence", Input(normal(5, 3), length=0, batch=1), Input(np.int64([5, 1, 3]), batch=0)),
    "unit length": case("LpNormalization", tokens(3, 5, 4), axis=1),
    "instance norm": case("InstanceNormalization", Input(normal(2, 3, 9) + 30, batch=0), normal(3), normal(3)),
    "rnn": recurrent("RNN", 1, 1, direction="reverse", activations=["Relu"]),
    "gru": recurrent("GRU", 3, 2, LENGTHS, state(2), direction="bidirectional"),
    "gru, reset late": recurrent("GRU", 3, 1, linear_before_reset=1),
    "lstm": recurrent("LSTM", 4, 2, LENGTHS, state(2), state(2), normal(2, 18), direction="bidirectional"),
    "lstm, coupled": recurrent("LSTM", 4, 1, input_forget=1),
    "rotary": case("RotaryEmbedding", tokens(2, 5, 16), normal(9, 4), normal(9, 4), Input(whole(0, 9, 2, 5), batch=0, length=1), num_heads=2, opset=23),
    "integer conv": case("ConvInteger", BYTES, KERNEL.astype("uint8"), np.uint8(7), np.uint8(99), pads=[1] * 4),
    "quantized conv": case("QLinearConv", BYTES, 0.5, np.uint8(9), KERNEL, [0.25, 0.5, 0.125], np.int8([0] * 3), 64.0, np.uint8(120), np.int32([5, -90, 700]), pads=[1] * 4),
    "blocks": case("DequantizeLinear", Input(whole(-9, 9, 3, 7, dtype="int8")), normal(3, 2), whole(-3, 3, 3, 2, dtype="int8"), block_size=4, opset=21),
    "skip norm": case("SkipLayerNormalization", tokens(2, 5, 8), tokens(2, 5, 8), normal(8), **MICROSOFT),
    "skip RMS norm": case("SkipSimplifiedLayerNormalization", tokens(2, 5, 8), tokens(2, 5, 8), normal(8), epsilon=1e-6, **MICROSOFT),
    "RMS norm": case("SimplifiedLayerNormalization", tokens(2, 5, 8), normal(8), opset=17),
    "embedding": case("EmbedLayerNormalization", IDS, IDS, *normal(3, 9, 8), *normal(2, 8), MASK, outputs=2, **MICROSOFT),
    "quick GELU": case("QuickGelu", tokens(2, 5), **MICROSOFT),
    "fused product": case("FusedMatMul", tokens(2, 5, 8), normal(3, 8), transB=1, alpha=0.5, **MICROSOFT),
    "attention": case("Attention", tokens(2, 5, 8), normal(8, 24), normal(24), MASK, num_heads=2, **MICROSOFT),
    "causal attention": case("Attention", tokens(2, 5, 8), normal(8, 24), normal(24), Input(np.int32([3, 5]), batch=0), num_heads=2, unidirectional=1, scale=0.2, **MICROSOFT),
    "many heads": case("MultiHeadAttention", *(tokens(2, 5, 8) for _ in range(3)), normal(24), MASK, num_heads=2, **MICROSOFT),
    "rotary from a start": case("RotaryEmbedding", tokens(2, 5, 16), Input(np.int64([2])), normal(9, 4), normal(9, 4), **MICROSOFT),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Some functions will be slow. topk")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_open", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_operator(name, is_open):
    check(CASES[name], is_open)


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_any_pool(seed):
    chance = random.Random(seed)
    rank, operator = chance.randint(1, 3), ["MaxPool", "AveragePool", "LpPool"][seed % 3]
    sizes = [chance.randint(2, 3) for _ in range(rank)]
    attributes = {"kernel_shape": sizes, "strides": [chance.randint(1, n) for n in sizes]}
    if chance.random() < 0.3:
        attributes["auto_pad"] = chance.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])
    else:
        attributes["pads"] = [chance.randrange(n) for n in 2 * sizes]
        attributes["dilations"] = [chance.choice([1, 1, 2]) for _ in sizes]
        attributes["ceil_mode"] = chance.randint(0, 1)
    if operator == "AveragePool" and not (
        attributes.get("ceil_mode") and 2 in attributes["dilations"]
    ):
        attributes["count_include_pad"] = chance.randint(0, 1)
    x = image(2, 3, *(chance.randint(5, 9) for _ in sizes))
    check(case(operator, x, **attributes), chance.random() < 0.4)


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_any_resize(seed):
    chance = random.Random(seed)
    transforms = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
    attributes = {
        "mode": (mode := ["nearest", "linear", "cubic"][seed % 3]),
        "coordinate_transformation_mode": chance.choice([*transforms, "asymmetric"]),
        "nearest_mode": chance.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "antialias": int(mode != "nearest" and chance.random() < 0.3),
        "exclude_outside": int(mode == "cubic" and chance.random() < 0.5),
    }
    x = image(2, 3, chance.randint(4, 9), chance.randint(4, 9))
    sizes = [None, [chance.randint(1, 14) for _ in range(2)]]
    scales = [[chance.choice([0.5, 0.75, 1.5, 2.0, 3.0]) for _ in range(2)]]
    operands = chance.choice([sizes, scales])
    check(case("Resize", x, None, *operands, axes=[2, 3], **attributes), chance.random() < 0.4)


def test_one_recurrent_library_serves_any_length_and_checks_the_lengths():
    model, feed = model_of(CASES["gru"], is_open=True)
    ours = schedlib.load(schedlib.compile(schedlib.from_onnx(model)))
    longer = {"x0": normal(300, 1, 4), "x4": np.int32([290]), "x5": normal(2, 1, 6)}
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, longer)
    np.testing.assert_allclose(ours.run(longer)[0], wanted[0], atol=1e-4)
    with pytest.raises(SchedlibError, match="out of range"):
        ours.run(feed | {"x4": np.int32([5, 6, 1])})


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (case("Relu", tokens(2, 3), leak=0.5), "leak=0.5 is not supported"),
        (recurrent("RNN", 1, 1, activations=["Elu"]), "activation elu is not supported"),
        (case("Resize", image(1, 1, 2, 2), None, Input(normal(4))), "'scales' must be a constant"),
        (case("Cast", tokens(2, 3), to=17), "float8e4m3fn"),
        (case("Add", tokens(2, 3), None), "it lacks input 2"),
        (case("MultiHeadAttention", *[tokens(1, 2, 4)] * 3, **MICROSOFT), "attribute num_heads"),
        (
            case(
                "MultiHeadAttention",
                tokens(1, 2, 4),
                *[tokens(1, 3, 4)] * 2,
                num_heads=1,
                unidirectional=1,
                **MICROSOFT,
            ),
            "3 and 2 should be equal",
        ),
    ],
)
def test_what_is_not_honoured_is_refused(refused, message):
    with pytest.raises(SchedlibError, match=message):
        schedlib.from_onnx(model_of(refused, is_open=False)[0])


def test_a_library_with_an_empty_constant_loads():
    check(case("Concat", Input(normal(2, 3)), normal(2, 0), axis=1), is_open=False)
    check(case("Identity", normal(2, 0)), is_open=False)


def test_a_float16_sum_does_not_stall():
    check(case("ReduceSum", Input(np.ones((2, 4100), "float16")), [1]), is_open=False)


WORST = Input(np.float32([[[-np.inf] * 3, [1, -np.inf, 1]]]))
HOSTILE = {
    "maximum": case("ReduceMax", WORST, [2]),
    "its place": case("ArgMax", WORST, axis=2),
    "its last place": case("ArgMax", WORST, axis=2, select_last_index=1),
    "float16 pool": case("GlobalAveragePool", Input(np.full((1, 2, 112, 112), 6, "float16"))),
    "float16 running sum": case("CumSum", Input(np.full(4096, 2, "float16")), 0),
    "one hot floats": case("OneHot", Input(np.int64([0, 2])), 3, [0.0, 1.0]),
    "quantized ceil_mode": case("QLinearAveragePool", Input(np.full((1, 1, 6, 6), 190, "uint8")), *[0.1, np.uint8(100)] * 2, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1, **MICROSOFT),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Some functions will be slow. cumsum")
@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_values(name):
    check(HOSTILE[name], is_open=False)


def test_a_file_that_is_cut_before_its_opset_is_refused(tmp_path):
    model = model_of(case("Softmax", tokens(2, 3, 4)), is_open=False)[0]
    del model.opset_import[:]
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(SchedlibError, match="does not name its opset"):
        schedlib.from_onnx(tmp_path / "m.onnx")
