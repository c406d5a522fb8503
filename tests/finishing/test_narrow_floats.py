import ml_dtypes
import numpy as np
import pytest
import tvm
from support import HOST, check, run, scheduled
from tvm import te, tirx, topi

from schedlib.finishing.mends.narrow_floats import NARROW_FLOATS

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast")


def every_value(dtype):
    bits = ml_dtypes.finfo(dtype).bits
    return np.arange(2**bits).astype(f"uint{bits}").view(dtype)


def apply(function, *arrays, family="elementwise"):
    tensors = [te.placeholder(x.shape, str(x.dtype)) for x in arrays]
    out = function(*tensors)
    kernel = tvm.compile(scheduled(te.create_prim_func([*tensors, out]), family), HOST)["main"]
    arguments = [tvm.runtime.tensor(x) for x in arrays]
    result = tvm.runtime.tensor(np.ones([int(n) for n in out.shape], str(out.dtype)))
    kernel(*arguments, result)
    return result.numpy()


@pytest.mark.parametrize("dtype", sorted(NARROW_FLOATS))
def test_every_value_loads_and_every_tie_rounds_as_in_numpy(dtype):
    values = every_value(dtype)
    wide = values.astype("float32")
    np.testing.assert_array_equal(apply(lambda x: topi.cast(x, "float32"), values), wide)

    finite = np.sort(wide[np.isfinite(wide)])
    ties = finite[1:] / 2 + finite[:-1] / 2
    beyond = np.float32(
        np.float64(finite[-1])
        * np.float64([1.001, 1.03, 1.06, 1.2, -1.3]).clip(max=3e38 / finite[-1])
    )
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond])
    x = np.append(x, np.float32([np.inf, -np.inf, np.nan, 1e-42]))
    got = apply(lambda t: topi.cast(t, dtype), x)
    np.testing.assert_array_equal(got.astype("float32"), x.astype(dtype).astype("float32"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_transpose_moves_bits_and_a_cast_there_and_back_rounds(dtype):
    x = RNG.choice(every_value(dtype), (43, 70))
    assert apply(topi.transpose, x).tobytes() == x.T.tobytes()
    y = np.float32(RNG.standard_normal((5, 37)))
    there_and_back = apply(lambda t: topi.cast(topi.cast(t, dtype), "float32"), y)
    np.testing.assert_array_equal(there_and_back, y.astype(dtype).astype("float32"))


def test_bfloat16_bits_can_be_reinterpreted():
    x = np.float32(RNG.standard_normal(37)).astype("bfloat16")
    np.testing.assert_array_equal(
        apply(lambda t: topi.reinterpret(t, "uint16"), x), x.view("uint16")
    )
    assert (
        apply(lambda t: topi.reinterpret(t, "bfloat16"), x.view("uint16")).tobytes() == x.tobytes()
    )


def test_a_bfloat16_product_sums_in_float32():
    a, b = (np.float32(RNG.standard_normal(s)).astype("bfloat16") for s in ((19, 700), (700, 45)))
    wanted = a.astype("float64") @ b.astype("float64")
    got = apply(topi.matmul, a, b, family="dense").astype("float64")
    np.testing.assert_allclose(got, wanted, rtol=2**-8, atol=1e-4)


ONE_OPERAND = """exp exp2 exp10 erf tanh sigmoid log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh
    asin acos atan asinh atanh floor ceil trunc round nearbyint abs""".split()  # noqa: SIM905
TWO_OPERANDS = ["pow", "atan2", "hypot", "copysign", "nextafter"]


@pytest.mark.parametrize("vector_math", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_all_of_tirs_math_agrees_with_the_unscheduled_build(dtype, vector_math):
    x = te.placeholder((3, 21), dtype)

    def everything(*i):
        shared = x(*i) * x(*i)
        results = [getattr(tirx, name)(shared) for name in ONE_OPERAND]
        return [
            *results,
            tirx.acosh(shared + 1),
            *(getattr(tirx, n)(shared, x(*i)) for n in TWO_OPERANDS),
        ]

    outputs = te.compute(x.shape, everything)
    func, data = te.create_prim_func([x, *outputs]), RNG.uniform(0.1, 0.9, (3, 21)).astype(dtype)
    wanted = run(tvm.compile(func, "llvm")["main"], [data], [((3, 21), dtype)] * len(outputs))
    check(scheduled(func, "elementwise", vector_math=vector_math), [data], *wanted)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["cosh", "sinh", "tanh", "exp", "log1p"])
def test_math_in_16_bits(dtype, name):
    x = np.float32(RNG.uniform(0.1, 2, 37)).astype(dtype)
    got = apply(lambda t: te.compute(t.shape, lambda i: getattr(tirx, name)(t[i])), x)
    np.testing.assert_allclose(
        got.astype("float64"), getattr(np, name)(x.astype("float64")), rtol=2**-7
    )
