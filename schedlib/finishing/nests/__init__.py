"""Putting a loop nest that no primitive can derive in the place of a function that is marked so."""

from typing import Any

import msgspec
from tvm import s_tir, tirx

from schedlib.analysis.attention import Attention
from schedlib.analysis.edits import in_root_block
from schedlib.analysis.ir import find
from schedlib.analysis.stages import read_stages
from schedlib.analysis.winograd import Winograd
from schedlib.base import marks
from schedlib.base.tilings import AttentionTiling, WinogradTiling
from schedlib.finishing.nests.attention import attention_loops
from schedlib.finishing.nests.winograd import winograd_loops

# By mark: how the function is seen, what the mark holds, and what writes the loops.
_NESTS: dict[str, Any] = {
    marks.ATTENTION: (Attention, AttentionTiling, attention_loops),
    marks.WINOGRAD: (Winograd, WinogradTiling, winograd_loops),
}


def with_written_nest(func: tirx.PrimFunc) -> tirx.PrimFunc:
    for block in find(func.body, s_tir.SBlock):
        for mark, (view, tiling, write) in _NESTS.items():
            if note := block.annotations.get(mark):
                sizes = msgspec.json.decode(str(note), type=tiling)
                loops = write(view.of(read_stages(func), set(func.params)), sizes)
                return func.with_body(in_root_block(loops))
    return func
