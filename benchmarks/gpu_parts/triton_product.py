"""A plain tiled product in Triton, as a peer. It uses none of Hopper's bulk copies."""

from functools import partial

import torch
import triton
import triton.language as tl

# (rows, columns, bytes of depth, warps, stages)
_TENSOR_TILES = [(128, 256, 128, 8, 3), (128, 128, 128, 4, 3), (128, 64, 128, 4, 4)]
_FMA_TILES = [(128, 128, 64, 8, 3), (128, 64, 128, 4, 3), (64, 64, 128, 4, 3)]


@triton.jit
def _product(
    a,
    b,
    c,
    out,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SUM: tl.constexpr,
    FUSED: tl.constexpr,
):
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), SUM)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = _load(a + i * K + k[None, :], (i < M) & (k[None, :] < K), M % ROWS + K % DEPTH)
        at = k[:, None] * N + j if FUSED else j * K + k[:, None]
        right = _load(b + at, (j < N) & (k[:, None] < K), N % COLUMNS + K % DEPTH)
        sums = tl.dot(left, right, sums, input_precision="ieee", out_dtype=SUM)
    inside = (i < M) & (j < N)
    if FUSED:
        sums = tl.maximum(sums, 0.0) + tl.load(c + i * N + j, inside)
    tl.store(out + i * N + j, sums.to(out.dtype.element_ty), inside)


@triton.jit
def _load(pointers, inside, HAS_EDGE: tl.constexpr):
    return tl.load(pointers, inside, 0) if HAS_EDGE > 0 else tl.load(pointers)


def calls(a, b, c=None):
    """One for each tile. With `c`, B is stored as [K, N], and otherwise as [N, K]."""
    (m, k), n, is_integer = a.shape, b.shape[1], a.dtype == torch.int8
    out_dtype, total = (torch.int32, tl.int32) if is_integer else (a.dtype, tl.float32)

    def call(rows, columns, depth_bytes, warps, stages):
        out = torch.empty((m, n), dtype=out_dtype, device=a.device)
        sizes = m, n, k, rows, columns, depth_bytes // a.element_size()
        launch = _product[triton.cdiv(m, rows), triton.cdiv(n, columns)]
        launch(a, b, c, out, *sizes, total, c is not None, num_warps=warps, num_stages=stages)
        return out

    return [partial(call, *tile) for tile in (_TENSOR_TILES if c is None else _FMA_TILES)]
