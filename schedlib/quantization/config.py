"""The quantizer's settings."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Integral, Real

import numpy as np

from schedlib.base.errors import SchedlibError

_CHOICES = {
    "mode": ("static", "dynamic", "weights"),
    "calibrate_mode": ("auto", "global_scale", "max", "percentile", "kl_divergence"),
    "weight_scale": ("max", "power2"),
    "rounding": ("round", "floor", "ceil"),
    "dtype_input": ("int8", "int16", "int32"),
    "dtype_weight": ("int8", "int16", "int32"),
    "dtype_activation": ("int16", "int32"),
}
_LISTS = {"skip_conv_layers": Integral, "debug_enabled_ops": str, "skip": str}  # and their items
# The modes that heed each field, where that is not static mode alone.
_MODES = {
    **dict.fromkeys(
        ("mode", "skip", "nbit_weight", "skip_dense_layer", "debug_enabled_ops"), _CHOICES["mode"]
    ),
    **dict.fromkeys(("group_size", "round_inputs"), ("weights",)),
    **dict.fromkeys(("per_channel", "use_unsigned"), ("static", "dynamic")),
}


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.stack: list[QConfig] = []


_scopes = _Scopes()


@dataclass(frozen=True, kw_only=True)
class QConfig:
    """Pass one to `quantize`, or use it as a `with` scope. See docs/quantizing.md."""

    mode: str = "static"
    skip: Iterable[str] = ()
    group_size: int = 32
    round_inputs: bool = False
    smoothing: float | None = None
    nbit_input: int = 8
    nbit_weight: int = 8
    nbit_activation: int = 32
    dtype_input: str = "int8"
    dtype_weight: str = "int8"
    dtype_activation: str = "int32"
    calibrate_mode: str = "auto"
    global_scale: float = 8.0
    percentile: float = 99.999
    weight_scale: str = "max"
    per_channel: bool = True
    use_unsigned: bool = True
    rounding: str = "round"
    skip_conv_layers: Iterable[int] | None = (0,)
    skip_dense_layer: bool = False
    round_for_shift: bool = True
    store_lowbit_output: bool = True
    debug_enabled_ops: Iterable[str] | None = None
    do_simulation: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                self._reject(name, f"one of {', '.join(choices)}")
        for kind in ("input", "weight", "activation"):
            bits, dtype = getattr(self, f"nbit_{kind}"), getattr(self, f"dtype_{kind}")
            if not isinstance(bits, Integral) or not 2 <= int(bits) <= np.iinfo(dtype).bits:
                self._reject(f"nbit_{kind}", f"from 2 to {np.iinfo(dtype).bits}, to fit {dtype}")
        if not isinstance(self.global_scale, Real) or not 0 < self.global_scale < np.inf:
            self._reject("global_scale", "a positive number")
        if not isinstance(self.percentile, Real) or not 0 < self.percentile <= 100:
            self._reject("percentile", "above 0 and at most 100")
        self._check_mode()
        skip = [self.skip] if isinstance(self.skip, str) else self.skip or ()
        object.__setattr__(self, "skip", skip)
        for name, item_type in _LISTS.items():
            if (items := getattr(self, name)) is not None:
                frozen = tuple(items) if isinstance(items, Iterable) else (None,)
                if isinstance(items, str) or not all(isinstance(x, item_type) for x in frozen):
                    self._reject(name, f"a list of {'names' if item_type is str else 'integers'}")
                object.__setattr__(self, name, frozen)

    def _check_mode(self) -> None:
        """A setting that its mode would ignore is an error."""
        if not isinstance(self.group_size, Integral) or self.group_size < 8 or self.group_size % 8:
            self._reject("group_size", "a positive multiple of 8")
        if self.smoothing is not None and not (
            isinstance(self.smoothing, Real) and 0 <= self.smoothing <= 1
        ):
            self._reject("smoothing", "None, or from 0 to 1")
        if self.mode != "static" and self.nbit_weight > 8:
            self._reject("nbit_weight", f"at most 8 in {self.mode} mode")
        for field in fields(self):
            modes = _MODES.get(field.name, ("static",))
            if self.mode not in modes and getattr(self, field.name) != field.default:
                self._reject(field.name, f"left out in {self.mode} mode")

    def enables(self, operator: str) -> bool:
        """Whether `debug_enabled_ops` lets an operator be quantized, as "nn.relu" or "relu"."""
        enabled = [name.rpartition(".")[2] for name in self.debug_enabled_ops or ()]
        return self.debug_enabled_ops is None or operator.rpartition(".")[2] in enabled

    def _reject(self, name: str, wanted: str) -> None:
        raise SchedlibError(f"QConfig's {name} must be {wanted}, not {getattr(self, name)!r}.")

    def __enter__(self) -> "QConfig":
        _scopes.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _scopes.stack.pop()

    @staticmethod
    def current() -> "QConfig":
        """The innermost scope of this thread, else the defaults."""
        return _scopes.stack[-1] if _scopes.stack else QConfig()


def given_or_current(config: QConfig | None) -> QConfig:
    if config is not None and not isinstance(config, QConfig):
        raise SchedlibError(f"config must be a QConfig, not {type(config).__name__}.")
    return config or QConfig.current()
