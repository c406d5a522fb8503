"""From what a user has to an `ExportedProgram`, in operators that we convert."""

import os
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table, get_decompositions
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from schedlib.base.errors import SchedlibError, summarize

aten = torch.ops.aten
_CONTAINER_TYPE = re.compile(rb'\\"type\\": \\"([\w.]+)\\"')
# PyTorch keeps these whole unless it is asked. Its own definitions are right by construction.
_ALSO_DECOMPOSED = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d grid_sampler_2d reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    elu leaky_relu _log_softmax native_dropout
""".split()  # noqa: SIM905
_RESIZES = {
    name: getattr(aten, f"upsample_{name}").vec
    for name in ("nearest2d", "linear1d", "bilinear2d", "trilinear3d")
}
_SMALL_IMAGE = 128  # its height plus its width


def as_program(model: Any, example: Any, dynamic_shapes: Any) -> ExportedProgram:
    if isinstance(model, torch.nn.Module):
        return _exported(model, example, dynamic_shapes)
    if not isinstance(model, ExportedProgram | str | os.PathLike):
        raise SchedlibError(
            "model must be a Module, an ExportedProgram or a .pt2 file, "
            f"not {type(model).__name__}."
        )
    if example is not None or dynamic_shapes is not None:
        raise SchedlibError("example and dynamic_shapes are for a Module. This one is exported.")
    return model if isinstance(model, ExportedProgram) else _read(Path(model))


def can_decompose(operator: Any) -> bool:
    return (
        operator in decomposition_table and torch.Tag.nondeterministic_seeded not in operator.tags
    )


def decomposed(
    program: ExportedProgram, kept: Collection[str], more: Collection[Any] = ()
) -> ExportedProgram:
    """With no operator in place, and each that is not in `kept` in simpler ones."""
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED])
    table |= {op: decomposition_table[op] for op in more}
    table |= {op: partial(_resize, name, table[op]) for name, op in _RESIZES.items()}
    with _pytorchs_errors("PyTorch cannot decompose the model"):
        return program.run_decompositions(
            {op: f for op, f in table.items() if op.__name__ not in kept}
        )


def _resize(name: str, decomposition: Any, x: Any, size: Any, *settings: Any) -> Any:
    """Where a scale leaves a size as it was, PyTorch's kernels copy, unlike its decompositions.

    Its kernel for the nearest pixels of a small image also doubles exactly.
    """
    old, scales = x.shape[2:], settings[-1]
    if scales is None or not all(isinstance(n, int) for n in old):
        return decomposition(x, size, *settings)
    new = [int(n * scale) for n, scale in zip(old, scales, strict=True)]
    factors = (1,) if name != "nearest2d" else (1, 2) if sum(new) <= _SMALL_IMAGE else ()
    exact = [
        next((float(factor) for factor in factors if n * factor == m), scale)
        for n, m, scale in zip(old, new, scales, strict=True)
    ]
    return decomposition(x, size, *settings[:-1], exact)


def run_saved(path: Path, arrays: list[Any]) -> list[Any]:
    """PyTorch's own outputs, for inputs in the order that `from_torch` gives them."""
    program = _read(path)
    with _pytorchs_errors(f"PyTorch cannot run {path}"), torch.no_grad():
        tensors = map(torch.tensor, arrays)
        nodes = {node.name: node for node in program.graph.nodes}
        given = program.graph_signature.user_inputs  # Others are numbers that the export fixed.
        leaves = [next(tensors) if name in nodes else name for name in given]
        arguments, keywords = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        outputs = pytree.tree_leaves(program.module()(*arguments, **keywords))
    return [x.float() if x.dtype == torch.bfloat16 else x for x in outputs if torch.is_tensor(x)]


def _exported(module: torch.nn.Module, example: Any, dynamic_shapes: Any) -> ExportedProgram:
    if example is None:
        raise SchedlibError("A Module needs an example: a tensor, a tuple or a dict of its inputs.")
    example = example if isinstance(example, Mapping | tuple | list) else (example,)
    arguments, keywords = (
        ((), dict(example)) if isinstance(example, Mapping) else (tuple(example), {})
    )
    with _pytorchs_errors("PyTorch cannot export the model"), torch.no_grad():
        return torch.export.export(module, arguments, keywords, dynamic_shapes=dynamic_shapes)


def _read(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise SchedlibError(f"Cannot read {path}: there is no such file.")
    if not zipfile.is_zipfile(path):
        raise SchedlibError(f"{path} is not a .pt2 file. Write one with torch.export.save.")
    with _pytorchs_errors(f"PyTorch cannot read {path}"), path.open("rb") as file:
        known = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
        unknown = _container_types(path) - known.keys()
        known.update(dict.fromkeys(unknown, dict))
        try:
            return torch.export.load(file)
        finally:
            for name in unknown:
                del known[name]


def _container_types(path: Path) -> set[str]:
    """Such as Hugging Face's results. Only their keys matter, so their package may be absent."""
    with zipfile.ZipFile(path) as archive:
        graphs = [archive.read(n) for n in archive.namelist() if n.endswith("models/model.json")]
    return {name.decode() for text in graphs for name in _CONTAINER_TYPE.findall(text)}


@contextmanager
def _pytorchs_errors(subject: str) -> Iterator[None]:
    """They share no narrower base, and a model's own code may raise anything."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own code
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            yield
    except Exception as error:
        raise SchedlibError(f"{subject}: {summarize(error)}") from error
