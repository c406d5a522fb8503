"""The report on a quantized module: how much does it lose, and in which layers?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from tvm import ir

from schedlib.base.errors import SchedlibError
from schedlib.base.text import format_table
from schedlib.quantization.batches import checked_batches
from schedlib.quantization.probe import results

_ATTRIBUTE = "schedlib.quantized_layers"
_SUGGESTED = 3


@dataclass(frozen=True)
class Layer:
    """Signal-to-noise ratios are in decibels. Only static mode knows the input's."""

    name: str  # as `skip` takes it: the model's own, or else such as "conv 3"
    input_scale: float | None
    input_snr: float | None
    weight_scale: float  # the largest, if it has several
    weight_snr: float


class Layers(list[Layer]):
    error: float | None = None  # of the outputs, relative to the original's, in the 2-norm

    def worst_first(self) -> list[str]:
        """The names, by the noise that each layer's input and weights add together."""

        def noise(layer: Layer) -> float:
            ratios = layer.input_snr, layer.weight_snr
            return sum(10 ** (-snr / 10) for snr in ratios if snr is not None)

        return [layer.name for layer in sorted(self, key=noise, reverse=True)]

    def __repr__(self) -> str:
        rows = [
            [
                layer.name,
                "-" if layer.input_scale is None else f"{layer.input_scale:.3g}",
                "-" if layer.input_snr is None else f"{layer.input_snr:.1f} dB",
                f"{layer.weight_scale:.3g}",
                f"{layer.weight_snr:.1f} dB",
            ]
            for layer in self
        ]
        header = ["layer", "input scale", "input SNR", "weight scale", "weight SNR"]
        lines = [format_table(header, rows)]
        if len(self) > 1:
            lines.append(f"To lose less, skip these first: {self.worst_first()[:_SUGGESTED]}")
        if self.error is not None:
            lines.append(f"Error of the outputs: {self.error:.2%}")
        return "\n".join(lines)


def report(
    mod: ir.IRModule, original: ir.IRModule | None = None, data: Iterable[Any] | None = None
) -> Layers:
    """Each quantized layer's scales and signal-to-noise ratios. It prints as a table.

    With the `original` module and batches of `data`, both are run, to give the outputs' `error`.
    """
    if not isinstance(mod, ir.IRModule) or _ATTRIBUTE not in mod.attrs:
        raise SchedlibError("This module has not been calibrated. Give the result of quantize.")
    if (original is None) != (data is None):
        raise SchedlibError("To measure the error, report needs both original and data.")
    layers = Layers(msgspec.json.decode(str(mod.attrs[_ATTRIBUTE]), type=list[Layer]))
    if original is not None:
        layers.error = _error(mod, original, list(checked_batches(data, mod["main"])))
    return layers


def with_layers(mod: ir.IRModule, layers: Sequence[Layer]) -> ir.IRModule:
    return mod.with_attr(_ATTRIBUTE, msgspec.json.encode(layers).decode())


def _error(mod: ir.IRModule, original: ir.IRModule, batches: list[list[np.ndarray]]) -> float:
    signal = noise = 0.0
    for outputs in zip(results(mod, batches), results(original, batches), strict=True):
        for got, wanted in zip(*outputs, strict=True):
            signal += np.square(np.asarray(wanted, "float64")).sum()
            noise += np.square(np.asarray(got, "float64") - np.asarray(wanted, "float64")).sum()
    return float(np.sqrt(noise / (signal or 1)))
