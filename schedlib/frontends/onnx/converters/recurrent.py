"""RNN, GRU and LSTM, of any length.

The inputs' share of every gate is one matrix product over all the steps. One kernel then walks
through the steps, with a thread for each direction and sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.base.errors import SchedlibError
from schedlib.frontends.extents import expression
from schedlib.frontends.onnx.node import Node, converts

Activation = Callable[[Any], Any]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_ACTIVATIONS: dict[str, Activation] = {
    "relu": lambda x: tirx.Select(x < 0, tirx.const(0, x.ty.dtype), x),
    "sigmoid": tirx.sigmoid,
    "softsign": lambda x: x / (tirx.abs(x) + 1),
    "tanh": tirx.tanh,
}


@dataclass(frozen=True)
class Cell:
    kind: str
    size: int
    activations: list[Activation]
    clip: float | None
    resets_late: bool  # GRU's linear_before_reset
    couples_gates: bool  # LSTM's input_forget

    def activated(self, which: int, x: Any) -> Any:
        if self.clip:
            limit = tirx.const(self.clip, x.ty.dtype)
            x = tirx.Select(x > limit, limit, tirx.Select(x < -limit, -limit, x))
        return self.activations[which](x)

    def step(self, given: Any, weights: Any, bias: Any, peephole: Any, h: Any, c: Any) -> None:
        """Update `h` and `c`. `given` reads the inputs' share of the gates."""
        n, gates = self.size, _GATES[self.kind]
        own = T.alloc_buffer([gates * n], h.ty.dtype)

        def project(state: Any, first: int, count: int) -> None:
            with T.serial(first * n, (first + count) * n) as j:
                T.buffer_store(own, bias(j), [j])
            with T.serial(0, n) as k, T.serial(first * n, (first + count) * n) as j:
                T.buffer_store(own, own[j] + state[k] * weights(k, j), [j])

        def total(gate: int, j: Any) -> Any:
            return given(gate * n + j) + own[gate * n + j]

        resets_early = self.kind == "GRU" and not self.resets_late
        project(h, 0, gates - resets_early)
        if resets_early:
            with T.serial(0, n) as j:
                T.buffer_store(c, self.activated(0, total(1, j)) * h[j], [j])
            project(c, 2, 1)
        with T.serial(0, n) as j:
            if self.kind == "RNN":
                new = self.activated(0, total(0, j))
            elif self.kind == "GRU":
                reset = self.activated(0, total(1, j)) if self.resets_late else 1
                fresh = self.activated(1, given(2 * n + j) + own[2 * n + j] * reset)
                new = fresh + self.activated(0, total(0, j)) * (h[j] - fresh)
            else:
                admit, forget = (
                    self.activated(0, total(g, j) + peephole(g * n + j) * c[j]) for g in (0, 2)
                )
                kept = (1 - admit if self.couples_gates else forget) * c[j]
                T.buffer_store(c, kept + admit * self.activated(1, total(3, j)), [j])
                shown = self.activated(0, total(1, j) + peephole(n + j) * c[j])
                new = shown * self.activations[2](c[j])
            T.buffer_store(h, new, [j])


def _cell(node: Node, directions: int) -> Cell:
    kind, size = node.proto.op_type, node.shape(2)[-1]
    if not isinstance(size, int) or node.get("hidden_size", size) != size:
        raise SchedlibError(f"hidden_size must be that of its weights, {size}")
    usual = _USUAL[kind]
    names = [name.decode().lower() for name in node.get("activations", [])] or usual * directions
    if names[: len(usual)] * directions != names[: len(usual) * directions]:
        raise SchedlibError("both directions must have the same activations")
    if unknown := sorted(set(names) - _ACTIVATIONS.keys()):
        raise SchedlibError(f"the activation {unknown[0]} is not supported")
    switches = (bool(node.get(name, 0)) for name in ("linear_before_reset", "input_forget"))
    return Cell(kind, size, [_ACTIVATIONS[name] for name in names], node.get("clip"), *switches)


def _walk(cell: Cell, is_reversed: bool, inputs: Any, outputs: Any) -> tirx.Stmt:
    given, weights, biases, peepholes, lengths, *initial = inputs
    (steps, batch, directions, _), (history, *final) = given.ty.shape, outputs
    zero = tirx.const(0, given.ty.dtype)
    with IRBuilder() as builder, T.parallel(0, directions * batch) as task:
        d, b = task // batch, task % batch
        states = [T.alloc_buffer([cell.size], given.ty.dtype) for _ in range(2)]
        length = lengths[b].astype("int64")
        with T.serial(0, cell.size) as j:
            for state, start in zip(states, initial, strict=True):
                T.buffer_store(state, start[d, b, j], [j])
        with T.serial(0, length) as count:
            t = tirx.Select(d + int(is_reversed) > 0, length - 1 - count, count)
            cell.step(
                lambda j: given[t, b, d, j],
                lambda k, j: weights[d, k, j],
                lambda j: biases[d, j],
                lambda j: peepholes[d, j],
                *states,
            )
            with T.serial(0, cell.size) as j:
                T.buffer_store(history, states[0][j], [t, d, b, j])
        with T.serial(0, steps - length) as rest, T.serial(0, cell.size) as j:
            T.buffer_store(history, zero, [length + rest, d, b, j])
        with T.serial(0, cell.size) as j:
            for state, end in zip(states, final, strict=True):
                T.buffer_store(end, tirx.Select(length > 0, state[j], zero), [d, b, j])
    return builder.get()


@converts("RNN GRU LSTM")
def _recurrent(node: Node) -> Any:
    if (dtype := node.dtype()) not in ("float32", "float64"):
        raise SchedlibError(f"it takes float32 or float64, not {dtype}")
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    cell = _cell(node, directions := 1 + (direction == "bidirectional"))
    is_batch_first, width = node.get("layout", 0), _GATES[cell.kind] * cell.size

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

    def kernel(*inputs: te.Tensor) -> Any:
        shape = inputs[-1].shape
        return te.extern(
            [[inputs[0].shape[0], *shape], shape, shape],
            inputs,
            lambda *buffers: _walk(cell, direction == "reverse", *buffers),
            name="steps",
            dtype=[dtype] * 3,
        )

    results = node.builder.emit_te(
        kernel,
        *map(node.builder.emit, operands),
        primfunc_name_hint=cell.kind.lower(),
    )
    history = op.permute_dims(results[0], [2, 0, 1, 3]) if is_batch_first else results[0]
    return [history, swapped(results[1]), swapped(results[2])][: len(node.proto.output)]


def _lengths(node: Node, steps: Any, batch: Any) -> Any:
    """Each is read through a table of the valid ones, so that `compile` checks its range."""
    if not node.has(4):
        return node.compute([batch], lambda _, count: count[0], [steps])
    node.extents.assume_equal(node.shape(4)[0], batch)
    valid = node.compute([expression(steps + 1)], lambda index: index[0])
    return node.compute([batch], lambda i, table, given: table(given(*i)), valid, node[4])
