"""Building a finished module into a library that is safe to serve."""

from collections.abc import Mapping

import tvm
from tvm import ir, tirx

from schedlib.base.options import Options
from schedlib.base.terminal import without_idle_warnings
from schedlib.pipeline.index_checks import with_index_checks
from schedlib.pipeline.manifest import with_manifest
from schedlib.pipeline.modules import with_functions
from schedlib.target.build import build_module
from schedlib.target.resolve import is_cpu


def build_library(
    mod: ir.IRModule, originals: Mapping[str, tirx.PrimFunc], options: Options
) -> tvm.runtime.Executable:
    """`originals` are its functions as they were before their schedules."""
    if is_cpu(options.target):
        checked = {name: with_index_checks(mod[name], func) for name, func in originals.items()}
        mod = with_functions(mod, checked)
    with without_idle_warnings():
        return build_module(with_manifest(mod, options.target), options.target, options.vector_math)
