"""Resizing: by TVM's operator where that is right, or else one axis at a time."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tvm import relax, te, tirx, topi

from schedlib.base.errors import SchedlibError
from schedlib.frontends.emitter import Emitter, dims, replaced, type_of
from schedlib.frontends.extents import Extent, expression, is_fixed

_IN_TVM = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


@dataclass(frozen=True)
class Stretch:
    axis: int
    size: Extent
    scale: float | None  # None if it is the ratio of the sizes
    region: tuple[float, float] = (0, 1)


@dataclass(frozen=True)
class Filter:
    mode: str
    transform: str = "asymmetric"
    rounding: str = "floor"
    antialias: bool = False
    cubic: float = -0.75
    excludes_outside: bool = False
    extrapolation: float = 0
    skips_zeros: bool = False  # so that an infinity stays within the filter's reach
    is_legacy: bool = False  # Before ONNX's opset 11, only images are left to TVM.
    real: str = "float32"  # of places and weights

    def centre(self, stretch: Stretch, place: Any, old: Any, new: Any) -> Any:
        """Where an output lies in the input. As in ONNX Runtime, float32 decides the ties."""
        x, old, new = (value.astype(self.real) for value in (place, old, new))
        scale = self.ratio(stretch, old, new)
        if self.transform == "asymmetric":
            return x / scale
        if self.transform == "tf_half_pixel_for_nn":
            return (x + 0.5) / scale
        if self.transform == "align_corners":
            return x * (old - 1) / tirx.max(new - 1, self.number(1))
        if self.transform == "tf_crop_and_resize":
            start, end = map(self.number, stretch.region)
            spread = start * (old - 1) + x * (end - start) * (old - 1) / tirx.max(
                new - 1, self.number(1)
            )
            return tirx.Select(new > 1, spread, (start + end) * (old - 1) * 0.5)
        centre = (x + 0.5) / scale - 0.5
        if self.transform == "half_pixel_symmetric":
            return centre + (old - new / scale) * 0.5
        return (
            centre
            if self.transform == "half_pixel"
            else tirx.Select(new > 1, centre, self.number(0))
        )

    def nearest(self, centre: Any) -> Any:
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.rounding, 0.0)
        is_up = self.rounding in ("ceil", "round_prefer_floor")
        return (tirx.ceil if is_up else tirx.floor)(centre + shift).astype("int64")

    def weight(self, distance: Any) -> Any:
        d, a = tirx.abs(distance), self.cubic
        if self.mode == "linear":
            return tirx.max(1 - d, self.number(0))
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return tirx.Select(d <= 1, near, tirx.Select(d < 2, far, self.number(0)))

    def number(self, value: float) -> Any:
        return tirx.const(value, self.real)

    def ratio(self, stretch: Stretch, old: Any, new: Any) -> Any:
        if stretch.scale:
            return self.number(stretch.scale)
        return new.astype(self.real) / old.astype(self.real)


def scaled(emit: Emitter, axis: int, extent: Extent, scale: float) -> Stretch:
    if scale <= 0:
        raise SchedlibError(f"its scales must be positive, not {scale}")
    if scale % 1 == 0:
        return Stretch(axis, emit.extents.simplify(extent * int(scale)), None)
    if isinstance(extent, int):
        size = int(tirx.const(extent * scale, "float32").value)
        return Stretch(axis, size, None if math.isclose(size, extent * scale) else scale)
    ratio = Fraction(scale).limit_denominator(1000)
    return Stretch(axis, extent * ratio.numerator // ratio.denominator, scale)


def resized(emit: Emitter, x: Any, method: Filter, stretches: list[Stretch]) -> Any:
    old = dims(x)
    stretches = [
        s
        for s in stretches
        if s.scale or s.region != (0, 1) or not emit.extents.equal(s.size, old[s.axis])
    ]
    if (by_tvm := _by_tvm(emit, x, method, stretches)) is not None:
        return by_tvm
    return filtered(emit, x, method, stretches)


def filtered(emit: Emitter, x: Any, method: Filter, stretches: list[Stretch]) -> Any:
    """One axis at a time."""
    old, result = dims(x), x
    if method.mode != "nearest" and "float" not in type_of(x):
        raise SchedlibError(f"{method.mode} resizing takes floats, not {type_of(x)}")
    for stretch in stretches:
        result = (_picked if method.mode == "nearest" else _blended)(emit, method, stretch, result)
    for stretch in stretches if method.transform == "tf_crop_and_resize" else []:
        result = _extrapolated(emit, method, stretch, result, old[stretch.axis])
    return result


def _by_tvm(emit: Emitter, x: Any, method: Filter, stretches: list[Stretch]) -> Any:
    """It takes the scale from the sizes, and has no filter against aliasing."""
    old = dims(x)
    sizes = [next((s.size for s in stretches if s.axis == d), e) for d, e in enumerate(old)]
    heeds_scale = method.transform != "align_corners"
    is_filtered = method.antialias and not all(map(emit.extents.at_most, old, sizes))
    if any(s.axis < 2 or (s.scale and heeds_scale) for s in stretches) or is_filtered:
        return None
    if not heeds_scale and not all(emit.extents.at_most(2, size) for size in sizes[2:]):
        return None  # It would divide by zero.
    if method.transform not in _IN_TVM or "float" not in type_of(x):
        return None
    rounds = method.mode == "nearest" and method.rounding.startswith("round")
    if rounds and any(_may_miss_a_tie(emit, method, old[s.axis], s.size) for s in stretches):
        return None
    mode = method.mode.replace("nearest", "nearest_neighbor")
    settings = mode, method.transform, method.rounding, method.cubic, method.excludes_outside
    if len(old) != 4 and (len(old) not in (3, 5) or method.is_legacy or not is_fixed(sizes)):
        return None
    layout = "NC" + "DHW"[5 - len(old) :]
    if len(old) == 3:  # Relax has no operator for it.
        return emit.builder.emit_te(topi.image.resize1d, x, [0.0] * 2, sizes[2:], layout, *settings)
    resize = relax.op.image.resize2d if len(old) == 4 else relax.op.image.resize3d
    return resize(x, relax.ShapeExpr(sizes[2:]), None, layout, *settings)


def _may_miss_a_tie(emit: Emitter, method: Filter, old: Extent, new: Extent) -> bool:
    """TVM multiplies by a rounded ratio, which can move an output that lies between two inputs."""
    if not is_fixed([old, new]):
        return not any(emit.extents.equal(old * 2**n, new) for n in range(1, 6))
    ratio = (
        Fraction(old - 1, new - 1) if method.transform == "align_corners" else Fraction(old, new)
    )
    half = Fraction(1, 2) if "half_pixel" in method.transform else 0
    has_tie = any(((place + half) * ratio - half).denominator == 2 for place in range(new))
    return has_tie and ratio.denominator.bit_count() > 1


def _along(emit: Emitter, stretch: Stretch, data: Any, element: Any, *operands: Any) -> Any:
    """`element` takes the place on the axis, a reader that clamps to it, and the operands."""
    axis = stretch.axis

    def at(index: list[Any], x: Any, *others: Any) -> Any:
        def read(place: Any) -> Any:
            place = tirx.max(tirx.min(place, x.shape[axis] - 1), expression(0))
            return x(*replaced(index, axis, place))

        return element(index[axis], read, *others)

    return emit.compute(replaced(dims(data), axis, stretch.size), at, data, *operands)


def _picked(emit: Emitter, method: Filter, stretch: Stretch, data: Any) -> Any:
    def element(place: Any, read: Any, sizes: list[Any]) -> Any:
        return read(method.nearest(method.centre(stretch, place, *sizes)))

    return _along(emit, stretch, data, element, [dims(data)[stretch.axis], stretch.size])


def _blended(emit: Emitter, method: Filter, stretch: Stretch, data: Any) -> Any:
    """Against aliasing, the filter widens as much as the image shrinks."""
    sizes, reach = [dims(data)[stretch.axis], stretch.size], 1 if method.mode == "linear" else 2
    if method.antialias:
        shrinking = (
            math.ceil(1 / stretch.scale) if stretch.scale else (sizes[0] - 1) // sizes[1] + 1
        )
        reach = emit.extents.simplify(reach * shrinking)

    def first_tap(index: list[Any], sizes: list[Any], reach: list[Any]) -> Any:
        return tirx.floor(method.centre(stretch, index[0], *sizes)).astype("int64") + 1 - reach[0]

    def weight(index: list[Any], first: Any, sizes: list[Any]) -> Any:
        place, centre = first(index[0]) + index[1], method.centre(stretch, index[0], *sizes)
        zoom = (
            tirx.min(method.ratio(stretch, *sizes), method.number(1))
            if method.antialias
            else method.number(1)
        )
        value = method.weight((place.astype(method.real) - centre) * zoom)
        counts = tirx.all(place >= 0, place < sizes[0])
        return tirx.Select(counts, value, method.number(0)) if method.excludes_outside else value

    def element(place: Any, read: Any, first: Any, weights: Any) -> Any:
        tap = te.reduce_axis((0, weights.shape[1]), "tap")
        term = read(first(place) + tap) * (weight := weights(place, tap))
        return te.sum(tirx.Select(weight == 0, weight, term) if method.skips_zeros else term, tap)

    first = emit.compute([stretch.size], first_tap, sizes, [reach])
    weights = emit.compute([stretch.size, 2 * reach], weight, first, sizes)
    weights = relax.op.astype(weights / relax.op.sum(weights, 1, keepdims=True), type_of(data))
    return _along(emit, stretch, data, element, first, weights)


def _extrapolated(
    emit: Emitter, method: Filter, stretch: Stretch, data: Any, extent: Extent
) -> Any:
    def element(place: Any, read: Any, sizes: list[Any]) -> Any:
        centre = method.centre(stretch, place, *sizes)
        is_inside = tirx.all(centre >= 0, centre <= (sizes[0] - 1).astype("float32"))
        return tirx.Select(
            is_inside, read(place), method.number(method.extrapolation).astype(type_of(data))
        )

    return _along(emit, stretch, data, element, [extent, stretch.size])
