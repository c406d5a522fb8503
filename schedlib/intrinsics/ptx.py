"""The PTX behind the CUDA intrinsics, as device functions that TVM puts ahead of a kernel."""

from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

_TYPES = {"int8": "s8", "uint8": "u8", "int32": "s32"}
_TYPES |= {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
# What a sum of each type is kept as: (PTX type, C type, register constraint).
_SUMS = {"int32": ("s32", "int", "r")}
_SUMS |= dict.fromkeys(("float16", "bfloat16", "float32"), ("f32", "float", "f"))


@dataclass(frozen=True)
class DeviceFunction:
    name: str
    parameters: str
    body: str
    returns: str = "void"
    declarations: str = ""

    def __call__(self, *arguments: Any) -> tirx.Stmt:
        return tirx.Evaluate(self.value("void", *arguments))

    def value(self, dtype: str, *arguments: Any) -> ir.Expr:
        name = f"schedlib_{self.name}"
        lines = "".join(f"  {line}\n" for line in self.body.strip("\n").splitlines())
        signature = f"__device__ __forceinline__ {self.returns} {name}({self.parameters})"
        source = f"{self.declarations}{signature} {{\n{lines}}}\n"
        return T.cuda.func_call(name, *arguments, source_code=source, return_type=dtype)


def _instruction(name: str, text: str) -> DeviceFunction:
    return DeviceFunction(name, "", f'asm volatile("{text};" ::: "memory");')


def _operands(first: int, count: int) -> str:
    return "{" + ",".join(f"%{i}" for i in range(first, first + count)) + "}"


COMMIT_COPIES = _instruction("commit_copies", "cp.async.commit_group")
# The tensor cores read shared memory by another path than the one that threads write it by.
PUBLISH_COPIES = _instruction("publish_copies", "fence.proxy.async.shared::cta")
BEGIN_PRODUCTS = _instruction("begin_products", "wgmma.fence.sync.aligned")
COMMIT_PRODUCTS = _instruction("commit_products", "wgmma.commit_group.sync.aligned")


def await_copies(in_flight: int) -> DeviceFunction:
    return _instruction(f"await_copies_{in_flight}", f"cp.async.wait_group {in_flight}")


def await_products(in_flight: int) -> DeviceFunction:
    return _instruction(f"await_products_{in_flight}", f"wgmma.wait_group.sync.aligned {in_flight}")


def copy_async(size: int) -> DeviceFunction:
    """With `inside` false, it reads nothing and writes zeros."""
    body = f"""
asm volatile("{{ .reg .pred outside; setp.eq.u32 outside, %2, 0;"
    "cp.async.{"cg" if size == 16 else "ca"}.shared.global [%0], [%1], {size}, outside; }}"
    :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(inside) : "memory");
"""
    return DeviceFunction(f"copy_async_{size}", "void* to, const void* from, int inside", body)


def dp4a(a: str, b: str) -> DeviceFunction:
    types = f"{_TYPES[a][0]}32.{_TYPES[b][0]}32"
    body = f'asm("dp4a.{types} %0, %1, %2, %0;" : "+r"(*(int*)c) : "r"(*(int*)a), "r"(*(int*)b));'
    return DeviceFunction(f"dp4a_{a}_{b}", "void* c, void* a, void* b", body)


def load_matrices(transposed: bool) -> DeviceFunction:
    """Four 8×8 matrices of 16-bit words. Each lane gives the address of one row."""
    body = f"""
unsigned* r = (unsigned*)fragment;
asm volatile("ldmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.shared.b16 {_operands(0, 4)}, [%4];"
    : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
    : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
"""  # noqa: E501
    return DeviceFunction(f"load_matrices_{transposed:d}", "void* fragment, void* row", body)


def warp_product(a: str, b: str, c: str, saturate: bool) -> DeviceFunction:
    """A 16×16 tile as two 16×8 instructions."""
    total, word, kind = _SUMS[c]
    form = "m16n8k32.row.col" + ".satfinite" * saturate if "int" in a else "m16n8k16.row.col"
    form += f".{total}.{_TYPES[a]}.{_TYPES[b]}.{total}"
    sums, left, right = _operands(0, 4), _operands(4, 4), _operands(8, 2)
    body = f"""
unsigned *x = (unsigned*)a, *y = (unsigned*)b;
{word}* d = ({word}*)c;
#pragma unroll
for (int half = 0; half < 2; ++half, d += 4, y += 2)
  asm volatile("mma.sync.aligned.{form} {sums}, {left}, {right}, {sums};"
      : {", ".join(f'"+{kind}"(d[{i}])' for i in range(4))}
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
"""
    name = f"warp_product_{a}_{b}_{word}_{saturate:d}"
    return DeviceFunction(name, "void* c, void* a, void* b", body)


# A swizzled tile, as `wgmma` wants it described: where it starts, the bytes to its next panel of
# columns and to its next eight rows, and from the latter, how wide the swizzle is.
DESCRIBE_TILE = DeviceFunction(
    "describe_tile",
    "void* start, unsigned panel, unsigned rows",
    """
unsigned address = __cvta_generic_to_shared(start), swizzle = rows == 1024 ? 1 : rows == 512 ? 2 : 3;
unsigned low = (address & 0x3ffff) >> 4 | panel >> 4 << 16, high = rows >> 4 | swizzle << 30;
return (unsigned long long)high << 32 | low;
""",  # noqa: E501
    "unsigned long long",
)


def warpgroup_product(
    a: str, b: str, c: str, saturate: bool, columns: int, transposed: tuple[bool, bool]
) -> DeviceFunction:
    """Starts a 64 × `columns` tile, whose operands stay in shared memory."""
    (total, word, kind), count = _SUMS[c], columns // 2
    flags = [f"{flag:d}" for flag in transposed]
    form = f"m64n{columns}k32" + ".satfinite" * saturate if "int" in a else f"m64n{columns}k16"
    form += f".{total}.{_TYPES[a]}.{_TYPES[b]}"
    rest = ", ".join([f"%{count}", f"%{count + 1}", "1", *([] if "int" in a else ["1, 1", *flags])])
    body = f"""
{word}* d = ({word}*)c;
asm volatile("wgmma.mma_async.sync.aligned.{form} {_operands(0, count)}, {rest};"
    : {", ".join(f'"+{kind}"(d[{i}])' for i in range(count))}
    : "l"(a), "l"(b) : "memory");
"""
    name = f"warpgroup_product_{a}_{b}_{word}_{saturate:d}_{columns}_{'_'.join(flags)}"
    return DeviceFunction(name, "void* c, unsigned long long a, unsigned long long b", body)


def clear_sum(dtype: str) -> DeviceFunction:
    word, kind = _SUMS[dtype][1:]
    body = f'{word}& sum = (({word}*)fragment)[i] = 0;\nasm volatile("" : "+{kind}"(sum));'
    return DeviceFunction(f"clear_{word}", "void* fragment, int i", body)


def read_sum(dtype: str) -> DeviceFunction:
    """The empty `asm` keeps the compiler from reading it before `wgmma` has been awaited."""
    word, kind = _SUMS[dtype][1:]
    body = f"""
{word}& sum = (({word}*)fragment)[i];
asm volatile("" : "+{kind}"(sum) :: "memory");
return sum;
"""
    return DeviceFunction(f"read_{word}", "void* fragment, int i", body, word)


def kept_as(dtype: str) -> str:
    """The type of a fragment's sums."""
    return "int32" if dtype == "int32" else "float32"


def libdevice(name: str, arity: int) -> DeviceFunction:
    """The accurate float32 function, which `--use_fast_math` replaces under its usual name."""
    parameters, call = ", ".join(f"float {x}" for x in "xy"[:arity]), ", ".join("xy"[:arity])
    declaration = f'extern "C" __device__ float __nv_{name}f({parameters});\n'
    return DeviceFunction(name, parameters, f"return __nv_{name}f({call});", "float", declaration)
