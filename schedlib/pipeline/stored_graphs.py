"""Keeping a model's chosen graph in the cache, with derivations in place of its weights.

Passes look at the values of constants, so a graph is found only for the very same weights.
"""

import zlib
from functools import partial
from typing import Any

import msgspec
import tvm_ffi
from tvm import ir, relax

from schedlib.analysis.ir import find
from schedlib.base.options import Options
from schedlib.base.tensors import memory_of
from schedlib.building import cache
from schedlib.building.once import Job, keep, recall
from schedlib.graph.derivations import Recording, recording, with_weights
from schedlib.pipeline.forms import Forms


class _Stored(msgspec.Struct):
    blank: ir.IRModule
    steps: tvm_ffi.Array


def chosen_graph(mod: ir.IRModule, forms: Forms, options: Options) -> ir.IRModule:
    """What `forms` chooses, when only `options` and the model decide that."""
    graphs = [func for func in mod.functions.values() if isinstance(func, relax.Function)]
    attributes = [mod.attrs, *(func.attrs for func in graphs)]
    if not graphs or not cache.in_use.get() or _holds_data(attributes):
        return forms.choose_graph(mod)
    notes = Recording(mod)
    sums = [zlib.crc32(memory_of(weight)) for weight in notes.weights]
    # The manifest gives these names, which a comparison of structure does not see.
    names = [[v.name for v in find([f.params, [p.ty for p in f.params]], ir.Var)] for f in graphs]
    job = Job(
        notes.without_weights(mod),
        f"graph {options} {names} {sums}",
        partial(forms.choose_graph, mod),
    )
    if stored := recall(job, _Stored):
        return with_weights(stored.blank, stored.steps, notes.weights)
    with recording(notes):
        chosen = job.make()
    if not forms.warnings and (blank := notes.without_weights(chosen)) is not None:
        keep(job, _Stored(blank, tvm_ffi.convert(notes.steps)))
    return chosen


def _holds_data(value: Any) -> bool:
    """As the attributes may that hold a model's parameters, or code from elsewhere."""
    if isinstance(value, ir.DictAttrs | tvm_ffi.Map):
        return any(_holds_data(entry) for _, entry in value.items())
    if isinstance(value, list | tvm_ffi.Array):
        return any(map(_holds_data, value))
    return isinstance(value, tvm_ffi.Tensor | tvm_ffi.Module)
