"""Constants, casts, and the element types that are taken."""

from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from schedlib.base.errors import SchedlibError
from schedlib.frontends.onnx.node import Node, converts

# TVM's float8 conversions are wrong at zero and NaN, and it has no arithmetic on 4-bit numbers.
_TAKEN = frozenset(
    """BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64
    BFLOAT16 FLOAT16 FLOAT DOUBLE""".split()  # noqa: SIM905
)
NARROW_INTEGERS = {onnx.TensorProto.INT4: "int8", onnx.TensorProto.UINT4: "uint8"}


def checked_type(code: int, subject: str = "it") -> str:
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    if names.get(code) not in _TAKEN:
        name = str(names.get(code, code)).lower()
        raise SchedlibError(f"{subject} uses the type {name}, which is not supported.")
    return str(onnx.helper.tensor_dtype_to_np_dtype(code))


@converts("Constant")
def _constant(node: Node) -> Any:
    if (tensor := node.get("value")) is not None:
        return node.number(onnx.numpy_helper.to_array(tensor), checked_type(tensor.data_type))
    for name in node.attributes:
        if name.startswith(("value_float", "value_int")):
            return node.number(node.get(name), "int64" if "int" in name else "float32")
    raise SchedlibError(f"{', '.join(node.attributes) or 'no value'} is not supported")


@converts("Cast")
def _cast(node: Node) -> Any:
    to = node.get("to")
    code = onnx.TensorProto.DataType.Value(to) if isinstance(to, str) else to
    checked_type(code)
    return node.stock(to=code)


@converts("CastLike")
def _cast_like(node: Node) -> Any:
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(node.dtype(1)))
    return node.apply("Cast", node.values[0], to=code)


@converts("BitCast")
def _bit_cast(node: Node) -> Any:
    dtype = checked_type(node.get("to"))
    if np.dtype(dtype).itemsize != np.dtype(node.dtype()).itemsize:
        raise SchedlibError(f"{node.dtype()} and {dtype} differ in width")
    if unfit := {"bool", "bfloat16"} & {dtype, node.dtype()}:
        raise SchedlibError(f"it does not take the type {min(unfit)}")
    return node.compute(node.shape(), lambda i, x: tirx.reinterpret(dtype, x(*i)), node[0])


@converts("EyeLike")
def _eye_like(node: Node) -> Any:
    dtype = checked_type(node.get("dtype")) if "dtype" in node.attributes else node.dtype()
    k = node.get("k", 0)
    if dtype == node.dtype():  # TVM's takes no notice of another.
        return relax.op.eye_like(node[0], k, dtype)
    return node.compute(node.shape(), lambda i: tirx.EQ(i[1], i[0] + k).astype(dtype))
