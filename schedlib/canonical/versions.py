"""Updates in place, as in C = A·B + β·C, spelled so that each buffer is written once."""

from dataclasses import replace

from tvm import ir, tirx

from schedlib.analysis.edits import constant_like, substitute
from schedlib.analysis.ir import dtype_of, find
from schedlib.analysis.reducers import split_updates
from schedlib.base import marks
from schedlib.base.errors import DoesNotFit
from schedlib.canonical.computes import Compute, Values, is_same_place

_IN_PLACE = "it updates a buffer in place"


def write_once(computes: list[Compute], params: list[ir.Var]) -> list[Compute]:
    """Each write but a buffer's last goes to a new one.

    What a parameter held at the call is read through a second name, which no stage writes.
    """
    last_writer = {buffer: compute for compute in computes for buffer in compute.values}
    outputs = [(position, param) for position, param in enumerate(params) if param in last_writer]
    current = {param: _like(param, f"{marks.EARLIER}{position}") for position, param in outputs}
    written: set[ir.Var] = set()
    result = []
    for compute in computes:
        names = {b: b if last_writer[b] is compute else _like(b, "global") for b in compute.values}
        for buffer in compute.values:
            is_whole = is_same_place(list(compute.spatial.values()), buffer.ty.shape)
            if not is_whole and (buffer in written or last_writer[buffer] is not compute):
                raise DoesNotFit(_IN_PLACE)
        resumed = {b: tirx.BufferLoad(b, compute.place) for b in compute.values if compute.reduced}
        inits = _renamed(resumed | compute.inits, current)
        running = current | names if compute.reduced else current
        renamed = replace(
            compute,
            terms=_renamed(compute.terms, running),
            values={names[b]: value for b, value in _renamed(compute.values, running).items()},
            inits={names[b]: value for b, value in inits.items()},
        )
        result += _summed_from_zero(renamed)
        current |= names
        written |= compute.values.keys()
    return result


def check_earlier_reads(computes: list[Compute], params: list[ir.Var]) -> None:
    """An earlier value is gone once it is overwritten, so only the overwriting step may read it."""
    for compute in computes:
        for load in compute.loads:
            position = marks.earlier_position(load.source.scope())
            if position is not None and not (
                params[position] in compute.values and compute.is_at_place(load)
            ):
                raise DoesNotFit(_IN_PLACE)


def _summed_from_zero(compute: Compute) -> list[Compute]:
    """A sum's initial values are added last, where they are an epilogue like any other."""
    starts_from_data = find([*compute.inits.values()], ir.TensorLoad)
    parts = split_updates(compute.update()) if starts_from_data else []
    if not parts or any(combiner is not tirx.Add for combiner, _ in parts):
        return [compute]
    sums = {buffer: _like(buffer, "global") for buffer in compute.values}
    totals = {buffer: tirx.BufferLoad(sums[buffer], compute.place) for buffer in sums}
    from_zero = replace(
        compute,
        terms={},
        values={sums[b]: totals[b] + term for b, (_, term) in zip(sums, parts, strict=True)},
        inits={sums[b]: constant_like(totals[b], 0) for b in sums},
    )
    added = {buffer: compute.inits[buffer] + totals[buffer] for buffer in sums}
    return [from_zero, Compute(compute.name, compute.spatial, added)]


def _renamed(values: Values, names: dict[ir.Var, ir.Var]) -> Values:
    return {key: substitute(value, names) for key, value in values.items()}


def _like(buffer: ir.Var, scope: str) -> ir.Var:
    return tirx.decl_buffer(buffer.ty.shape, dtype_of(buffer), buffer.name, scope=scope)
