"""Resizes and grid samples in simpler operators. PyTorch's decompositions spread infinities."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from schedlib.frontends.torch.decompositions import aten, decomposes, widened

Taps = list[tuple[Tensor, Any]]  # along one axis: the places that are read, and their weights
_SMALL_IMAGE = 128  # its height plus its width
_BILINEAR, _NEAREST = 0, 1  # Any other is bicubic.
_ZEROS, _REFLECTION = 0, 2  # Any other padding repeats the border.
_CUBIC = -0.75


def _blended(read: Callable[..., Tensor], axes: list[Taps], *at: Tensor) -> Tensor:
    if len(at) == len(axes):
        return read(*at)
    first, *others = (_blended(read, axes, *at, place) * weight for place, weight in axes[len(at)])
    return sum(others, first)


def _exact_scales(x: Tensor, scales: Any, whole: Callable[[list[int]], tuple[int, ...]]) -> Any:
    """Where a scale gives one of the `whole` multiples of a size, the kernels take that instead."""
    if scales is None or not all(isinstance(n, int) for n in x.shape[2:]):
        return scales
    new = [int(n * scale) for n, scale in zip(x.shape[2:], scales, strict=True)]
    return [
        next((float(factor) for factor in whole(new) if n * factor == m), scale)
        for n, m, scale in zip(x.shape[2:], new, scales, strict=True)
    ]


@decomposes(aten.upsample_nearest2d.vec)
def _nearest(x: Tensor, size: Any, scales: Any) -> Tensor:
    scales = _exact_scales(x, scales, lambda new: (1, 2) if sum(new) <= _SMALL_IMAGE else ())
    return decomposition_table[aten.upsample_nearest2d.vec](x, size, scales)


@decomposes(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)
def _linear(x: Tensor, size: Any, align_corners: bool, scales: Any) -> Tensor:
    """PyTorch's takes a + (b − a)·t, which is NaN beside an infinity."""
    scales, old = _exact_scales(x, scales, lambda _: (1,)), x.shape[2:]
    if not x.is_floating_point():
        return decomposition_table[aten.upsample_bilinear2d.vec](x, size, align_corners, scales)
    size = size or [
        n * int(scale) if scale % 1 == 0 else torch.sym_int(n * scale)
        for n, scale in zip(old, scales, strict=True)
    ]
    if all(map(statically_known_true, map(operator.eq, old, size))):
        return x.clone()
    dtype, taps = torch.promote_types(x.dtype, torch.float32), []
    for axis, (extent, count) in enumerate(zip(old, size, strict=True)):
        places = torch.arange(count).to(dtype).view(-1, *[1] * (len(old) - 1 - axis))
        if align_corners:
            centres = places * ((extent - 1.0) / (count - 1.0) if count > 1 else 0)
        else:
            step = 1.0 / scales[axis] if scales else extent / count
            centres = ((places + 0.5) * step - 0.5).clamp(min=0.0)
        before = centres.long()
        share = (centres - before).clamp(0.0, 1.0)
        is_kept = statically_known_true(extent == count)
        after = before if is_kept else (before + 1).clamp(max=extent - 1)
        taps.append([(before, 1 - share), (after, share)])

    result = _blended(lambda *at: widened(aten._unsafe_index(x, [None, None, *at])), taps)
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


@decomposes(aten.grid_sampler_2d.default)
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """PyTorch's reads the first pixel, with a weight of 0, for each place outside the image."""
    batch, channels, height, width = x.shape

    def bounded(place: Tensor, extent: Any) -> Tensor:
        if padding == _REFLECTION:
            low, period = (
                (0, torch.sym_max(2 * extent - 2, 1)) if align_corners else (-0.5, 2 * extent)
            )
            turn = (place - low).abs().fmod(period)
            place = torch.minimum(turn, period - turn) + low
        return (
            place if padding == _ZEROS else torch.where(place > 0, place, 0).clamp(max=extent - 1)
        )

    def taps(coordinate: Tensor, extent: Any) -> Taps:
        span = extent - 1 if align_corners else extent
        centre = (widened(coordinate)[:, None] + 1) * span / 2 - (0 if align_corners else 0.5)
        if mode == _NEAREST:
            return [(bounded(centre, extent).round(), 1)]
        centre = bounded(centre, extent) if mode == _BILINEAR else centre
        share = centre - (before := centre.floor())
        if mode == _BILINEAR:
            return [(before, 1 - share), (before + 1, share)]
        near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (share, 1 - share)]
        far = [(((d - 5) * d + 8) * d - 4) * _CUBIC for d in (1 + share, 2 - share)]
        return [(bounded(before + k, extent), w) for k, w in enumerate([far[0], *near, far[1]], -1)]

    def read(row: Tensor, column: Tensor) -> Tensor:
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        image = torch.arange(batch).view(-1, 1, 1, 1), torch.arange(channels).view(1, -1, 1, 1)
        pixel = (torch.where(is_inside, place, 0).long() for place in (row, column))
        return torch.where(is_inside, widened(aten._unsafe_index(x, [*image, *pixel])), 0)

    return _blended(read, [taps(grid[..., 1], height), taps(grid[..., 0], width)]).to(x.dtype)
