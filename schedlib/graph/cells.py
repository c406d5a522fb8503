"""The arithmetic of an RNN, GRU or LSTM cell, from the sums of its gates, in ONNX's order."""

from collections.abc import Callable
from typing import Any

import msgspec
from tvm import tirx

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: tirx.Select(x < 0, tirx.const(0, x.ty.dtype), x),
    "sigmoid": tirx.sigmoid,
    "softsign": lambda x: x / (tirx.abs(x) + 1),
    "tanh": tirx.tanh,
}
ByGate = Callable[[int], Any]


class Cell(msgspec.Struct, frozen=True):
    kind: str
    size: int
    activations: list[str]
    clip: float | None
    resets_late: bool  # GRU's linear_before_reset
    couples_gates: bool  # LSTM's input_forget

    @property
    def gates(self) -> int:
        return GATES[self.kind]

    @property
    def resets_early(self) -> bool:
        """Then one gate's product waits for another's."""
        return self.kind == "GRU" and not self.resets_late

    def activated(self, which: int, x: Any) -> Any:
        if self.clip:
            limit = tirx.const(self.clip, x.ty.dtype)
            x = tirx.Select(x > limit, limit, tirx.Select(x < -limit, -limit, x))
        return ACTIVATIONS[self.activations[which]](x)

    def next_h(
        self,
        given: ByGate,
        own: ByGate,
        peephole: ByGate,
        h: Any,
        c: Any,
        store: Callable[..., None],
    ) -> Any:
        """Of one unit, from the inputs' and the state's shares of its gates. It may change `c`."""

        def total(gate: int) -> Any:
            return given(gate) + own(gate)

        if self.kind == "RNN":
            return self.activated(0, total(0))
        if self.kind == "GRU":
            reset = self.activated(0, total(1)) if self.resets_late else 1
            fresh = self.activated(1, given(2) + own(2) * reset)
            return fresh + self.activated(0, total(0)) * (h - fresh)
        admit, forget = (self.activated(0, total(g) + peephole(g) * c) for g in (0, 2))
        kept = (1 - admit if self.couples_gates else forget) * c
        store(c, kept + admit * self.activated(1, total(3)))
        shown = self.activated(0, total(1) + peephole(1) * c)
        return shown * ACTIVATIONS[self.activations[2]](c)
