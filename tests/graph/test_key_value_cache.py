import numpy as np
import pytest
from support import assert_close, random_array
from tvm import ir, relax

import schedlib

op, HEADS, DEPTH, CAPACITY = relax.op, 2, 8, 12


def decoder(is_open=True):
    """One layer. Its bias is as long as the past and the new tokens together."""
    past, length = ir.Var("past", "int64") if is_open else 3, ir.Var("length", "int64")
    shapes = {"x": length, "keys": past, "values": past}
    x, keys, values = (
        relax.Var(n, relax.TensorType([1, HEADS, s, DEPTH])) for n, s in shapes.items()
    )
    bias, builder = relax.Var("bias", relax.TensorType([past + length])), relax.BlockBuilder()
    with builder.function("main", [x, keys, values, bias]):
        with builder.dataflow():
            k, v = (builder.emit(op.concat(pair, 2)) for pair in ([keys, x * x], [values, -x]))
            weights = op.nn.softmax(op.matmul(x, op.permute_dims(k, [0, 1, 3, 2])) + bias)
            result = builder.emit_output(relax.Tuple([op.matmul(weights, v), k, v]))
        builder.emit_func_output(result)
    return builder.get()


@pytest.fixture(scope="module")
def model():
    return schedlib.load(schedlib.compile(schedlib.with_fixed_cache(decoder(), CAPACITY)))


def step(model, x, caches, length, bias=None):
    bias = np.zeros(max(length, 0) + x.shape[2], "float32") if bias is None else bias
    return model(x, *caches, bias, np.array([length]))


def test_a_prompt_and_then_tokens_fill_one_cache(model):
    assert [spec.name for spec in model.inputs] == ["x", "keys", "values", "bias", "cache_length"]
    rng = np.random.default_rng(0)
    x, bias = random_array(rng, (1, HEADS, CAPACITY, DEPTH)), random_array(rng, (CAPACITY,))
    caches = [np.full((1, HEADS, CAPACITY, DEPTH), np.nan, "float32")] * 2
    addresses = set()
    for start, end in [(0, 5), (5, 6), (6, 7), (7, 12)]:
        y, *caches = step(model, x[:, :, start:end], caches, start, bias[:end])
        seen = np.float64(x[:, :, :end])
        powers = np.exp(x[:, :, start:end] @ (seen * seen).swapaxes(2, 3) + bias[:end])
        assert_close(y, powers / powers.sum(3, keepdims=True) @ -seen)
        addresses |= {cache.ctypes.data for cache in caches}
    assert len(addresses) == 2
    np.testing.assert_array_equal(caches, [x * x, -x])


def test_attention_reads_the_cache_where_it_is():
    mod = schedlib.apply_schedule(schedlib.with_fixed_cache(decoder(), CAPACITY))
    assert not any("filled" in row.function for row in schedlib.explain(mod))


@pytest.mark.parametrize(
    ("length", "cause"), [(11, "cache is full"), (-1, "from 0 to 12"), (13, "from 0 to 12")]
)
def test_a_length_that_does_not_fit_is_an_error(model, length, cause):
    caches = [np.zeros((1, HEADS, CAPACITY, DEPTH), "float32") for _ in range(2)]
    with pytest.raises(schedlib.SchedlibError, match=cause):
        step(model, np.ones((1, HEADS, 2, DEPTH), "float32"), caches, length)
    assert not np.any(caches)


@pytest.mark.parametrize(
    ("is_open", "capacity", "cause"),
    [(False, 8, "no key-value cache"), (True, 0, "positive integer")],
)
def test_what_cannot_be_rewritten_is_refused(is_open, capacity, cause):
    with pytest.raises(schedlib.SchedlibError, match=cause):
        schedlib.with_fixed_cache(decoder(is_open), capacity)
