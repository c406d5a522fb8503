"""Tensor intrinsics as data, each registered when it is first needed.

Traces name them, so a name must keep its meaning in every later release.
"""

from tvm.s_tir import TensorIntrin

from schedlib.intrinsics import cuda, retired

# Each makes a (description, implementation) when it is called.
_DEFINITIONS = cuda.definitions() | retired.definitions()


def register_intrinsics() -> None:
    """Register all of schedlib's intrinsics, so that stock TVM can open tensorized records."""
    for name in _DEFINITIONS:
        require(name)


def require(name: str) -> str:
    """Register an intrinsic if it is one of ours, and return its name."""
    if name in _DEFINITIONS and TensorIntrin.get(name, allow_missing=True) is None:
        TensorIntrin.register(name, *_DEFINITIONS[name]())
    return name
