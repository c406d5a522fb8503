"""Which elementwise outputs are computed together: those that share work, and those that leave."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from tvm import ir

from schedlib.analysis.edits import rewrite, substitute
from schedlib.analysis.effects import Speculation
from schedlib.analysis.ir import dtype_of, find, variables
from schedlib.analysis.stages import guess
from schedlib.canonical.computes import Compute, Values, is_same_place
from schedlib.canonical.terms import share_terms


@dataclass(eq=False)
class _Group:
    """A compute, and the producers that it has absorbed, nearest first."""

    compute: Compute
    absorbed: list[tuple[Values, Values]] = field(default_factory=list)  # (terms, values)

    def merged(self) -> Compute:
        terms: Values = {}
        names: Values = {}

        def forwarded(value: ir.Expr) -> ir.Expr:
            return rewrite(value, ir.TensorLoad, lambda load: names.get(load.source, load))

        for own_terms, values in reversed(self.absorbed):
            terms |= {name: forwarded(term) for name, term in own_terms.items()}
            for buffer, value in values.items():
                names[buffer] = ir.Var("term", value.ty)
                terms[names[buffer]] = forwarded(value)
        compute = self.compute.mapped(forwarded)
        return share_terms(replace(compute, terms=terms | compute.terms))


@dataclass(frozen=True)
class _Read:
    group: _Group
    indices: list[ir.Expr]
    is_safe: bool  # whether it may happen whatever the conditions around it say


def merge_elementwise(computes: list[Compute], params: set[ir.Var]) -> list[Compute]:
    """Outputs that nothing reads go, and a producer that one compute reads once moves into it."""
    reads: dict[ir.Var, list[_Read]] = defaultdict(list)
    groups = []
    for whole in reversed(computes):
        wanted = {b: value for b, value in whole.values.items() if b in params or reads[b]}
        if not wanted:
            continue
        parts = [whole] if whole.reduced else _independent(replace(whole, values=wanted), params)
        for compute in reversed(parts):
            uses = [read for buffer in compute.values for read in reads[buffer]]
            if not compute.values.keys() & params and _can_absorb(compute, uses):
                group, compute = uses[0].group, _at(compute, uses[0].indices)
                group.absorbed.append((compute.terms, compute.values))
            else:
                groups.append(group := _Group(compute))
            expressions = [*compute.terms.values(), *compute.values.values()]
            speculation = Speculation(expressions, group.compute.analyzer())
            for load in compute.loads:
                reads[load.source].append(_Read(group, [*load.indices], speculation.allows(load)))
    return [group.merged() for group in reversed(groups)]


def _independent(compute: Compute, params: set[ir.Var]) -> list[Compute]:
    """A tuple's outputs, apart. One on its own can be inlined, or computed while it is packed."""
    compute = share_terms(compute)
    if len(compute.values) == 1:
        return [compute]
    needs: dict[ir.Var, set[ir.Var]] = {}
    for name, value in (compute.terms | compute.values).items():
        needs[name] = {name}.union(*(needs[v] for v in variables(value) if v in compute.terms))
    leaving = set().union(*(needs[buffer] for buffer in compute.values if buffer in params))
    clusters = [leaving] if leaving else []
    for buffer in compute.values:
        joined = needs[buffer].union(*(c for c in clusters if c & needs[buffer]))
        clusters = [*(cluster for cluster in clusters if not cluster & joined), joined]
    return [
        replace(
            compute,
            terms={name: term for name, term in compute.terms.items() if name in cluster},
            values={buffer: value for buffer, value in compute.values.items() if buffer in cluster},
        )
        for cluster in clusters
    ]


def _can_absorb(producer: Compute, uses: list[_Read]) -> bool:
    group, indices = uses[0].group, uses[0].indices
    if producer.reduced or group.compute.reduced or find(indices, ir.TensorLoad):
        return False
    if _size(group.compute) > _size(producer):  # A broadcast would compute it again and again.
        return False
    return all(u.group is group and u.is_safe and is_same_place(u.indices, indices) for u in uses)


def _at(compute: Compute, indices: list[ir.Expr]) -> Compute:
    pairs = zip(compute.spatial, indices, strict=True)
    place = {var: index.astype(dtype_of(var)) for var, index in pairs}
    return compute.mapped(lambda value: substitute(value, place))


def _size(compute: Compute) -> int:
    return math.prod(map(guess, compute.spatial.values()))
