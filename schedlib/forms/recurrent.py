"""A recurrent layer, a step of every sequence at a time.

    for step:
        for direction, panel of units, tile of sequences in parallel:
            sums = h ⊗ W[panel]                 # every gate of those units, in registers
            h′, c = cell(sums + the inputs' share)

Sequences share each load of the weights. A thread has the same panels at every step, so weights
that overflow one core's L2 cache can stay in those of several.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np
from tvm import ir, relax, s_tir, tirx

from schedlib.analysis.edits import in_root_block, sequence
from schedlib.analysis.ir import ceil_div, dtype_of, op_name, static
from schedlib.base import marks
from schedlib.base.options import Options
from schedlib.finishing import finish
from schedlib.graph.cells import Cell
from schedlib.graph.form import Context, Form, Level, Rewrite
from schedlib.graph.rewriter import Graph, as_constant, constant, rewrite_graph
from schedlib.intrinsics.micro_kernels.kernel import PLAIN
from schedlib.schedules.writing import Writer, real, wide
from schedlib.target.cpu import FLOAT_BYTES, Cpu, cpu_of

_WEIGHTS = 1  # its position among the operands
_CHAINS = 4  # of sums for each sequence, which hide an FMA's latency behind the loads from L2
_TALLEST = 4
_L2_BYTES = 32  # that a core reads in a cycle


def _rewrite(mod: ir.IRModule, context: Context) -> Rewrite | None:
    cpu, options = cpu_of(context.target), Options(context.target, vector_math=context.vector_math)
    cells = {name: cell for name, f in context.originals.items() if (cell := _cell_of(f))}

    @cache
    def stepped(name: str) -> tirx.PrimFunc:
        func = _written(context.originals[name], cells[name], cpu)
        return finish(func, options, ()).with_attr(dict(mod[name].attrs))

    def by_steps(graph: Graph, call: Any) -> ir.Expr | None:
        if op_name(call) != "call_tir" or (name := call.args[0].name_hint) not in cells:
            return None
        operands = list(call.args[1].fields)
        if (weights := constant(operands[_WEIGHTS])) is None:
            return None
        operands[_WEIGHTS] = as_constant(_packed(weights, cells[name], cpu))
        callee = graph.builder.add_func(stepped(name), f"{name}_by_steps")
        return relax.call_tir(callee, operands, list(call.ty.fields))

    changed = rewrite_graph(mod, by_steps) if cells else mod
    return Rewrite(changed) if len(changed.functions) > len(mod.functions) else None


BY_STEPS = Form("by steps", "the form that goes step by step", Level.FINISHED, _rewrite)


def _cell_of(func: tirx.PrimFunc) -> Cell | None:
    if marks.CELL not in func.attrs or dtype_of(func.params[0]) != "float32":
        return None
    cell = msgspec.json.decode(str(func.attrs[marks.CELL]), type=Cell)
    return None if cell.resets_early or not cell.size else cell


def _units(cell: Cell, cpu: Cpu) -> int:
    """In a panel."""
    return _CHAINS // cell.gates * cpu.lanes()


def _packed(weights: np.ndarray, cell: Cell, cpu: Cpu) -> np.ndarray:
    """[direction, panel, k, gate and unit]"""
    directions, units = len(weights), _units(cell, cpu)
    by_gate = weights.reshape(directions, cell.size, cell.gates, cell.size)
    whole = np.pad(by_gate, [(0, 0)] * 3 + [(0, -cell.size % units)])
    panels = whole.reshape(directions, cell.size, cell.gates, -1, units).transpose(0, 3, 1, 2, 4)
    return panels.reshape(directions, -1, cell.size, cell.gates * units)


def _written(original: tirx.PrimFunc, cell: Cell, cpu: Cpu) -> tirx.PrimFunc:
    def declared(position: int, param: ir.Var) -> ir.Var:
        if not tirx.is_buffer_var(param):
            return param
        shape, units = list(param.ty.shape), _units(cell, cpu)
        if position == _WEIGHTS:
            shape[1:] = map(wide, (ceil_div(cell.size, units), cell.size, cell.gates * units))
        return tirx.decl_buffer(shape, dtype_of(param), param.name, layout=None)

    params = [declared(*pair) for pair in enumerate(original.params)]
    layer = _Layer(cell, cpu, [*filter(tirx.is_buffer_var, params)])
    layer.walk(int(original.attrs[marks.REVERSED]))
    return s_tir.renew_defs(tirx.PrimFunc(params, in_root_block(sequence(layer.w.statements))))


class _Layer:
    def __init__(self, cell: Cell, cpu: Cpu, buffers: list[Any]):
        self.cell, self.cpu, self.w = cell, cpu, Writer(cpu.lanes(), PLAIN)
        self.given, self.weights, self.biases, self.peepholes, self.lengths, *states = buffers
        self.first_h, self.first_c, self.history, self.last_h, self.c = states
        self.steps, self.batch, self.directions, _ = self.given.ty.shape
        self.units = _units(cell, cpu)
        self.vectors = cell.gates * self.units // cpu.lanes()
        # Every panel reads the whole of the last step's, so the next goes beside it.
        self.h = self.w.scratch("h", 2, self.directions, self.batch, cell.size)

    def walk(self, is_reversed: int) -> None:
        w, batch, h, c = self.w, self.batch, self.h, self.c
        height = min((self.cpu.registers - 1) // self.vectors - 1, _TALLEST)
        height = min(height, static(batch) or height)
        grid = [self.directions, ceil_div(self.cell.size, self.units), ceil_div(batch, height)]
        for at in self._each_unit():
            w.store(h[(0, *at)], self.first_h[at])
            w.store(c[at], self.first_c[at])
        with w.loop(self.steps) as count, w.tasks(grid, *self._sharing()) as (d, panel, strip):
            tile = partial(self._tile, count, d, d + is_reversed > 0, panel)
            top, is_even = strip * height, static(batch % height) == 0
            for _ in w.only_if(is_even or top + height <= batch):
                tile(top, height)
            for _ in w.only_if(not is_even and top + height > batch):
                with w.loop(batch % height) as r:
                    tile(top + r, 1)
        for at in self._each_unit():
            for end, state in ((self.last_h, h[(self.steps % 2, *at)]), (c, c[at])):
                w.store(end[at], tirx.Select(self.lengths[at[1]] > 0, state, real(0)))

    def _sharing(self) -> tuple[bool, int]:
        """Whether to wake the threads at each step, and for how many products at the least."""
        chip, sequences = self.cpu.chip, static(self.batch)
        weights = int(self.directions) * self.cell.gates * self.cell.size**2
        per_cycle = self.w.lanes * chip.fma_ports
        cycles = weights * max(FLOAT_BYTES / _L2_BYTES, (sequences or 1) / per_cycle)
        is_long = cycles > chip.wake_cycles
        fewest = 0 if is_long else int(_TALLEST * chip.wake_cycles * per_cycle)
        return self.cpu.cores > 1 and (is_long or sequences is None), fewest

    def _each_unit(self) -> Iterator[tuple[Any, ...]]:
        with self.w.nest([self.directions, self.batch]) as at:
            yield from ((*at, j) for j in self.w.vectors(self.cell.size))

    def _tile(self, count: Any, d: Any, is_backward: Any, panel: Any, top: Any, rows: int) -> None:
        w, old, new = self.w, count % 2, 1 - count % 2
        sums = w.registers("gates", rows, self.cell.gates * self.units)
        w.multiply(
            (rows, self.vectors, self.cell.size),
            lambda r, k: self.h[old, d, top + r, k],
            lambda k, vector, lane: self.weights[d, panel, k, vector * w.lanes + lane],
            lambda r, column: sums[r, column],
        )
        with w.loop(rows) as r:
            length = w.name(tirx.min(wide(self.lengths[b := top + r]), self.steps))
            t = w.name(tirx.Select(is_backward, length - 1 - count, count))
            with w.when(count < length):
                for unit, j in self._units_of(panel):
                    own = [sums[r, gate * self.units + unit] for gate in range(self.cell.gates)]
                    w.store(self.h[new, d, b, j], self._next_h(own, t, old, (d, b, j)))
                    w.store(self.history[t, d, b, j], self.h[new, d, b, j])
            with w.when(count >= length):
                for _, j in self._units_of(panel):
                    w.store(self.h[new, d, b, j], self.h[old, d, b, j])
                    w.store(self.history[count, d, b, j], 0)

    def _units_of(self, panel: Any) -> Iterator[tuple[Any, Any]]:
        """(in the panel, in the layer)"""
        for unit in self.w.vectors(self.units):
            j = panel * self.units + unit
            for _ in self.w.only_if(self.cell.size % self.units == 0 or j < self.cell.size):
                yield unit, j

    def _next_h(self, sums: list[Any], t: Any, old: Any, at: tuple[Any, Any, Any]) -> ir.Expr:
        (d, b, j), n = at, self.cell.size
        return self.cell.next_h(
            lambda gate: self.given[t, b, d, gate * n + j],
            lambda gate: sums[gate] + self.biases[d, gate * n + j],
            lambda gate: self.peepholes[d, gate * n + j],
            self.h[(old, *at)],
            self.c[at],
            self.w.store,
        )
