"""Which converter takes each operator: ours, else TVM's, else the function body in its schema.

A converter returns its output, a list of outputs, or None to leave the node to its function body.
Wherever TVM's converter is right, ours hands over to it, since work dirs know its functions.
"""

from collections.abc import Callable
from typing import Any

import onnx

from schedlib.frontends.onnx.graphs import domain_of
from schedlib.frontends.onnx.node import STOCK, Node
from schedlib.frontends.onnx.operators import (
    arithmetic,
    control,
    detection,
    fused,
    indexing,
    low_precision,
    quantized,
    recurrent,
    reductions,
    resize,
    shapes,
    types,
    windows,
)

Converter = Callable[[Node], Any]

_TABLES = (
    arithmetic,
    control,
    detection,
    indexing,
    quantized,
    recurrent,
    reductions,
    resize,
    shapes,
    types,
    windows,
)
_NOT_STANDARD = """AllClassNMS Attention BiasGelu EmbedLayerNormalization FastGelu MatMulInteger16
    SkipLayerNormalization""".split()  # noqa: SIM905
_STANDARD: dict[str, Converter] = {name: Node.stock for name in STOCK if name not in _NOT_STANDARD}
for _table in _TABLES:
    _STANDARD |= _table.CONVERTERS
# ONNX Runtime also takes this one in the standard's domain.
_STANDARD["SimplifiedLayerNormalization"] = fused.simplified_layer_norm
_MICROSOFT = {**fused.CONVERTERS, **low_precision.CONVERTERS}
_DOMAINS: dict[str, Any] = {"": _STANDARD, "com.microsoft": _MICROSOFT}

# Attributes that cannot change a result that is imported at all.
NO_EFFECT = {
    **{name: {"saturate", "round_mode"} for name in ("Cast", "CastLike")},  # float8 only
    "QuantizeLinear": {"saturate"},
    "Conv": {"kernel_shape"},  # The weights have it too.
    "Dropout": {"seed", "ratio"},
    "Gemm": {"broadcast"},
    "SequenceEmpty": {"dtype"},
    "Optional": {"type"},
}

# Operators whose one output may be a tuple of tensors.
SEQUENCES = frozenset(
    """Identity Optional OptionalGetElement SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SplitToSequence""".split()  # noqa: SIM905
)


def converter_for(node: onnx.NodeProto) -> Converter | None:
    return _DOMAINS.get(domain_of(node), {}).get(node.op_type)
