"""Which converter takes each operator: ours, else TVM's, else the function body in its schema.

A converter returns its output, a list of outputs, or None to leave the node to its function body.
Wherever TVM's converter is right, ours hands over to it, since work dirs know its functions.
"""

from importlib import import_module
from pkgutil import iter_modules

import onnx

from schedlib.frontends.emitter import Converter
from schedlib.frontends.onnx.graphs import domain_of
from schedlib.frontends.onnx.node import STOCK, Node, converts, microsoft

for _file in iter_modules(__path__):  # Each adds to the tables.
    import_module(f"{__name__}.{_file.name}")

_NOT_STANDARD = """AllClassNMS Attention BiasGelu EmbedLayerNormalization FastGelu MatMulInteger16
    SkipLayerNormalization""".split()  # noqa: SIM905
_TVMS: dict[str, Converter] = {name: Node.stock for name in STOCK if name not in _NOT_STANDARD}
_DOMAINS: dict[str, dict[str, Converter]] = {"": _TVMS | converts, "com.microsoft": microsoft}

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
