"""Hand-written TIR schedules for Apache TVM that apply at once, tune and reload."""

from schedlib.base import environment as _environment  # noqa: F401 - It must run before TVM loads.

# isort: split
from schedlib import ops, quantization
from schedlib.api import (
    apply_schedule,
    builder,
    compile,
    load_tuning,
    prepare,
    profile,
    runner,
    space,
    tune,
    verify,
    with_fixed_cache,
)
from schedlib.base.errors import DoesNotFit, SchedlibError, SchedlibWarning
from schedlib.frontends.onnx import from_onnx
from schedlib.frontends.torch import from_torch
from schedlib.intrinsics import register_intrinsics
from schedlib.pipeline.report import Report, explain
from schedlib.profiling.results import Profile
from schedlib.quantization import QConfig, quantize
from schedlib.rules.registry import register_schedule
from schedlib.rules.rest import schedule_rest
from schedlib.runtime.model import Model, load
from schedlib.schedules.knobs import Knobs
from schedlib.target.resolve import resolve_target

__version__ = "0.1.0"
__all__ = [
    "DoesNotFit",
    "Knobs",
    "Model",
    "Profile",
    "QConfig",
    "Report",
    "SchedlibError",
    "SchedlibWarning",
    "apply_schedule",
    "builder",
    "compile",
    "explain",
    "from_onnx",
    "from_torch",
    "load",
    "load_tuning",
    "ops",
    "prepare",
    "profile",
    "quantization",
    "quantize",
    "register_intrinsics",
    "register_schedule",
    "resolve_target",
    "runner",
    "schedule_rest",
    "space",
    "tune",
    "verify",
    "with_fixed_cache",
]
