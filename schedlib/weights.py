"""What `compile` does to constant weights ahead of time: Winograd's transform, and packing."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import tvm
from tvm import ir, tirx
from tvm.target import Target

from schedlib.finishing.constants import hoist_packing
from schedlib.graph.call_sites import constant_parameters, convert_constants
from schedlib.graph.winograd import find_convolution, transform_weights, winograd_form
from schedlib.rules.cpu.winograd import winograd_pays
from schedlib.target import cpu_of, is_cpu


@dataclass(frozen=True)
class WinogradForm:
    func: tirx.PrimFunc
    weights: int  # the position of the parameter that it takes transformed


def winograd_forms(
    mod: ir.IRModule, functions: Mapping[str, tirx.PrimFunc], target: Target
) -> dict[str, WinogradForm]:
    """Those of a module's `functions` that should be faster in Winograd's form."""
    forms, constants = {}, constant_parameters(mod)
    for name, func in functions.items():
        if is_cpu(target) and (conv := find_convolution(func, constants[name])):
            pixels = prod(map(int, conv.output.ty.shape[:-1]))
            if winograd_pays(cpu_of(target), pixels, conv.tiles, *conv.channels):
                position = [conv.weights.same_as(param) for param in func.params].index(True)
                forms[name] = WinogradForm(winograd_form(conv), position)
    return forms


def transform_constants(mod: ir.IRModule, forms: Mapping[str, WinogradForm]) -> ir.IRModule:
    """A module that calls these forms, on transformed weights."""

    def transformed(name: str, position: int, value: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
        is_weights = position == forms[name].weights
        return tvm.runtime.tensor(transform_weights(value.numpy())) if is_weights else value

    return convert_constants(mod, {name: form.func for name, form in forms.items()}, transformed)


def pack_constants(
    mod: ir.IRModule, scheduled: Mapping[str, tirx.PrimFunc]
) -> tuple[ir.IRModule, dict[str, tirx.PrimFunc]]:
    """A module whose calls pass packed constants, and the functions that now take those."""
    constants = constant_parameters(mod)
    hoisted = {name: hoist_packing(func, constants[name]) for name, func in scheduled.items()}
    functions = {name: entry.func for name, entry in hoisted.items()}
    places = [(name, position) for name, entry in hoisted.items() for position in entry.packers]
    if not places:
        return mod, functions
    symbols = {place: f"pack_{index}" for index, place in enumerate(places)}
    packers = {
        symbol: hoisted[name].packers[position].with_attr("global_symbol", symbol)
        for (name, position), symbol in symbols.items()
    }
    # Each runs once, so the time to optimize it would never be won back.
    library = tvm.compile(ir.IRModule(packers), Target({"kind": "llvm", "opt-level": 1}))

    def packed(name: str, position: int, value: tvm.runtime.Tensor) -> tvm.runtime.Tensor:
        if (name, position) not in symbols:
            return value
        result = tvm.runtime.tensor(np.zeros(*hoisted[name].packed_type(position)))
        library[symbols[name, position]](value, result)
        return result

    return convert_constants(mod, {name: functions[name] for name, _ in places}, packed), functions
