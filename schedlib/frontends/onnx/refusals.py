"""All that blocks a model, in one error."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import onnx
from tvm import relax

from schedlib.base.errors import SchedlibError
from schedlib.base.text import some_of
from schedlib.frontends.extents import Extents

_SHOWN = 3  # nodes that share one reason


class Refusals:
    def __init__(self, model: onnx.ModelProto, extents: Extents):
        self._model, self._extents = model, extents
        self.operators: set[str] = set()
        self._nodes: dict[tuple[str, str], list[str]] = {}
        self._may_need_sizes = False

    def __bool__(self) -> bool:
        return bool(self.operators or self._nodes)

    def add(self, node: onnx.NodeProto, reason: str, has_open_sizes: bool) -> None:
        label = node.name or next(filter(None, node.output))
        self._nodes.setdefault((node.op_type, reason), []).append(repr(label))
        self._may_need_sizes |= has_open_sizes

    def stand_in(self, name: str) -> Any:
        """For what a refused node would give, so that the nodes after it are tried too."""
        if (kind := self._types.get(name)) is None or not kind.HasField("shape"):
            return None
        shape = [
            dim.dim_value if dim.HasField("dim_value") else self._extents.symbol("extent")
            for dim in kind.shape.dim
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        return (
            relax.Var("unknown", relax.TensorType(shape, str(dtype)))
            if dtype.kind in "biuf"
            else None
        )

    def error(self) -> SchedlibError:
        names = ", ".join(sorted(self.operators))
        lines = [f"These ONNX operators are not supported: {names}."] if names else []
        lines += [
            f"Cannot import the {operator} {some_of(labels, _SHOWN)}: {reason}."
            for (operator, reason), labels in self._nodes.items()
        ]
        lines += ["Some of these have open sizes, which shapes= would fix."] * self._may_need_sizes
        return SchedlibError(" ".join(lines))

    @cached_property
    def _types(self) -> dict[str, Any]:
        """As ONNX infers them, or for a file that is too large or too odd for that, as declared."""
        model = self._model
        if sum(len(tensor.raw_data) for tensor in model.graph.initializer) < 2**30:
            with suppress(onnx.shape_inference.InferenceError):
                model = onnx.shape_inference.infer_shapes(model)
        values = [*model.graph.value_info, *model.graph.output]
        return {v.name: v.type.tensor_type for v in values if v.type.tensor_type.elem_type}
