"""What each layer is called, and whether a config leaves it in float."""

import math
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tvm import ir, relax

from schedlib.base import signature
from schedlib.base.errors import SchedlibError
from schedlib.base.text import some_of
from schedlib.quantization.config import QConfig


@dataclass(frozen=True)
class Named:
    name: str
    is_skipped: bool


class Names:
    """Ask for each layer in turn. An importer lists the model's own names in the same order."""

    def __init__(self, main: relax.Function, config: QConfig):
        self._config, self._counts = config, Counter[str]()
        self._listed = [(str(n), int(size)) for n, size in main.attrs.get(signature.LAYERS, [])]
        self._unmatched, self._seen = set(config.skip), list[str]()

    def next(self, kind: str, weights: ir.Expr) -> Named:
        """`kind` is "conv", "dense" or "embedding"."""
        number, size = self._counts[kind], math.prod(weights.value.shape)
        self._counts[kind] += 1
        own = next((entry for entry in self._listed if entry[1] == size), None)
        names = [f"{kind} {number}"]
        if own:
            self._listed.remove(own)
            names.insert(0, own[0])
        self._seen.append(names[0])
        config = self._config
        matched = {p for p in config.skip for name in names if p == name or fnmatchcase(name, p)}
        self._unmatched -= matched
        is_listed = kind == "conv" and number in (config.skip_conv_layers or ())
        is_listed = is_listed or (kind == "dense" and config.skip_dense_layer)
        return Named(names[0], bool(matched) or is_listed)

    def check_all_matched(self) -> None:
        if self._unmatched:
            raise SchedlibError(
                f"skip={min(self._unmatched)!r} matches no layer. They are: {some_of(self._seen)}."
            )
