"""What NVRTC, the compiler that users get, makes of a kernel. It needs no GPU."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass

import pytest
from tvm.support import nvcc

from schedlib.target.nvrtc import compiling_for


@dataclass
class MachineCode:
    registers: int
    stack_bytes: int  # spills, and arrays that could not stay in registers
    main_loop: Counter  # instructions by their full names, in the longest loop
    text: str

    def count(self, prefix):
        return sum(n for name, n in self.main_loop.items() if name.startswith(prefix))


def compiled(kernels, output="cubin"):
    pytest.importorskip("cuda.bindings")
    with compiling_for(kernels.target, keep_subnormals=False):
        return bytes(nvcc.compile_cuda(kernels.source, output))


def machine_code(kernels):
    find_tool = pytest.importorskip("cuda.pathfinder").find_nvidia_binary_utility
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled(kernels))
        file.flush()
        usage, text = (
            subprocess.check_output([find_tool(tool), option, file.name], text=True)
            for tool, option in (("cuobjdump", "-res-usage"), ("nvdisasm", "-c"))
        )
    jumps = re.finditer(r"BRA[^;]*`\((\.L_x_\d+)\)", text)
    loop = max((text[text.index(f"{jump[1]}:") : jump.start()] for jump in jumps), key=len)
    names = re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", loop)
    registers, stack = (
        max(map(int, re.findall(rf"{key}:(\d+)", usage))) for key in ("REG", "STACK")
    )
    return MachineCode(registers, stack, Counter(names), text)
