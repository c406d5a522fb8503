"""A loop nest as the `te.compute` that it stands for, and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from tvm import ir, s_tir, sym, tirx

from schedlib.analysis.edits import (
    constant_like,
    in_root_block,
    rewrite,
    sequence,
    substitute,
    with_parts,
)
from schedlib.analysis.ir import dtype_of, find, same_number, statements, static, variables
from schedlib.analysis.loops import serial_nest
from schedlib.analysis.reducers import split_updates
from schedlib.analysis.stages import check_plain_block, check_plain_loop
from schedlib.base.errors import DoesNotFit

Loops = dict[ir.Var, ir.Expr]  # each variable runs from 0 to its extent
Values = dict[ir.Var, ir.Expr]


@dataclass(frozen=True, eq=False)
class Compute:
    """Each buffer in `values` gets its value at `place`, all of them at once.

    A reduction starts from `inits` and does so for each step of `reduced`, in order.
    """

    name: str
    spatial: Loops  # one for each of the outputs' dimensions
    values: Values  # by buffer
    terms: Values = field(default_factory=dict)  # named parts of the values, each before its uses
    reduced: Loops = field(default_factory=dict)
    inits: Values = field(default_factory=dict)  # An output with none goes on from what it held.
    annotations: dict[str, Any] = field(default_factory=dict)

    @property
    def place(self) -> list[ir.Expr]:
        return [constant_like(v, 0) if static(n) == 1 else v for v, n in self.spatial.items()]

    @property
    def loads(self) -> list[ir.TensorLoad]:
        parts = [*self.terms.values(), *self.values.values(), *self.inits.values()]
        return find(parts, ir.TensorLoad)

    def is_at_place(self, load: ir.TensorLoad) -> bool:
        return is_same_place(load.indices, self.place)

    def mapped(self, change: Callable[[ir.Expr], ir.Expr]) -> "Compute":
        """With `change` applied to each of its expressions."""
        terms, values, inits = (
            {key: change(value) for key, value in table.items()}
            for table in (self.terms, self.values, self.inits)
        )
        return replace(self, terms=terms, values=values, inits=inits)

    def analyzer(self) -> sym.Analyzer:
        analyzer = sym.Analyzer()
        for var, extent in (self.spatial | self.reduced).items():
            analyzer.bind(var, ir.Range(extent))
        return analyzer

    def update(self) -> tirx.Stmt:
        """One step, as TVM spells a reducer's: several outputs are bound, then stored."""
        terms, values = self.terms, self.values
        if self.reduced and len(values) > 1:
            names = {buffer: ir.Var("next", value.ty) for buffer, value in values.items()}
            terms, values = terms | {names[b]: value for b, value in values.items()}, names
        return sequence([*map(tirx.Bind, terms, terms.values()), *self.stores(values)])

    def stores(self, values: Values) -> list[tirx.Stmt]:
        return [tirx.BufferStore(b, value, list(self.spatial)) for b, value in values.items()]


def is_same_place(left: Sequence[ir.Expr], right: Sequence[ir.Expr]) -> bool:
    return all(same_number(a, b) for a, b in zip(left, right, strict=True))


def read_compute(nest: tirx.Stmt) -> Compute:
    """Raises `DoesNotFit` unless each output element depends on no other one."""
    loops, blocks = _read_loops(nest)
    summed = _summed_variables(loops, blocks)
    # Every loop starts from 0, and one of a single step is no loop.
    shifts = {
        f.loop_var: f.min if static(f.extent) == 1 else f.loop_var + f.min
        for f in loops
        if static(f.extent) == 1 or static(f.min) != 0
    }
    body, init = [], []
    for realize in blocks:
        pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        bound = {v.var: substitute(value, shifts) for v, value in pairs}
        body += statements(substitute(realize.block.body, shifts | bound))
        if realize.block.init is not None:
            init += statements(substitute(realize.block.init, shifts | bound))
    extents = {f.loop_var: substitute(f.extent, shifts) for f in loops}
    reduced = {var: extents.pop(var) for var in list(extents) if var in summed}
    stores = [stmt for stmt in body + init if isinstance(stmt, tirx.BufferStore)]
    spatial = _output_loops(stores, {v: n for v, n in extents.items() if static(n) != 1})
    if variables(init) & summed or (init and not reduced) or find(init, tirx.Bind):
        raise DoesNotFit("its initial values are not one plain store for each output")

    compute = Compute(str(blocks[0].block.name_hint), spatial, {}, reduced=reduced)
    terms, values = _at_once(compute, body)
    starts, inits = _at_once(compute, init)
    if starts or (len(blocks) > 1 and reduced and _cross_reads(blocks)):
        raise DoesNotFit("its reductions read each other's running values")
    notes = {key: note for realize in blocks for key, note in realize.block.annotations.items()}
    compute = replace(compute, terms=terms, values=values, inits=inits, annotations=notes)
    return _rectangular(compute)


