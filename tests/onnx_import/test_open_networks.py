"""What shipped networks of open sizes hold, and the loops that they get."""

import numpy as np
import onnx.parser
import pytest
from onnx.helper import make_node
from onnx_models import normal, open_model, serves
from tvm import tirx

import schedlib
from schedlib.analysis.ir import find, prim_funcs, static, variables

TWO_CORES = "llvm -mcpu=haswell -num-cores 2"


def scheduled(model):
    return prim_funcs(schedlib.apply_schedule(schedlib.from_onnx(model), target=TWO_CORES))


def loops(node, kind):
    return [loop for loop in find(node, tirx.For) if loop.kind == kind]


def test_a_long_window_has_no_test_in_its_inner_loop():
    node = make_node("Conv", ["x", "w"], ["y"], strides=[16])
    model = open_model([node], {"x": ["batch", 1, "samples"]}, w=normal(16, 1, 64))
    serves(model, [normal(1, 1, 64)], [normal(2, 1, 130)], [normal(3, 1, 333)])
    depths = [
        f
        for f in loops(scheduled(model)["fused_conv1d_transpose"], tirx.ForKind.SERIAL)
        if static(f.extent) in (32, 64)
    ]
    assert depths and not find(depths, tirx.IfThenElse)


@pytest.mark.long
def test_one_open_image_is_shared_among_threads_and_its_clip_is_an_epilogue():
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], strides=[2, 2]),
        make_node("Clip", ["c", "low", "high"], ["g"]),
        make_node("Mul", ["c", "g"], ["h"]),
        make_node("GlobalAveragePool", ["h"], ["y"]),
    ]
    bounds = {"low": np.float32(0), "high": np.float32(6)}
    model = open_model(nodes, {"x": ["n", 3, "h", "w"]}, w=normal(8, 3, 2, 2), **bounds)
    serves(model, [normal(1, 3, 9, 21)], [normal(3, 3, 4, 2)])
    ((name, func),) = [pair for pair in scheduled(model).items() if "conv" in pair[0]]
    (tasks,) = loops(func, tirx.ForKind.PARALLEL)
    assert "minimum_multiply" in name
    assert {size.name for size in variables(tasks.extent)} >= {"n", "h"}


def test_a_short_call_wakes_no_threads():
    model = open_model([make_node("Relu", ["x"], ["y"])], {"x": ["n", "m", 20]})
    serves(model, [normal(1, 2, 20)], [normal(3, 700, 20)])
    choice = find(scheduled(model)["relu"], tirx.IfThenElse)
    sides = [(c.then_case, c.else_case) for c in choice if loops(c, tirx.ForKind.PARALLEL)]
    assert [[len(loops(side, tirx.ForKind.PARALLEL)) for side in pair] for pair in sides] == [
        [0, 1]
    ]


@pytest.mark.long
def test_a_recurrent_step_has_several_sums_side_by_side():
    node = make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=32)
    model = open_model([node], {"x": [3, "n", 4]}, w=normal(1, 128, 4), r=normal(1, 128, 32) / 6)
    serves(model, [normal(3, 2, 4)])
    unrolled = loops(scheduled(model)["lstm1"], tirx.ForKind.UNROLLED)
    assert 8 in [static(loop.extent) for loop in unrolled]


@pytest.mark.long
@pytest.mark.filterwarnings("error")
def test_a_resize_of_an_open_length_between_convolutions():
    nodes = [
        make_node("Conv", ["x", "w"], ["c"]),
        make_node(
            "Resize",
            ["c", "", "s"],
            ["r"],
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        ),
        make_node("Conv", ["r", "v"], ["y"]),
    ]
    weights = {"w": normal(1090, 4, 1), "v": normal(2, 1090, 1), "s": np.float32([1, 1, 2])}
    serves(open_model(nodes, {"x": [1, 4, "n"]}, **weights), [normal(1, 4, 7)])


def test_a_slice_that_always_passes_the_end_of_a_table():
    nodes = [
        make_node("Concat", ["x", "table"], ["longer"], axis=0),
        make_node("Shape", ["longer"], ["n"]),
        make_node("Slice", ["table", "zero", "n"], ["y"]),
    ]
    model = open_model(nodes, {"x": ["m"]}, table=normal(5), zero=np.array([0]))
    serves(model, [normal(1)], [normal(9)])


DETECTOR = """<ir_version: 8, opset_import: ["": 17]>
detector (float[n, 4] boxes, float[n, 3] logits) => (float[m, 4] found, float[m] sure, int64[m] kinds)
<float least = {0.7}, float[1] overlap = {0.4}, float apart = {100}, int64[1] zero = {0},
 int64[1] one = {1}, int64[2] both = {0, 1}, int64 two = {2}, int64[1] most = {20}, int64[1] cap = {8}>
{
    scores = Sigmoid(logits)
    best = ReduceMax<axes = [1], keepdims = 0>(scores)
    labels = ArgMax<axis = 1, keepdims = 0>(scores)
    mask = Greater(best, least)
    places = NonZero(mask)
    rows = Transpose(places)
    passed = GatherND(best, rows)
    count = Shape(passed)
    k = Min(count, most)
    top, order = TopK(passed, k)
    flat = Squeeze(rows, one)
    chosen = Gather(flat, order)
    own_boxes = Gather(boxes, chosen)
    masked_labels = Compress<axis = 0>(labels, mask)
    own_labels = GatherElements(masked_labels, order)
    numbers = Cast<to = 1>(own_labels)
    shifts = Mul(numbers, apart)
    column = Unsqueeze(shifts, one)
    shifted = Add(own_boxes, column)
    batch_of_boxes = Unsqueeze(shifted, zero)
    batch_of_scores = Unsqueeze(top, both)
    selected = NonMaxSuppression(batch_of_boxes, batch_of_scores, cap, overlap)
    kept = Gather<axis = 1>(selected, two)
    found = Gather(own_boxes, kept)
    sure = Gather(top, kept)
    kinds = Gather(own_labels, kept)
}"""


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*it calls an external")
def test_a_detectors_whole_post_processing():
    def call(count, shift):
        corners = normal(count, 2)
        return [np.hstack([corners, corners + 3]), normal(count, 3) + shift]

    calls = call(200, 0), call(12, 0), call(1, 9), call(7, -9)
    model = serves(onnx.parser.parse_model(DETECTOR), *calls)
    assert [len(model(*inputs)[0]) for inputs in (calls[0], *calls[2:])] == [8, 1, 0]
