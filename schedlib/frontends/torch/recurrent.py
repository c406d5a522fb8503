"""RNN, GRU and LSTM over an open length. PyTorch would unroll them, and so fix that length."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from tvm import ir
from tvm.relax import op

from schedlib.base.errors import SchedlibError
from schedlib.frontends.emitter import dims
from schedlib.frontends.operators.recurrence import USUAL, walked
from schedlib.frontends.torch.decompositions import OURS, widened
from schedlib.frontends.torch.table import Call, converts
from schedlib.graph.cells import Cell

aten = torch.ops.aten
# Each operator's cell and activations, and its gates in the kernel's order.
_CELLS = {
    "rnn_tanh": ("RNN", ["tanh"], [0]),
    "rnn_relu": ("RNN", ["relu"], [0]),
    "gru": ("GRU", USUAL["GRU"], [1, 0, 2]),
    "lstm": ("LSTM", USUAL["LSTM"], [0, 3, 1, 2]),
}
_UNROLLED = {name: decomposition_table[getattr(aten, name).input] for name in _CELLS}

# It is only ever traced. Its operands and results are those of `walked`.
_STEPS = "schedlib::recurrent"
torch.library.define(
    _STEPS,
    "(str name, Tensor given, Tensor weights, Tensor biases, Tensor h, Tensor c, Tensor? narrowing)"
    " -> (Tensor, Tensor, Tensor)",
)


@torch.library.register_fake(_STEPS)
def _shapes(_: str, given: Tensor, __: Any, ___: Any, h: Tensor, c: Tensor, *____: Any) -> Any:
    return h.new_empty(given.shape[0], *h.shape), h.new_empty(h.shape), c.new_empty(c.shape)


@converts("schedlib.recurrent")
def _steps(emit: Call, name: str, given: Any, weights: Any, biases: Any, *others: Any) -> Any:
    (kind, activations, _), (h, c, narrowing) = _CELLS[name], others
    if narrowing is not None:
        raise SchedlibError("proj_size")
    steps, (directions, batch, size) = dims(given)[0], dims(h)
    emit.extents.assume_at_most(1, steps)
    cell = Cell(kind, size, activations, clip=None, resets_late=True, couples_gates=False)
    peepholes = op.zeros([directions, 3 * size], emit.dtype)
    lengths: ir.Expr = emit.compute([batch], lambda _, count: count[0], [steps])
    return emit.unpacked(walked(emit, cell, [given, weights, biases, peepholes, lengths, h, c]))


def _layers(name: str, x: Tensor, start: Any, params: list[Tensor], *settings: Any) -> Any:
    has_biases, count, rate, is_training, is_two_way, is_batch_first = settings
    if isinstance(x.shape[is_batch_first], int):
        return _UNROLLED[name](x, start, params, *settings)
    order, directions, dtype = _CELLS[name][2], 1 + is_two_way, x.dtype
    first_h, first_c = map(widened, start if name == "lstm" else (start, start))
    each = len(params) // (count * directions)

    def stacked(layer: int, position: int) -> Tensor:
        """One parameter, for each direction."""
        own = params[layer * directions * each + position :: each][:directions]
        return widened(torch.stack(list(own)))

    def by_gate(layer: int, position: int) -> Tensor:
        gates = stacked(layer, position).chunk(len(order), 1)
        return torch.cat([gates[gate] for gate in order], 1)

    x = widened(x.transpose(0, 1) if is_batch_first else x)
    ends: list[list[Tensor]] = []
    for layer in range(count):
        outer, inner = by_gate(layer, 0), by_gate(layer, 1)
        biases = [by_gate(layer, i) if has_biases else x.new_zeros(inner.shape[:2]) for i in (2, 3)]
        x = torch.dropout(x, rate, True) if is_training and rate and layer else x
        given = (x @ outer.flatten(0, 1).T).unflatten(2, outer.shape[:2]) + biases[0]
        h, c = (state.narrow(0, layer * directions, directions) for state in (first_h, first_c))
        narrowing = stacked(layer, each - 1) if each % 2 else None
        history, *end = torch.ops.schedlib.recurrent(
            name, given, inner.transpose(1, 2), biases[1], h, c, narrowing
        )
        x, ends = torch.cat(history.unbind(1), 2), [*ends, end]
    results = x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*ends, strict=True))
    return tuple(y.to(dtype) for y in results[: 3 if name == "lstm" else 2])


_AS_LOOPS = {getattr(aten, name).input: partial(_layers, name) for name in _CELLS}
OURS.update(_AS_LOOPS)


@contextmanager
def as_loops() -> Iterator[None]:
    """PyTorch runs its decomposition even to learn the shapes of a layer that it keeps whole."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd

    def use(kernels: dict[Any, Any]) -> None:
        for layer in _AS_LOOPS:
            decomposition_table[layer] = kernels[layer]
            layer.py_kernels.update(dict.fromkeys(keys, kernels[layer]))
            layer._dispatch_cache.clear()

    before = {layer: decomposition_table[layer] for layer in _AS_LOOPS}
    use(_AS_LOOPS)
    try:
        yield
    finally:
        use(before)
