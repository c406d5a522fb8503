import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import TARGETS, assert_close, random_array

import schedlib
from schedlib.api import planned

RNG = np.random.default_rng(0)


def layer(kind, gates, size, batch, direction="forward", **settings):
    directions = 1 + (direction == "bidirectional")
    shapes = {"W": (gates * size, 6), "R": (gates * size, size), "B": (2 * gates * size,)}
    shapes |= {"P": (3 * size,)} if kind == "LSTM" else {}
    held = [
        numpy_helper.from_array(
            random_array(RNG, (directions, *shape)) / np.float32(size**0.5), name
        )
        for name, shape in shapes.items()
    ]
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    takes = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["steps", batch, 6]),
        helper.make_tensor_value_info("lengths", TensorProto.INT32, [batch]),
        *(
            helper.make_tensor_value_info(s, TensorProto.FLOAT, [directions, batch, size])
            for s in states
        ),
    ]
    operands = ["x", "W", "R", "B", "lengths", *states, *["P"] * (kind == "LSTM")]
    results = ["y", *(f"last_{state}" for state in states)]
    node = helper.make_node(
        kind, operands, results, hidden_size=size, direction=direction, **settings
    )
    gives = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
    graph = helper.make_graph([node], "layer", takes, gives, held)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@pytest.mark.parametrize(
    ("proto", "is_in_form"),
    [
        (layer("LSTM", 4, 21, "batch", "bidirectional", clip=0.9), True),
        (layer("LSTM", 4, 200, 1, "reverse"), True),
        (layer("GRU", 3, 32, 6, linear_before_reset=1), True),
        (layer("RNN", 1, 70, "batch", "reverse"), True),
        (layer("GRU", 3, 9, 2), False),
    ],
    ids=["open batch", "on threads", "gru", "rnn", "early reset"],
)
def test_a_layer_goes_step_by_step(proto, is_in_form):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    target = TARGETS[len(proto.graph.output) % 2]
    executable, built = planned(schedlib.from_onnx(proto), target, builds=True).build()
    assert ("_by_steps" in built["main"].script()) == is_in_form
    model = schedlib.load(executable)
    for sizes in ({"steps": 1, "batch": 1}, {"steps": 5, "batch": 7}, {"steps": 4, "batch": 900}):
        shapes = {spec.name: [sizes.get(n, n) for n in spec.shape] for spec in model.inputs}
        feed = {name: random_array(RNG, shape) for name, shape in shapes.items()}
        feed["lengths"] = RNG.integers(1, sizes["steps"] + 1, shapes["lengths"], "int32")
        for got, wanted in zip(model.run(feed), session.run(None, feed), strict=True):
            assert_close(got, wanted, 1e-4)