def write_function(
    original: tirx.PrimFunc, params: list[ir.Var], computes: Sequence[Compute]
) -> tirx.PrimFunc:
    nests = [write_nest(compute, f"{compute.name}_{i}") for i, compute in enumerate(computes)]
    used = [var for var in find(nests, ir.Var) if tirx.is_buffer_var(var)]
    scratch = [buffer for buffer in dict.fromkeys(used) if buffer not in set(params)]
    body = in_root_block(sequence(nests), scratch)
    return tirx.PrimFunc(params, body, original.ret_type, original.attrs)


def _read_loops(nest: tirx.Stmt) -> tuple[list[tirx.For], list[s_tir.SBlockRealize]]:
    loops = []
    while True:
        if isinstance(nest, tirx.For):
            check_plain_loop(nest)
            loops.append(nest)
            nest = nest.body
        elif _only_wraps_loops(nest):  # TE puts one around loops whose bounds follow outer ones.
            pairs = zip(nest.block.iter_vars, nest.iter_values, strict=True)
            nest = substitute(_with_init_inside(nest.block), {v.var: value for v, value in pairs})
        else:
            break
    for realize in statements(nest):
        check_plain_block(realize)
    return loops, statements(nest)


def _only_wraps_loops(stmt: tirx.Stmt) -> bool:
    if not isinstance(stmt, s_tir.SBlockRealize) or static(stmt.predicate) != 1:
        return False
    block = stmt.block
    owns_buffers = block.alloc_buffers or block.match_buffers
    return isinstance(block.body, tirx.For) and not owns_buffers


def _with_init_inside(outer: s_tir.SBlock) -> tirx.Stmt:
    """Its body, in which the one inner block runs over the outer's reduction too, and starts it."""
    if outer.init is None:
        return outer.body
    inner = find(outer.body, s_tir.SBlock)
    if len(inner) != 1 or inner[0].init is not None:
        raise DoesNotFit("one of its blocks is more than a list of stores")
    summed = {v.var: v.dom for v in outer.iter_vars if v.iter_type == v.CommReduce}
    own = inner[0].iter_vars
    axes = [tirx.IterVar(summed.get(v.dom.min, v.dom), v.var, v.iter_type) for v in own]
    started = with_parts(inner[0], iter_vars=axes, init=outer.init)
    return rewrite(outer.body, s_tir.SBlock, lambda _: started)


def _summed_variables(loops: list[tirx.For], blocks: list[s_tir.SBlockRealize]) -> set[ir.Var]:
    starts = {loop.loop_var: loop.min for loop in loops}
    found = []
    for realize in blocks:
        pairs = zip(realize.block.iter_vars, realize.iter_values, strict=True)
        summed = [(v, value) for v, value in pairs if v.iter_type == tirx.IterVar.CommReduce]
        # `init` runs when each such variable is at the start of its domain.
        if not all(
            isinstance(x, ir.Var) and x in starts and same_number(starts[x], v.dom.min)
            for v, x in summed
        ):
            raise DoesNotFit("its loops are already split, fused or shifted")
        found.append({value for _, value in summed})
    if any(summed != found[0] for summed in found):
        raise DoesNotFit("its loops are not perfect nests around one block each")
    return found[0]


def _output_loops(stores: list[tirx.BufferStore], extents: Loops) -> Loops:
    indices = list(stores[0].indices) if stores else []
    moving = [index for index in indices if static(index) != 0]
    is_plain = all(isinstance(index, ir.Var) for index in moving) and len(moving) == len(extents)
    places = [store.indices for store in stores]
    agree = all(len(place) == len(indices) and is_same_place(place, indices) for place in places)
    if not (stores and is_plain and set(moving) == set(extents) and agree):
        is_split = not find(indices, ir.TensorLoad) and any(len(variables(i)) > 1 for i in indices)
        raise DoesNotFit(
            "its loops are already split, fused or shifted"
            if is_split
            else "it scatters its output, so the order of its loops matters"
        )
    loops = {}
    for index, whole in zip(indices, stores[0].buffer.ty.shape, strict=True):
        if isinstance(index, ir.Var):
            loops[index] = extents[index]
        else:
            loops[ir.Var("unit", dtype_of(whole))] = constant_like(whole, 1)
    if variables(list(loops.values())) & loops.keys() or find(list(loops.values()), ir.TensorLoad):
        raise DoesNotFit("its loop bounds are not rectangular")
    return loops


