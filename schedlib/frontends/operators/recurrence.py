"""RNN, GRU and LSTM, of any length.

The inputs' share of every gate is one matrix product over all the steps. One kernel then walks
through the steps, with a thread for each direction and sequence. `compile` has a faster form of it.
"""

from typing import Any

import msgspec
from tvm import ir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from schedlib.base import marks
from schedlib.frontends.emitter import Emitter
from schedlib.graph.cells import Cell

USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def walked(emit: Emitter, cell: Cell, operands: list[Any], is_reversed: bool = False) -> ir.Expr:
    """Each step's `h`, as [steps, directions, batch, size], and the last `h` and `c`.

    The operands are the inputs' share of the gates, as [steps, batch, directions, gates]; each
    direction's weights [size, gates], biases and peepholes; the lengths; and the first `h` and `c`.
    """

    def kernel(*inputs: te.Tensor) -> Any:
        shape = inputs[-1].shape
        return te.extern(
            [[inputs[0].shape[0], *shape], shape, shape],
            inputs,
            lambda *buffers: _walk(cell, is_reversed, *buffers),
            name="steps",
            dtype=[str(inputs[0].dtype)] * 3,
        )

    builder = emit.builder
    notes = {marks.CELL: msgspec.json.encode(cell).decode(), marks.REVERSED: int(is_reversed)}
    return builder.emit_te(
        kernel,
        *map(builder.emit, operands),
        primfunc_name_hint=cell.kind.lower(),
        primfunc_attrs=notes,
    )


def _step(cell: Cell, given: Any, weights: Any, bias: Any, peephole: Any, h: Any, c: Any) -> None:
    """Update `h` and `c`. `given` reads the inputs' share of the gates."""
    n = cell.size
    own = T.alloc_buffer([cell.gates * n], h.ty.dtype)

    def project(state: Any, first: int, count: int) -> None:
        with T.serial(first * n, (first + count) * n) as j:
            T.buffer_store(own, bias(j), [j])
        with T.serial(0, n) as k, T.serial(first * n, (first + count) * n) as j:
            T.buffer_store(own, own[j] + state[k] * weights(k, j), [j])

    def store(element: Any, value: Any) -> None:
        T.buffer_store(element.source, value, element.indices)

    project(h, 0, cell.gates - cell.resets_early)
    if cell.resets_early:
        with T.serial(0, n) as j:
            store(c[j], cell.activated(0, given(n + j) + own[n + j]) * h[j])
        project(c, 2, 1)
    with T.serial(0, n) as j:
        by_gate = [lambda gate, f=f: f(gate * n + j) for f in (given, own.__getitem__, peephole)]
        store(h[j], cell.next_h(by_gate[0], by_gate[1], by_gate[2], h[j], c[j], store))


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
            _step(
                cell,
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
