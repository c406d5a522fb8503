"""The PTX behind the CUDA intrinsics, as device functions that TVM puts ahead of a kernel."""

from dataclasses import dataclass

PTX_TYPES = {"int8": "s8", "uint8": "u8", "int32": "s32", "float16": "f16", "float32": "f32"}


@dataclass(frozen=True)
class DeviceFunction:
    name: str
    parameters: str
    body: str

    @property
    def source(self) -> str:
        return f"__device__ __forceinline__ void {self.name}({self.parameters}) {{{self.body}}}\n"


CP_ASYNC = DeviceFunction(
    "schedlib_cp_async",
    "void* shared, const void* global",
    """
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
      :: "r"((unsigned)__cvta_generic_to_shared(shared)), "l"(global) : "memory");
""",
)


def dp4a(a: str, b: str) -> DeviceFunction:
    types = f"{PTX_TYPES[a][0]}32.{PTX_TYPES[b][0]}32"
    body = f"""
  asm("dp4a.{types} %0, %1, %2, %0;" : "+r"(*(int*)c) : "r"(*(int*)a), "r"(*(int*)b));
"""
    return DeviceFunction(f"schedlib_dp4a_{a}_{b}", "void* c, void* a, void* b", body)


def ldmatrix(transposed: bool) -> DeviceFunction:
    """Four 8×8 matrices of 16-bit words. Each lane gives the address of one row."""
    form = "m8n8.x4" + ".trans" * transposed
    body = f"""
  unsigned* r = (unsigned*)fragment;
  asm volatile("ldmatrix.sync.aligned.{form}.shared.b16 {{%0,%1,%2,%3}}, [%4];"
      : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
      : "r"((unsigned)__cvta_generic_to_shared((char*)tile + row_offset)) : "memory");
"""
    name = "schedlib_ldmatrix" + "_trans" * transposed
    return DeviceFunction(name, "void* fragment, void* tile, int row_offset", body)


def mma(a: str, b: str, c: str, saturate: bool) -> DeviceFunction:
    """A 16×16 tile as two 16×8 instructions. B's fragment has A's layout, hence its odd order."""
    shape = "m16n8k16" if a == "float16" else "m16n8k32"
    types = ".".join(PTX_TYPES[dtype] for dtype in (c, a, b, c))
    words, word, kind = {"float16": (2, "unsigned", "r"), "float32": (4, "float", "f")}.get(
        c, (4, "int", "r")
    )
    sums, left, right = (
        ",".join(f"%{i}" for i in range(start, start + count))
        for start, count in ((0, words), (words, 4), (words + 4, 2))
    )
    results = ", ".join(f'"+{kind}"(d[{i}])' for i in range(words))
    body = f"""
  unsigned *x = (unsigned*)a, *y = (unsigned*)b;
  #pragma unroll
  for (int h = 0; h < 2; ++h) {{
    {word}* d = ({word}*)c + {words} * h;
    asm volatile("mma.sync.aligned.{shape}.row.col{".satfinite" * saturate}.{types} {{{sums}}}, {{{left}}}, {{{right}}}, {{{sums}}};"
        : {results}
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[h]), "r"(y[h + 2]));
  }}
"""  # noqa: E501
    name = f"schedlib_mma_{a}_{b}_{c}" + "_sat" * saturate
    return DeviceFunction(name, "void* c, void* a, void* b", body)
