"""PyTorch traces as if no open size were 0 or 1, so a branch such as `if n > 1` leaves no guard.

Most such branches only save work. So the module is run at those sizes, beside its trace.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-4


def missed_guards(module: torch.nn.Module, program: ExportedProgram) -> Iterator[str]:
    """Against the sizes at which the two differ, written as `guards_of` writes them."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    given = [nodes.get(name) for name in program.graph_signature.user_inputs]
    axes = {
        (position, axis): size.node.expr
        for position, node in enumerate(given)
        for axis, size in enumerate(getattr(node and node.meta.get("val"), "shape", ()))
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }
    symbols = list(dict.fromkeys(s for size in axes.values() for s in size.free_symbols))
    trials = [{symbol: size} for symbol in symbols for size in (0, 1)]
    trials += [dict.fromkeys(symbols, 1)] if len(symbols) > 1 else []
    trace = program.module(check_guards=False) if trials else None
    for trial in trials:
        sizes = {at: size.subs(trial) for at, size in axes.items() if size.free_symbols & {*trial}}
        if min(sizes.values()) < 0:
            continue
        inputs = _cut(program.example_inputs, sizes)
        if (wanted := _results(module, *inputs)) and not _agree(_results(trace, *inputs), wanted):
            yield " or ".join(f"sizes[{i}][{axis}] != {n}" for (i, axis), n in sizes.items())


def _cut(example: Any, sizes: dict[tuple[int, int], Any]) -> Any:
    """With some noise, since two branches may well agree on an example of zeros."""
    leaves, spec = pytree.tree_flatten(example)
    for (position, axis), size in sizes.items():
        leaves[position] = leaves[position].narrow(axis, 0, int(size))
    chance = torch.Generator().manual_seed(0)

    def shaken(x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        return x + torch.rand(x.shape, generator=chance).to(x) if x.is_floating_point() else x

    return pytree.tree_map_only(torch.Tensor, shaken, pytree.tree_unflatten(leaves, spec))


def _results(model: Any, arguments: Any, keywords: Any) -> list[torch.Tensor]:
    """None at all where it refuses these sizes."""
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user never asked for these sizes.
            return list(filter(torch.is_tensor, pytree.tree_leaves(model(*arguments, **keywords))))
    except Exception:  # noqa: BLE001 - A model's own code may raise anything.
        return []


def _agree(got: list[torch.Tensor], wanted: list[torch.Tensor]) -> bool:
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in wanted]:
        return False
    return all(map(_is_near, got, wanted))


def _is_near(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if not wanted.is_floating_point() or not wanted.numel():
        return torch.equal(got, wanted)
    slack = (
        _TOLERANCES.get(wanted.dtype, _TOLERANCE) * wanted.nan_to_num(0, 0, 0).abs().max().item()
    )
    return torch.allclose(got, wanted, 0, slack, equal_nan=True)
