"""Branches and loops that only a call decides, beside ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from onnx_models import branch, normal, open_model, serves

import schedlib
from schedlib import SchedlibError

ZERO, ONE = np.array(0), np.array([1])


def info(name, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, None if kind == TensorProto.FLOAT else [])


def choice(condition, output, then, otherwise):
    return make_node("If", [condition], [output], then_branch=then, else_branch=otherwise)


def squeezed_if_one(*after):
    """As PyTorch exports `x.squeeze(1)`."""
    then, otherwise = make_node("Squeeze", ["x", "one"], ["p"]), make_node("Identity", ["x"], ["q"])
    return [
        make_node("Shape", ["x"], ["s"]),
        make_node("Gather", ["s", "one"], ["d"]),
        make_node("Equal", ["d", "one"], ["c"]),
        choice("c", "h", branch(then), branch(otherwise)),
        *after,
    ]


def test_a_rank_that_depends_on_a_size():
    model = open_model(squeezed_if_one(make_node("Relu", ["h"], ["y"])), {"x": ["n", "m"]}, one=ONE)
    serves(model, [normal(2, 9)], [normal(3, 1)])


def test_a_way_that_the_rest_of_the_graph_cannot_take_is_an_error_of_that_call():
    nodes = squeezed_if_one(make_node("Transpose", ["h"], ["y"], perm=[1, 0]))
    ours = serves(open_model(nodes, {"x": ["n", "m", 4]}, one=ONE), [normal(2, 1, 4)])
    with pytest.raises(SchedlibError, match="holds only if m == 1"):
        ours(normal(2, 3, 4))


def test_squeeze_with_no_axes():
    nodes = [make_node("Squeeze", ["x"], ["h"]), make_node("Neg", ["h"], ["y"])]
    serves(open_model(nodes, {"x": ["n", 1, 5]}), [normal(1, 1, 5)], [normal(3, 1, 5)])


def test_each_branch_assumes_its_own_sizes():
    products = [branch(make_node("MatMul", ["r", w], [f"by_{w}"])) for w in "ab"]
    nodes = [make_node("Relu", ["x"], ["r"]), choice("wide", "y", *products)]
    inputs = {"x": [1, "samples"], "wide": ([], "bool")}
    model = open_model(nodes, inputs, a=normal(16, 4), b=normal(8, 3))
    wide, narrow = [normal(1, 16), np.array(True)], [normal(1, 8), np.array(False)]
    serves(model, wide, narrow)
    fixed = serves(model, wide, shapes={"samples": 16})
    with pytest.raises(SchedlibError, match="branch that cannot run: in its MatMul"):
        fixed(wide[0], narrow[1])


def loop(inputs, outputs, nodes, states, items=()):
    head = [info("i", TensorProto.INT64), info("go", TensorProto.BOOL), *map(info, states)]
    tail = [info("on", TensorProto.BOOL), *(info(f"next_{s}") for s in states), *map(info, items)]
    return make_node("Loop", inputs, outputs, body=helper.make_graph(nodes, "body", head, tail))


def test_a_loop_over_an_open_length():
    body = [
        make_node("Identity", ["go"], ["on"]),
        make_node("Gather", ["r", "i"], ["row"]),
        make_node("Add", ["h", "row"], ["a"]),
        make_node("Tanh", ["a"], ["next_h"]),
        make_node("Neg", ["a"], ["item"]),
    ]
    nodes = [
        make_node("Relu", ["x"], ["r"]),
        make_node("Shape", ["x"], ["s"]),
        make_node("Gather", ["s", "zero"], ["n"]),
        loop(["n", "yes", "h0"], ["y", "all"], body, ["h"], ["item"]),
    ]
    constants = {"zero": ZERO, "yes": np.array(True), "h0": normal(4)}
    model = open_model(nodes, {"x": ["steps", 4]}, ("y", "all"), **constants)
    ours = serves(model, *([normal(n, 4)] for n in (1, 2, 7, 5000)))
    last, stack = ours(normal(0, 4))
    assert (last == constants["h0"]).all() and stack.shape == (0, 4)


def test_a_loop_to_a_condition_whose_state_grows():
    body = [
        make_node("Concat", ["h", "x"], ["next_h"], axis=0),
        make_node("ReduceSum", ["next_h"], ["total"], keepdims=0),
        make_node("Less", ["total", "limit"], ["on"]),
    ]
    nodes = [loop(["most", "yes", "x"], ["y"], body, ["h"])]
    model = open_model(
        nodes, {"x": [2]}, most=np.array(20), yes=np.array(True), limit=np.float32(9)
    )
    serves(model, [np.float32([1, 0.5])], [np.float32([9, 9])], [np.float32([0, 0])])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:zeros is not verified")
def test_a_scan_of_any_length_backward():
    body = [make_node("Add", ["h", "row"], ["next"]), make_node("Tanh", ["next"], ["item"])]
    graph = helper.make_graph(body, "body", [info("h"), info("row")], [info("next"), info("item")])
    options = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [1]}
    scan = make_node(
        "Scan",
        ["h0", "x"],
        ["y", "all"],
        body=graph,
        num_scan_inputs=1,
        scan_output_directions=[1],
        **options,
    )
    model = open_model([scan], {"h0": ["n"], "x": ["n", "steps"]}, ("y", "all"))
    serves(model, [normal(3), normal(3, 70)], [normal(1), normal(1, 1)])
    schedlib.verify(schedlib.from_onnx(model), inputs=[normal(3), normal(3, 5)])
