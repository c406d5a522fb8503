"""Resize and Upsample."""

from typing import Any

from schedlib.base.errors import SchedlibError
from schedlib.frontends.extents import is_fixed
from schedlib.frontends.onnx.node import Node, converts
from schedlib.frontends.operators.resize import Filter, Stretch, resized, scaled

_TRANSFORMS = """half_pixel pytorch_half_pixel align_corners asymmetric half_pixel_symmetric
    tf_half_pixel_for_nn tf_crop_and_resize""".split()  # noqa: SIM905
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@converts("Resize")
def _resize(node: Node) -> Any:
    if node.opset < 11:
        return _upsample(node)
    method = Filter(
        node.choice("mode", "nearest", "linear", "cubic"),
        node.choice("coordinate_transformation_mode", *_TRANSFORMS),
        node.choice("nearest_mode", *_ROUNDINGS),
        node.get("antialias", 0),
        node.get("cubic_coeff_a", -0.75),
        node.get("exclude_outside", 0),
        node.get("extrapolation_value", 0.0),
    )
    old = node.shape()
    axes = [node.axis(axis) for axis in node.get("axes", range(len(old)))]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if scales := node.fixed("scales", 2):
        stretches = [scaled(node, d, old[d], scale) for d, scale in zip(axes, scales, strict=True)]
    else:
        sizes = node.sizes("sizes", 3)
        sizes = node.extents.named(sizes) if node.is_from_data(3) else sizes
        stretches = [Stretch(*pair, None) for pair in zip(axes, sizes, strict=True)]
        if policy != "stretch":
            if not is_fixed(sizes, [old[axis] for axis in axes]):
                raise SchedlibError("keep_aspect_ratio_policy needs sizes that are constant")
            scale = (min if policy == "not_larger" else max)(
                s.size / old[s.axis] for s in stretches
            )
            stretches = [Stretch(axis, int(old[axis] * scale + 0.5), scale) for axis in axes]
    if method.transform == "tf_crop_and_resize" and (roi := node.fixed("roi", 1)):
        regions = zip(stretches, roi[: len(axes)], roi[len(axes) :], strict=True)
        stretches = [Stretch(s.axis, s.size, s.scale, (start, end)) for s, start, end in regions]
    return resized(node, node[0], method, stretches)


@converts("Upsample")
def _upsample(node: Node) -> Any:
    mode = node.choice("mode", "nearest", "linear", "bilinear").removeprefix("bi")
    scales = node.fixed("scales", 1)
    if mode == "nearest" and min(scales) < 1 < max(scales):
        raise SchedlibError("before opset 11, it must not both shrink and stretch")
    method = Filter(mode, rounding="ceil" if min(scales) < 1 else "floor", is_legacy=True)
    stretches = [scaled(node, d, node.shape()[d], scale) for d, scale in enumerate(scales)]
    return resized(node, node[0], method, stretches)
