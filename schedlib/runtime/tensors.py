"""From a caller's arrays to tensors that a kernel may be given, and back."""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Device, Tensor

from schedlib.base import ffi
from schedlib.base.errors import SchedlibError, summarize
from schedlib.base.tensors import ALIGNMENT, array_of
from schedlib.pipeline.manifest import TensorSpec

_REFUSALS = (BufferError, ValueError, TypeError, RuntimeError)
_empty, _copy = map(tvm.get_global_func, (ffi.EMPTY_TENSOR, ffi.COPY_TENSOR))


def as_tensor(value: Any, spec: TensorSpec, device: Device, alignment: int = ALIGNMENT) -> Tensor:
    """The same memory if it is compact, aligned and on the device; else a copy."""
    if hasattr(value, "resolve_neg"):  # PyTorch may keep a sign aside, which DLPack drops.
        value = value.resolve_neg()
    try:  # It is asked for no alignment, since an error from TVM costs as much as a small model.
        tensor = tvm_ffi.from_dlpack(value)
    except _REFUSALS:
        return tvm.runtime.tensor(_as_array(value, spec), device)
    if not tensor.numel():  # Kernels would refuse the strides that NumPy gives it.
        return _empty(tensor.shape, tensor.dtype, device, None)
    if not tensor.is_contiguous():
        return tvm.runtime.tensor(_as_array(value, spec), device)
    if tensor.data_ptr() % alignment == 0 and tensor.device == device:
        return tensor
    _copy(tensor, aligned := _empty(tensor.shape, tensor.dtype, device, None))
    return aligned


def as_array(tensor: Tensor, copy: bool) -> np.ndarray:
    if not copy:
        try:
            array = np.from_dlpack(tensor)
        except _REFUSALS:  # It is on a GPU, or of a type that only ml_dtypes knows.
            return tensor.numpy()
        if array.flags.writeable:
            return array
    return tensor.numpy()


def _as_array(value: Any, spec: TensorSpec) -> np.ndarray:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            array = _gathered(
                tvm_ffi.from_dlpack(value.detach() if hasattr(value, "detach") else value)
            )
        else:
            array = np.asarray(value)
    except _REFUSALS as error:
        raise SchedlibError(f"Cannot read input {spec.name!r}: {summarize(error)}") from error
    if isinstance(value, list | tuple | int | float) and spec.dtype:  # It has no type of its own.
        typed = array.astype(spec.dtype) if array.dtype.kind in "biuf" else array
        array = typed if "float" in spec.dtype or np.array_equal(typed, array) else array
    if array.dtype.name != (spec.dtype or array.dtype.name):
        found = array.dtype.name if array.dtype.kind not in "OUS" else type(value).__name__
        raise SchedlibError(f"Input {spec.name!r} must be an array of {spec.dtype}, not {found}.")
    return (
        array.astype(array.dtype.newbyteorder("="), copy=False)
        if not array.dtype.isnative
        else array
    )


def _gathered(tensor: Tensor) -> np.ndarray:
    """A view of any strided tensor in this machine's memory, even of a type that NumPy lacks."""
    if tensor.device != tvm.cpu():
        raise ValueError("on a device, it must be compact and aligned to 64 bytes.")
    return array_of(tensor)
