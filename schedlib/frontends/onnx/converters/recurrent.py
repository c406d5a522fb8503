"""RNN, GRU and LSTM, of any length."""

from typing import Any

from tvm import relax
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.extents import expression
from schedlib.frontends.onnx.node import Node, converts
from schedlib.frontends.operators.recurrence import USUAL, walked
from schedlib.graph.cells import ACTIVATIONS, Cell


def _cell(node: Node, directions: int) -> Cell:
    kind, size = node.proto.op_type, node.shape(2)[-1]
    if not isinstance(size, int) or node.get("hidden_size", size) != size:
        raise SchedlibError(f"hidden_size must be that of its weights, {size}")
    usual = USUAL[kind]
    names = [name.decode().lower() for name in node.get("activations", [])] or usual * directions
    if names[: len(usual)] * directions != names[: len(usual) * directions]:
        raise SchedlibError("both directions must have the same activations")
    if unknown := sorted(set(names) - ACTIVATIONS.keys()):
        raise SchedlibError(f"the activation {unknown[0]} is not supported")
    switches = (bool(node.get(name, 0)) for name in ("linear_before_reset", "input_forget"))
    return Cell(kind, size, names, node.get("clip"), *switches)


@converts("RNN GRU LSTM")
def _recurrent(node: Node) -> Any:
    if (dtype := node.dtype()) not in ("float32", "float64"):
        raise SchedlibError(f"it takes float32 or float64, not {dtype}")
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    cell = _cell(node, directions := 1 + (direction == "bidirectional"))
    is_batch_first, width = node.get("layout", 0), cell.gates * cell.size

    def swapped(value: Any) -> Any:
        return op.permute_dims(value, [1, 0, 2]) if is_batch_first else value

    def operand(position: int, shape: list[Any]) -> Any:
        if not node.has(position):
            return op.zeros(relax.ShapeExpr(shape), dtype)
        value = swapped(node[position]) if position in (5, 6) else node[position]
        for extent, wanted in zip(node.shape_of(value), shape, strict=True):
            node.extents.assume_equal(extent, wanted)
        return node.reshape(value, shape)

    steps, batch, depth = node.shape_of(x := swapped(node[0]))
    inner = node.reshape(operand(1, [directions, width, depth]), [directions * width, depth])
    biases = node.builder.emit(op.split(operand(3, [directions, 2 * width]), 2, axis=1))
    given = node.reshape(op.matmul(x, op.permute_dims(inner)), [steps, batch, directions, width])
    states = [directions, batch, cell.size]
    operands = [
        given + biases[0],
        op.permute_dims(operand(2, [directions, width, cell.size]), [0, 2, 1]),
        biases[1],
        operand(7, [directions, 3 * cell.size]),
        _lengths(node, steps, batch),
        operand(5, states),
        operand(6, states),
    ]

    results = walked(node, cell, operands, is_reversed=direction == "reverse")
    history = op.permute_dims(results[0], [2, 0, 1, 3]) if is_batch_first else results[0]
    return [history, swapped(results[1]), swapped(results[2])][: len(node.proto.output)]


def _lengths(node: Node, steps: Any, batch: Any) -> Any:
    """Each is read through a table of the valid ones, so that `compile` checks its range."""
    if not node.has(4):
        return node.compute([batch], lambda _, count: count[0], [steps])
    node.extents.assume_equal(node.shape(4)[0], batch)
    valid = node.compute([expression(steps + 1)], lambda index: index[0])
    return node.compute([batch], lambda i, table, given: table(given(*i)), valid, node[4])
