"""Which CPU schedule each stage of a function gets."""

from schedlib.analysis.dataflow import epilogue_of
from schedlib.analysis.reductions import is_contraction
from schedlib.intrinsics.dot_products import DOT_PRODUCTS, PLAIN
from schedlib.rules.cpu.dense import VARIANTS, apply_dense
from schedlib.rules.cpu.streaming import (
    apply_elementwise,
    apply_plainly,
    apply_rows,
    fusable_rows,
)
from schedlib.schedules.knobs import Domain, Knobs
from schedlib.schedules.program import Program
from schedlib.target import cpu_of

_UNROLLED = range(1, 65)  # Past this, the code would take minutes to compile.
_STYLE: dict[str, Domain] = {"vectorize": bool, "unroll": bool, "parallel": bool}
_DENSE: dict[str, Domain] = {
    **dict.fromkeys(("tile_m", "tile_k"), _UNROLLED),
    "tile_n": range(1, 513),
    **dict.fromkeys(("block_m", "block_n", "block_k"), int),
    **dict.fromkeys(("blocking", "reorder", "packed", "prefetch"), bool),
    **_STYLE,
    "variant": VARIANTS,
    "instruction": (*DOT_PRODUCTS, PLAIN),
}
KNOBS: dict[str, dict[str, Domain]] = {
    "dense": _DENSE,
    "conv": _DENSE,
    "reduction": {**_DENSE, "vectors": range(1, 17)},
    "elementwise": {**_STYLE, "vectors": range(1, 17)},
}


def schedule(program: Program, knobs: Knobs) -> None:
    """The heaviest stage answers to the search. The others take defaults."""
    cpu = cpu_of(knobs.target)
    if not any(map(is_contraction, program.stages)) and (members := fusable_rows(program)):
        apply_rows(program, members, cpu, knobs)
        return
    heaviest = program.heaviest
    if not heaviest.is_reduction:  # It may run in the loops of an earlier stage.
        leaders = (
            s
            for s in program.stages
            if heaviest in (m.stage for m in epilogue_of(program.stages, s))
        )
        heaviest = next(leaders, heaviest)
    for stage in sorted(program.stages, key=lambda stage: not stage.is_reduction):
        if stage in program.pending:
            apply = apply_dense if stage.is_reduction else apply_elementwise
            apply(program, stage, cpu, knobs if stage is heaviest else knobs.unsearched())


def schedule_safely(program: Program, knobs: Knobs) -> None:
    for stage in program.stages:
        apply_plainly(program, stage, cpu_of(knobs.target), knobs)