def _at_once(compute: Compute, body: list[tirx.Stmt]) -> tuple[Values, Values]:
    """(terms, values) of statements in sequence. A load of what one stored becomes that value."""
    outputs = {stmt.buffer for stmt in body if isinstance(stmt, tirx.BufferStore)}
    if not all(compute.is_at_place(x) for x in find(body, ir.TensorLoad) if x.source in outputs):
        raise DoesNotFit("it updates a buffer in place, from its other elements")
    terms: Values = {}
    values: Values = {}

    def forward(load: ir.TensorLoad) -> ir.Expr:
        if load.source not in values:
            return load
        name = ir.Var("stored", load.ty)
        terms[name], values[load.source] = values[load.source], name
        return name

    for stmt in body:
        value = rewrite(stmt.value, ir.TensorLoad, forward)
        if isinstance(stmt, tirx.Bind):
            terms[stmt.var] = value
        else:
            values[stmt.buffer] = value
    return terms, values


def _cross_reads(blocks: list[s_tir.SBlockRealize]) -> bool:
    outputs = [{s.buffer for s in find(b.block.body, tirx.BufferStore)} for b in blocks]
    everyones = set().union(*outputs)
    pairs = zip(blocks, outputs, strict=True)
    return any(variables(realize.block.body) & (everyones - own) for realize, own in pairs)


def _rectangular(compute: Compute) -> Compute:
    """A reduction whose length follows the place runs to its greatest, and skips the excess."""
    ranges = {v: sym.IntervalSet(constant_like(n, 0), n - 1) for v, n in compute.spatial.items()}
    reduced, within, analyzer = {}, [], compute.analyzer()
    for var, extent in compute.reduced.items():
        if find(extent, ir.TensorLoad):
            raise DoesNotFit("the length of its loops depends on its data")
        if variables(extent) & ranges.keys():
            within.append(var < extent)
            extent = analyzer.simplify(extent)
            bound = analyzer.int_set(extent, ranges).max_value
            if (most := analyzer.const_int_bound(extent).max_value) < 2**31 - 1:
                bound = constant_like(var, most if (known := static(bound)) is None else known)
            elif not variables(bound) <= variables([extent, *compute.spatial.values()]):
                raise DoesNotFit("its loop bounds are not rectangular")
            extent = bound
        reduced[var], ranges[var] = extent, sym.IntervalSet(constant_like(var, 0), extent - 1)
    if not within:
        return compute
    inside, parts = reduce(tirx.And, within), split_updates(compute.update())
    terms: Values = {}
    for name, term in compute.terms.items():
        terms[name] = substitute(term, terms)
    values = {}
    for index, (buffer, value) in enumerate(compute.values.items()):
        own = tirx.BufferLoad(buffer, compute.place)
        if parts and parts[index][0] is tirx.Add:
            values[buffer] = own + tirx.if_then_else(inside, parts[index][1], constant_like(own, 0))
        else:
            values[buffer] = tirx.if_then_else(inside, substitute(value, terms), own)
    return replace(compute, reduced=reduced, terms={}, values=values)


def write_nest(compute: Compute, name: str) -> tirx.Stmt:
    extents = compute.spatial | compute.reduced
    own = {var: ir.Var(f"v_{var.name}", var.ty) for var in [*extents, *compute.terms]}
    loops = {ir.Var(var.name, var.ty): ir.Range(extent) for var, extent in extents.items()}
    kinds = dict.fromkeys(extents, tirx.IterVar.DataPar)
    kinds |= dict.fromkeys(compute.reduced, tirx.IterVar.CommReduce)
    iter_vars = [tirx.IterVar(ir.Range(n), own[var], kinds[var]) for var, n in extents.items()]

    def at_own_place(load: ir.TensorLoad) -> ir.Expr:
        """TVM knows an accumulator by its indices being the store's, unit axes and all."""
        is_own = load.source in compute.values
        return tirx.BufferLoad(load.source, list(compute.spatial)) if is_own else load

    body = substitute(rewrite(compute.update(), ir.TensorLoad, at_own_place), own)
    init = substitute(sequence(compute.stores(compute.inits)), own) if compute.reduced else None
    # A block with no variables would be taken for an opaque one.
    iter_vars = iter_vars or [tirx.IterVar(ir.Range(0, 1), "unit", tirx.IterVar.DataPar)]
    buffers = {var: var for var in variables([body, init]) if tirx.is_buffer_var(var)}
    draft = s_tir.SBlock(iter_vars, [], [], name, body, init)
    reads, writes = s_tir.analysis.get_sblock_read_write_region(draft, buffers)
    reads = [region for region in reads if region.source not in compute.values]
    block = with_parts(draft, reads=reads, writes=writes, annotations=compute.annotations)
    return serial_nest(loops, s_tir.SBlockRealize([*loops] or [0], True, block))
