"""The rules for GPUs, in the order in which they are tried."""

from schedlib.rules.gpu.gemm import TiledProduct
from schedlib.rules.gpu.streaming import (
    BlockPerColumns,
    BlockPerRow,
    FusedRows,
    Plain,
    ThreadPerElement,
)

RULES = (TiledProduct, FusedRows, BlockPerRow, BlockPerColumns, ThreadPerElement, Plain)
