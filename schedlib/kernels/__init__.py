"""One folder for each algorithm: what it matches, its form, its knobs and its loops."""

from typing import Any

from tvm import tirx

from schedlib.kernels.attention.rule import FusedAttention
from schedlib.kernels.dense.rule import RegisterTiles
from schedlib.kernels.experts.rule import Experts
from schedlib.kernels.gpu_gemm.rule import TiledProduct
from schedlib.kernels.gpu_streaming import rules as gpu
from schedlib.kernels.ragged.rule import RaggedRows
from schedlib.kernels.scan.rule import Scan
from schedlib.kernels.scatter.rule import Scatter
from schedlib.kernels.streaming.rules import Elementwise, FusedRows, Plain
from schedlib.kernels.whole_tiles.rule import WholeTiles
from schedlib.kernels.whole_tiles.stages import with_products_written
from schedlib.kernels.winograd.rule import WinogradBlocks
from schedlib.schedules.nest_rule import NestRule
from schedlib.schedules.rule import Rule
from schedlib.schedules.written import WrittenNest
from schedlib.target.gpu import GPU_KINDS

_IRREGULAR = (Experts, Scatter, RaggedRows, Scan)
_CPU = (
    FusedAttention,
    WinogradBlocks,
    *_IRREGULAR,
    FusedRows,
    WholeTiles,
    RegisterTiles,
    Elementwise,
    Plain,
)
_GPU = (
    TiledProduct,
    gpu.FusedRows,
    gpu.BlockPerRow,
    gpu.BlockPerColumns,
    gpu.ThreadPerElement,
    gpu.Plain,
)
# By the kind of target, in the order in which they are tried. The last of each is right for any
# stage, and is the fallback from errors.
RULES: dict[str, tuple[type[Rule[Any]], ...]] = {"llvm": _CPU, **dict.fromkeys(GPU_KINDS, _GPU)}


def with_written_nest(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """A function with the loops of the rule that has left its note there, if one has."""
    for rule in RULES["llvm"]:
        func = rule.finish(func) if issubclass(rule, WrittenNest) else func
    return with_products_written(func)[0]


def with_written_groups(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The same for each group of stages that `with_groups_gathered` has made one block."""
    for rule in RULES["llvm"]:
        func = rule.finish(func) if issubclass(rule, NestRule) else func
    return func
