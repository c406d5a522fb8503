"""Keeping a candidate's crash from taking an RPC server down with it.

TVM's server stops listening for good when a session's process ends in any way but success. So a
library that is sent to one carries a handler that turns a crash into a quiet exit.
"""

from pathlib import Path

import tvm
from tvm.target import Target

_SIGNALS = (4, 6, 7, 8, 10, 11)  # ILL, ABRT, BUS (Linux), FPE, BUS (macOS), SEGV
_SOURCE = """
target triple = "{triple}"
declare ptr @signal(i32, ptr)
declare void @_exit(i32)
define internal void @leave(i32 %signal) {{
  call void @_exit(i32 0)
  unreachable
}}
define internal void @install() {{
  {calls}
  ret void
}}
@llvm.global_ctors = appending global [1 x {{i32, ptr, ptr}}]
  [{{i32, ptr, ptr}} {{i32 65535, ptr @install, ptr null}}]
"""


def write_crash_guard(folder: Path, target: Target) -> Path:
    """An object file that installs the handler when its library is loaded."""
    host = target if target.kind.name == "llvm" else target.host or Target("llvm")
    calls = "\n  ".join(f"call ptr @signal(i32 {number}, ptr @leave)" for number in _SIGNALS)
    source, result = folder / "guard.ll", folder / "guard.o"
    source.write_text(_SOURCE.format(triple=host.attrs["mtriple"], calls=calls))
    tvm.runtime.load_module(str(source)).write_to_file(str(result))
    return result
