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
from schedlib.kernels.whole_tiles.match import Product
from schedlib.target.cpu import cpu_of

_FLOATS = ("float32", "float32", "float32")


def _rewrite(parts: int, func: tirx.PrimFunc, context: Context) -> Rewrite | None:
    if not has_matrix_unit(cpu_of(context.target), _FLOATS):
        return None
    products = [stage.block for stage in read_stages(func) if _gains(stage)]

    def marked(block: s_tir.SBlock) -> s_tir.SBlock:
        if not any(map(block.same_as, products)):
            return block
        return with_parts(block, annotations={**block.annotations, marks.PARTS: parts})

    return Rewrite(func.with_body(rewrite(func.body, s_tir.SBlock, marked))) if products else None


def _gains(stage: Stage) -> bool:
    try:
        view = Product.of(stage)
    except DoesNotFit:
        return False
    return view.types == _FLOATS and not view.is_skinny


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
