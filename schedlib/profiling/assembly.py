"""Reading LLVM's assembly for x86 and AArch64: its routines, their loops, and what those do."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

_ROUTINE = re.compile(r"^\t\.type\t(\S+),[@%]function\n(.*?)^\.Lfunc_end", re.MULTILINE | re.DOTALL)
_DIRECTIVE = re.compile(r"\t\.|\.L(tmp|func)")
_JUMP = re.compile(r"(?:j\w+|b|b\.\w+|[ct]bn?z)\t(?:.* )?(\.LBB\w+)$")
_LEAVES = re.compile(r"(jmpq?|b|br|retq?)\b")
_CALL = re.compile(r"(?:callq|bl)\t(\w+)")
# Each names the operation, which is the same for one number and for a vector.
_SCALAR = re.compile(
    r"v?(add|sub|mul|div|sqrt|fn?m(?:add|sub))\d*s[sdh]\t|f(add|sub|mul|div|sqrt|n?madd)\t[sdh]\d"
)
_VECTOR = re.compile(
    r"v?(add|sub|mul|div|sqrt|min|max|fn?m(?:add|sub))\d*p[sdh]\t"
    r"|[vt]?(padd|psub|pmul|pmadd|pmin|pmax|dp|pdp)\w*\t"
    r"|(?:bf|[fsu])?(add|sub|mul|div|sqrt|min|max|ml[as]|dot|mmla)\w*\tv\d"
)
_ANY_VECTOR = re.compile(r"v?mov(?:[au]p[sd]|dq\w+)\t|(?:ld|st)\w+\t(?:q|\{ v)")
_SAME_OPERATION = {"fmadd": "mul", "fmsub": "mul", "fnmadd": "mul", "fnmsub": "mul"}
_SAME_OPERATION |= {"madd": "mul", "nmadd": "mul", "mla": "mul", "mls": "mul"}


@dataclass(frozen=True)
class Loop:
    instructions: list[str]
    is_innermost: bool
    stack: str  # a pattern for the registers that point into the stack

    @cached_property
    def scalar_arithmetic(self) -> Counter[str]:
        """On floats."""
        return self._count(_SCALAR)

    @cached_property
    def vector_arithmetic(self) -> Counter[str]:
        return self._count(_VECTOR)

    @property
    def moves_vectors(self) -> bool:
        return any(map(_ANY_VECTOR.match, self.instructions))

    @cached_property
    def calls(self) -> Counter[str]:
        return self._count(_CALL)

    @property
    def spills(self) -> int:
        """Stores of a vector register to a fixed place on the stack."""
        store = rf"v?mov(?:[au]p[sd]|dq\w+)\t%[xyz]mm\d+, -?\d*\(%{self.stack}\)|st[rp]\tq.*\[sp"
        return sum(bool(re.match(store, line)) for line in self.instructions)

    def _count(self, pattern: re.Pattern[str]) -> Counter[str]:
        matches = filter(None, map(pattern.match, self.instructions))
        names = (match[match.lastindex or 0] for match in matches)
        return Counter(_SAME_OPERATION.get(name, name) for name in names)


def routines_of(assembly: str) -> list[list[str]]:
    """The labels and instructions of each, less those that only check arguments or raise."""
    bodies = {n: body for n, body in _ROUTINE.findall(assembly) if "set_raised" not in n}
    inner = [body for name, body in bodies.items() if not name.startswith("__tvm_ffi_")]
    return [
        [line for line in body.splitlines() if line and not _DIRECTIVE.match(line)]
        for body in inner or bodies.values()
    ]


def loops_in(routine: list[str]) -> list[Loop]:
    """Each is the lines that lie on a way from a label to a later jump back to it."""
    lines = [line.strip() for line in routine]
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    jumps = {at: labels[m[1]] for at, line in enumerate(lines) if (m := _JUMP.match(line))}
    edges = [
        *jumps.items(),
        *((i, i + 1) for i, line in enumerate(lines) if not _LEAVES.match(line)),
    ]
    members: dict[int, set[int]] = {}
    for end, start in jumps.items():
        if start < end:
            inside = [(a, b) for a, b in edges if start <= a <= end and start <= b <= end]
            cycle = _reached(start, inside) & _reached(end, [(b, a) for a, b in inside])
            members[start] = members.get(start, set()) | cycle
    stack = "r[sb]p" if "movq\t%rsp, %rbp" in lines else "rsp"
    cycles = [*filter(None, members.values())]
    return [
        Loop([lines[at] for at in sorted(cycle)], not any(other < cycle for other in cycles), stack)
        for cycle in cycles
    ]


def _reached(start: int, edges: list[tuple[int, int]]) -> set[int]:
    following: dict[int, list[int]] = {}
    for source, target in edges:
        following.setdefault(source, []).append(target)
    seen, pending = set(), [start]
    while pending:
        seen.add(at := pending.pop())
        pending += [target for target in following.get(at, []) if target not in seen]
    return seen
