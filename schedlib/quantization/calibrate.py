"""Setting the scale of every simulated quantize."""

from collections import defaultdict
from typing import Any

import numpy as np
from tvm import ir

from schedlib.base.errors import SchedlibError
from schedlib.graph.rewriter import Graph, as_constant, constant, rewrite_graph, with_arguments
from schedlib.quantization.config import QConfig
from schedlib.quantization.histogram import Histogram, decibels
from schedlib.quantization.layers import Layer, with_layers
from schedlib.quantization.probe import Watch, watched
from schedlib.quantization.simulated import Site, along, site_of

# A channel of near-zero weights gets no finer a scale than this share of the coarsest.
_FINEST_CHANNEL = 2.0**-10


def calibrate(mod: ir.IRModule, calibration: Any, config: QConfig) -> ir.IRModule:
    mode = config.calibrate_mode
    if mode == "auto":
        mode = "global_scale" if calibration is None else "percentile"
    if calibration is None and mode != "global_scale":
        raise SchedlibError(f"calibrate_mode {mode!r} needs calibration data.")
    histograms = {} if calibration is None else _observe(mod, calibration)
    inputs: dict[int | None, tuple[float, float | None]] = {}
    layers = []

    def set_scale(graph: Graph, call: Any) -> ir.Expr | None:
        if (site := site_of(graph, call)) is None:
            return None
        value = call.args[1].fields[0]
        if (weights := constant(value)) is not None and site.kind == "weight":
            scale = _weight_scale(weights, site, config)
            steps = along(scale, site.axis, weights.ndim)
            error = np.asarray(site.steps(weights, steps) * steps - weights, "float64")
            noise = decibels(np.sum(np.asarray(weights, "float64") ** 2), np.sum(error**2))
            layers.append(Layer(site.layer, *inputs[site.fed_by], float(scale.max()), noise))
        else:
            seen = histograms.get(site.index)
            scale = np.asarray(_input_scale(seen, site, mode, config))
            snr = seen.signal_to_noise(float(scale), site.high) if seen else None
            inputs[site.index] = float(scale), snr
        operands = ir.Tuple([value, as_constant(scale.astype(str(value.ty.dtype)))])
        return with_arguments(call, [call.args[0], operands, *call.args[2:]])

    return with_layers(rewrite_graph(mod, set_scale), layers)


def _weight_scale(weights: np.ndarray, site: Site, config: QConfig) -> np.ndarray:
    if not np.isfinite(weights).all():
        raise SchedlibError(f"The weights of {site.layer} hold NaN or infinity.")
    others = tuple(d for d in range(weights.ndim) if d != site.axis)
    largest = np.abs(np.asarray(weights, "float32")).max(others)
    scale = np.maximum(largest, (largest.max() or 1) * _FINEST_CHANNEL) / site.high
    return np.asarray(2 ** np.ceil(np.log2(scale)) if config.weight_scale == "power2" else scale)


def _input_scale(seen: Histogram | None, site: Site, mode: str, config: QConfig) -> float:
    if seen is None or mode == "global_scale" or seen.largest == 0:
        return config.global_scale / (site.high + 1)
    if mode == "kl_divergence":
        return seen.least_divergent(site.high + 1) / site.high
    return (seen.largest if mode == "max" else seen.percentile(config.percentile)) / site.high


def _observe(mod: ir.IRModule, calibration: Any) -> dict[int, Histogram]:
    """Run the model without its simulated quantizes, and record what reaches each."""

    def bypass(graph: Graph, call: Any, watch: Watch) -> ir.Expr | None:
        if (site := site_of(graph, call)) is None:
            return None
        value = call.args[1].fields[0]
        if site.kind != "weight":
            watch(site.index, value)
        return value

    histograms: dict[int, Histogram] = defaultdict(Histogram)
    for tensors in watched(mod, bypass, calibration):
        for index, values in tensors.items():
            histograms[index].add(values)
    return histograms
