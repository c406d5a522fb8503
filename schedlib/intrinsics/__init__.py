"""Tensor intrinsics as data, each registered when it is first needed.

Traces name them, so a name must keep its meaning in every later release.
"""

from collections.abc import Callable
from functools import cache

from tvm import tirx
from tvm.s_tir import TensorIntrin

Definition = Callable[[], tuple[tirx.PrimFunc, tirx.PrimFunc]]  # (description, implementation)


def register_intrinsics() -> None:
    """Register all of schedlib's intrinsics, so that stock TVM can open tensorized records."""
    for name in _definitions():
        require(name)


def require(name: str) -> str:
    """Register an intrinsic if it is one of ours, and return its name."""
    if name in _definitions() and TensorIntrin.get(name, allow_missing=True) is None:
        TensorIntrin.register(name, *_definitions()[name]())
    return name


@cache
def _definitions() -> dict[str, Definition]:
    from schedlib.intrinsics import cuda

    return {**cuda.definitions()}
