"""Running a module on calibration data, to see what passes through it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from schedlib.base.errors import SchedlibError
from schedlib.base.options import Options
from schedlib.graph.rewriter import Graph, arrays_of, rewrite_graph
from schedlib.pipeline import Pipeline
from schedlib.quantization.batches import checked_batches
from schedlib.target.resolve import resolve_target

Watch = Callable[[Any, ir.Expr], None]  # takes a key, and the tensor to report under it


def watched(
    mod: ir.IRModule, rule: Callable[[Graph, Any, Watch], ir.Expr | None], calibration: Any
) -> Iterator[dict[Any, np.ndarray]]:
    """For each batch, the tensors that `rule` asks to watch as it rewrites `main`."""
    tensors: dict[Any, ir.Expr] = {}

    def visit(graph: Graph, call: Any) -> ir.Expr | None:
        return rule(graph, call, lambda key, value: tensors.update({key: graph.keep(value)}))

    probe = rewrite_graph(mod, visit, only="main", result=lambda: ir.Tuple(list(tensors.values())))
    batches = checked_batches(calibration, mod["main"])
    if not tensors:
        next(batches)
        return
    for values in results(relax.transform.DeadCodeElimination()(probe), batches):
        if not all(np.isfinite(each).all() for each in values):
            raise SchedlibError("The model computes NaN or infinity on the calibration data.")
        yield dict(zip(tensors, values, strict=True))


def results(mod: ir.IRModule, batches: Iterable[list[np.ndarray]]) -> Iterator[list[np.ndarray]]:
    """The build waits for the first batch, so that bad data is reported at once."""
    main = None
    for batch in batches:
        if main is None:
            built, _ = Pipeline(mod, Options(resolve_target("llvm"), builds=True)).decide().build()
            main = relax.VirtualMachine(built, tvm.cpu())["main"]
        yield arrays_of(main(*map(tvm.runtime.tensor, batch)))
