"""The object files that answer the bytecode's requests for weights, on TVM's runtime alone."""

from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm.runtime import Tensor
from tvm.target import Target

from schedlib.base.tensors import memory_of
from schedlib.pipeline.saving import elf
from schedlib.pipeline.saving.lookups import ALL_WEIGHTS, ONE_WEIGHT
from schedlib.target.objects import compile_llvm

# Arguments and results are two words: a type's number, and a value. 7 is a pointer to a DLTensor,
# which every kernel takes for a tensor. The first function's result is left as None.
_FUNCTIONS = f"""
define i32 @__tvm_ffi_{ALL_WEIGHTS}(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
  ret i32 0
}}
define i32 @__tvm_ffi_{ONE_WEIGHT}(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
  %second = getelementptr i64, ptr %arguments, i32 3
  %number = load i64, ptr %second
  %tensor = getelementptr %DLTensor, ptr @tensors, i64 %number
  %address = ptrtoint ptr %tensor to i64
  %value = getelementptr i64, ptr %result, i32 1
  store i64 7, ptr %result
  store i64 %address, ptr %value
  ret i32 0
}}
"""
# Data, device, rank, element type, shape, strides and offset.
_TENSOR = "%DLTensor = type {ptr, i32, i32, i32, i8, i8, i16, ptr, ptr, i64}"


def write_objects(weights: Sequence[Tensor], target: Target, folder: Path) -> list[Path]:
    named = {f"schedlib_weight_{number}": weight for number, weight in enumerate(weights)}
    table, data = folder / "weights_table.o", folder / "weights_data.o"
    table.write_bytes(code := compile_llvm(_source(named), target))
    elf.write_data(data, {name: memory_of(weight) for name, weight in named.items()}, like=code)
    return [table, data]


def _source(weights: dict[str, Tensor]) -> str:
    lines, entries = [_TENSOR], []
    for name, weight in weights.items():
        element, rank = tvm.DataType(weight.dtype), len(weight.shape)
        lines += [
            f"@{name} = external hidden global i8",
            _array(f"{name}.shape", "i64", weight.shape),
            _array(f"{name}.strides", "i64", weight.strides),
        ]
        entries.append(
            f"{{ptr @{name}, i32 1, i32 0, i32 {rank}, "
            f"i8 {element.type_code}, i8 {element.bits}, i16 {element.lanes}, "
            f"ptr @{name}.shape, ptr @{name}.strides, i64 0}}"
        )
    return "\n".join([*lines, _array("tensors", "%DLTensor", entries), _FUNCTIONS])


def _array(name: str, kind: str, values: Sequence[object]) -> str:
    listed = ", ".join(f"{kind} {value}" for value in values)
    return f"@{name} = private constant [{len(values)} x {kind}] [{listed}], align 8"
