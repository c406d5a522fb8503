"""TVM's tensors as NumPy's arrays and back, with no copy to spare. Weights can take gigabytes."""

import math
from collections.abc import Sequence
from types import SimpleNamespace

import ml_dtypes  # noqa: F401 - It teaches NumPy the names of the narrow types.
import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Tensor

from schedlib.base import ffi

ALIGNMENT = 64  # Kernels load their arguments with instructions that need it.
_SMALL = 2**12  # in bytes
_ROWS = 64


def size_in_bytes(shape: Sequence[int], dtype: str) -> int:
    element = tvm.DataType(dtype)
    return -(-math.prod(shape) * element.bits * element.lanes // 8)


def zeros(shape: Sequence[int], dtype: str) -> Tensor:
    """In NumPy's memory, which the system clears as it is touched, and in huge pages."""
    size = size_in_bytes(shape, dtype)
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % ALIGNMENT :]
    return ffi.view(tvm_ffi.from_dlpack(aligned), tuple(shape), dtype)


def tensor_of(array: np.ndarray) -> Tensor:
    """One copy of it, whatever its strides."""
    if array.nbytes < _SMALL or not _has_whole_bytes(str(array.dtype)):
        return tvm.runtime.tensor(array.copy(order="C"))
    tensor = zeros(array.shape, str(array.dtype))
    copy, length = _view(tensor, is_read_only=False), array.shape[-1]
    # Across a transpose, only a few rows of the source at a time stay in the cache.
    step = _ROWS if abs(array.strides[-1]) > ALIGNMENT else length
    for start in range(0, length, step):
        copy[..., start : start + step] = array[..., start : start + step]
    return tensor


def array_of(tensor: Tensor) -> np.ndarray:
    """To be read only. If NumPy can address its elements, it is the tensor's own memory."""
    if tensor.device == tvm.cpu() and tensor.numel() and _has_whole_bytes(str(tensor.dtype)):
        return _view(tensor, is_read_only=True)
    return tensor.numpy()


def memory_of(tensor: Tensor) -> np.ndarray:
    """The memory of a compact tensor."""
    return array_of(ffi.view(tensor, (size_in_bytes(tensor.shape, tensor.dtype),), "uint8"))


def _has_whole_bytes(dtype: str) -> bool:
    element = tvm.DataType(dtype)
    return element.bits % 8 == 0 and element.lanes == 1


def _view(tensor: Tensor, is_read_only: bool) -> np.ndarray:
    """DLPack would refuse the types that only ml_dtypes knows."""
    dtype = np.dtype(str(tensor.dtype))
    interface = {
        "version": 3,
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.strides),
        "typestr": f"V{dtype.itemsize}",
        "data": (tensor.data_ptr(), is_read_only),
    }
    return np.asarray(SimpleNamespace(owner=tensor, __array_interface__=interface)).view(dtype)
