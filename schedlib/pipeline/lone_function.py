"""What `load` must know to call a library's one PrimFunc: its inputs, and its outputs' shapes."""

from collections.abc import Iterator
from typing import Any

import msgspec
from tvm import ir, s_tir, tirx

from schedlib.analysis.affine import Affine
from schedlib.analysis.edits import substitute
from schedlib.analysis.effects import unconditional_loads
from schedlib.analysis.ir import dtype_of, same, static, variables, written_parameters
from schedlib.analysis.stages import stages_if_any
from schedlib.analysis.tunability import obstacle_to_running
from schedlib.base.errors import DoesNotFit

EXTENTS = "schedlib_extent"
Source = tuple[int, int | None]  # a parameter, and its axis unless it is a number


class LoneFunction(msgspec.Struct, frozen=True):
    """Its lists hold positions of parameters. One that is updated is an input and an output."""

    name: str
    inputs: list[int]
    outputs: list[int]
    scalars: list[int]
    sources: list[Source]  # of the sizes that the function `EXTENTS` takes
    fills_outputs: bool  # If not, they start from zero.


def describe_lone(name: str, func: tirx.PrimFunc) -> tuple[LoneFunction, tirx.PrimFunc | None]:
    """With the function `EXTENTS`, if an output's shape is open. Raises `DoesNotFit`."""
    if obstacle := obstacle_to_running(func):
        raise DoesNotFit(obstacle)
    if not (outputs := written_parameters(func)):
        raise DoesNotFit("it stores to none of its parameters")
    params = list(func.params)
    inputs = [i for i, p in enumerate(params) if i not in outputs or _is_updated(func, p)]
    scalars = [i for i in inputs if not tirx.is_buffer_var(params[i])]
    shapes = [params[position].ty.shape for position in outputs if position not in inputs]
    extents = [extent for shape in shapes for extent in shape if static(extent) is None]
    sizes, symbols = _symbols_from(params, inputs)
    if unknown := variables(extents) - symbols.keys():
        raise DoesNotFit(f"its inputs do not decide {min(str(s.name) for s in unknown)}")
    fills = bool(stages_if_any(func))
    lone = LoneFunction(name, inputs, outputs, scalars, [*sizes], fills)
    return lone, _extent_function(substitute(extents, symbols), [*sizes.values()])


def _symbols_from(
    params: list[ir.Var], inputs: list[int]
) -> tuple[dict[Source, ir.Var], dict[ir.Var, ir.Expr]]:
    """A variable for some of the inputs' sizes, and each symbol in terms of those."""
    sizes: dict[Source, ir.Var] = {}
    symbols: dict[ir.Var, ir.Expr] = {}
    for position in inputs:
        param = params[position]
        extents = enumerate(param.ty.shape) if tirx.is_buffer_var(param) else [(None, param)]
        for axis, extent in extents:
            form = Affine.of(extent)
            if "int" in dtype_of(extent) and len(form.coefficients) == 1 and not form.others:
                ((symbol, factor),) = form.coefficients.items()
                if symbol not in symbols:
                    size = sizes[position, axis] = ir.Var("size", "int64")
                    symbols[symbol] = ((size - form.constant) // factor).astype(dtype_of(symbol))
    return sizes, symbols


def _extent_function(extents: Any, sizes: list[ir.Var]) -> tirx.PrimFunc | None:
    """It takes which of the open extents is wanted, and then the sizes."""
    if not extents:
        return None
    which, result = ir.Var("which", "int64"), tirx.const(0, "int64")
    for index, extent in enumerate(extents):
        result = tirx.Select(which == index, extent.astype("int64"), result)
    return tirx.PrimFunc([which, *sizes], tirx.Return(result), result.ty)


def _is_updated(func: tirx.PrimFunc, param: ir.Var) -> bool:
    """Whether it reads a parameter by the time that it first stores to it.

    A scan reads its own last step, but only under a condition, and at another place.
    """
    for stmt, is_conditional in _in_order(func.body, False):
        is_store = isinstance(stmt, tirx.BufferStore) and stmt.buffer.same_as(param)
        for load in unconditional_loads([stmt.value]):
            is_own = is_store and same(load.indices, stmt.indices)
            if load.source.same_as(param) and (is_own or not (is_store and is_conditional)):
                return True
        if is_store:
            break
    return False


def _in_order(stmt: Any, is_conditional: bool) -> Iterator[tuple[Any, bool]]:
    if isinstance(stmt, tirx.BufferStore | tirx.Bind):
        yield stmt, is_conditional
    elif isinstance(stmt, tirx.IfThenElse):
        yield tirx.Evaluate(stmt.condition), is_conditional
        yield from _in_order(stmt.then_case, True)
        yield from _in_order(stmt.else_case, True)
    elif isinstance(stmt, tirx.SeqStmt):
        for part in stmt.seq:
            yield from _in_order(part, is_conditional)
    elif isinstance(stmt, s_tir.SBlockRealize):
        yield from _in_order(stmt.block.init, is_conditional)
        yield from _in_order(stmt.block.body, is_conditional)
    elif isinstance(stmt, tirx.For | tirx.While | tirx.AttrStmt):
        yield from _in_order(stmt.body, is_conditional)
