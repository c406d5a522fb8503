"""Float32 products whose operands a matrix unit may round to one or two parts of bfloat16.

Only a mark changes. With it the function has records of its own, which float32 never loads.
"""

from functools import partial

from tvm import s_tir, tirx

from schedlib.analysis.edits import rewrite, with_parts
from schedlib.analysis.stages import Stage, read_stages
from schedlib.base import marks
from schedlib.base.errors import DoesNotFit
from schedlib.graph.form import BFLOAT16_ROUGHNESS, Context, Form, Level, Rewrite
from schedlib.intrinsics.micro_kernels import has_matrix_unit
from schedlib.kernels.whole_tiles.costs import UnitModel, unit_for
from schedlib.kernels.whole_tiles.match import Product
from schedlib.kernels.winograd.form import cycles_by_vectors
from schedlib.target.cpu import cpu_of

_FLOATS = ("float32", "float32", "float32")


def _rewrite(parts: int, func: tirx.PrimFunc, context: Context) -> Rewrite | None:
    if not has_matrix_unit(cpu := cpu_of(context.target), _FLOATS):
        return None
    views = [*filter(None, map(_of_floats, read_stages(func)))]
    constants = {func.params[position] for position in context.constants}

    def pays(view: Product) -> bool:
        kernel = unit_for(view, cpu, parts)
        assert kernel is not None
        cycles = UnitModel.best_of(view, cpu, kernel, view.weights in constants).best(1)[1]
        return cycles < cycles_by_vectors(view.stage, cpu)

    def marked(block: s_tir.SBlock) -> s_tir.SBlock:
        if not any(block.same_as(view.stage.block) for view in views):
            return block
        return with_parts(block, annotations={**block.annotations, marks.PARTS: parts})

    if not views:
        return None
    return Rewrite(func.with_body(rewrite(func.body, s_tir.SBlock, marked)), any(map(pays, views)))


def _of_floats(stage: Stage) -> Product | None:
    try:
        view = Product.of(stage)
    except DoesNotFit:
        return None
    return view if view.types == _FLOATS and not view.is_skinny else None


IN_PARTS = [
    Form(
        f"{name} {family}",
        f"{name} of bfloat16",
        Level.FUNCTION,
        partial(_rewrite, parts),
        family,
        precisions=(precision,),
        roughness=roughness,
    )
    for name, parts, precision, roughness in (
        ("one part", 1, "bfloat16", BFLOAT16_ROUGHNESS),
        ("two parts", 2, "high", 2**4),
    )
    for family in ("dense", "conv")
]
