"""Quantizing a Relax module. Static mode is three passes, which can each be used alone."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tvm import ir, relax

from schedlib.base.errors import SchedlibError
from schedlib.base.terminal import without_idle_warnings
from schedlib.pipeline.modules import as_module
from schedlib.quantization import annotate, calibrate, realize
from schedlib.quantization.config import QConfig, given_or_current
from schedlib.quantization.layers import report
from schedlib.quantization.smoothing import smooth
from schedlib.quantization.uncalibrated import quantize_without_data

__all__ = ["Annotate", "Calibrate", "QConfig", "Realize", "quantize", "report"]


@without_idle_warnings()
def quantize(
    mod: ir.IRModule, calibration: Iterable[Any] | None = None, config: QConfig | None = None
) -> ir.IRModule:
    """A module whose `main` takes and returns the same floats, and computes in integers.

    `calibration` is an iterable of batches: an array, or a tuple or dict of them. Only static
    mode uses it.
    """
    config, mod = given_or_current(config), _checked(mod)
    if config.mode != "static":
        return quantize_without_data(mod, config)
    if config.smoothing is not None:
        if calibration is None:
            raise SchedlibError("smoothing needs calibration data.")
        calibration = list(calibration) if isinstance(calibration, Iterator) else calibration
        mod = smooth(mod, calibration, config.smoothing)
    mod = calibrate.calibrate(annotate.annotate(mod, config), calibration, config)
    return mod if config.do_simulation else realize.realize(mod, config)


def Annotate(config: QConfig | None = None) -> ir.transform.Pass:
    """Fold batch norms, and put a simulated quantize on each input, weight and activation."""
    return _as_pass("Annotate", annotate.annotate, config)


def Calibrate(
    calibration: Iterable[Any] | None = None, config: QConfig | None = None
) -> ir.transform.Pass:
    """Set the scales of an annotated module."""
    return _as_pass("Calibrate", lambda m, c: calibrate.calibrate(m, calibration, c), config)


def Realize(config: QConfig | None = None) -> ir.transform.Pass:
    """Rewrite an annotated module to integers."""
    return _as_pass("Realize", realize.realize, config)


def _as_pass(
    name: str, step: Callable[[ir.IRModule, QConfig], ir.IRModule], config: QConfig | None
) -> ir.transform.Pass:
    def run(mod: ir.IRModule, _: ir.transform.PassContext) -> ir.IRModule:
        settings = given_or_current(config)
        if settings.mode != "static" or settings.smoothing is not None:
            raise SchedlibError(f"{name} is for static mode without smoothing. Call quantize.")
        return step(_checked(mod), settings)

    return ir.transform.module_pass(run, opt_level=0, name=f"schedlib.{name}")


def _checked(mod: ir.IRModule) -> ir.IRModule:
    mod = as_module(mod)
    if "main" not in mod or not isinstance(mod["main"], relax.Function):
        raise SchedlibError("quantize needs a Relax module with a function named main.")
    return mod
