"""What NVRTC, the compiler that users get, makes of a kernel. It needs no GPU."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import pytest
from tvm.support import nvcc

from schedlib.target.nvrtc import compiling_for


@dataclass
class MachineCode:
    registers: int
    stack_bytes: int  # spills, and arrays that could not stay in registers
    text: str

    def loop_around(self, prefix):
        """The instructions, by their full names, of the innermost loop that has such a one."""
        jumps = re.finditer(r"BRA[^;]*`\((\.L_x_\d+)\)", self.text)
        bodies = [self.text[self.text.index(f"{jump[1]}:") : jump.start()] for jump in jumps]
        loops = [re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", body) for body in bodies]
        return min((loop for loop in loops if count(loop, prefix)), key=len)


def count(instructions, prefix):
    return sum(name.startswith(prefix) for name in instructions)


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
    registers, stack = (
        max(map(int, re.findall(rf"{key}:(\d+)", usage))) for key in ("REG", "STACK")
    )
    return MachineCode(registers, stack, text)
