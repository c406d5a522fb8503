"""Operators in TE, for `te.create_prim_func` or `BlockBuilder.emit_te`."""

from schedlib.ops.gemm import gemm_int8, gemm_relu_add

__all__ = ["gemm_int8", "gemm_relu_add"]
