import numpy as np
import pytest
from support import (
    IS_X86,
    TARGETS,
    assert_close,
    check,
    long_after,
    pick,
    random_array,
    relax_model,
    run_model,
    seeds,
)
from tvm import relax, te, tirx, topi

import schedlib
from schedlib.base.options import Options
from schedlib.pipeline import Pipeline

op = relax.op
LOWEST = np.finfo("float32").min


def reference(q, k, v, change=lambda scores: scores, scale=None):
    """Operands are [batch, length, heads, depth]."""
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.einsum("bihd,bjhd->bhij", np.float64(q), k) * (scale or q.shape[3] ** -0.5)
    with np.errstate(invalid="ignore"):
        scores = np.float64(change(np.float32(scores)))
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return np.einsum("bhij,bjhd->bihd", powers / powers.sum(-1, keepdims=True), v)


def chain(q, k, v, change=lambda scores: scores, after=lambda weights: weights):
    """As exporters write it."""
    scale = relax.const(int(k.ty.shape[3]) ** -0.5, "float32")
    q, k, v = (op.permute_dims(x, [0, 2, 1, 3]) for x in (q, k, v))
    scores = op.matmul(q * scale, op.permute_dims(k, [0, 1, 3, 2]))
    return op.permute_dims(op.matmul(after(op.nn.softmax(change(scores))), v), [0, 2, 1, 3])


def operands(rng, queries, keys, heads=3, key_heads=3, depth=20, channels=24, batch=2):
    shapes = [(queries, heads, depth), (keys, key_heads, depth), (keys, key_heads, channels)]
    return [random_array(rng, (batch, *shape)) for shape in shapes]


def fused(mod, target=TARGETS[0], **knobs):
    mod = schedlib.apply_schedule(mod, target=target, **knobs)
    (row,) = schedlib.explain(mod)
    assert "block_keys" in row.knobs
    assert not row.reason
    return mod


@pytest.mark.parametrize("seed", long_after(3, seeds(6)))
def test_the_operator_with_any_sizes_and_knobs(seed):
    rng = np.random.default_rng(seed)
    queries, keys = sorted(int(n) for n in rng.integers(2, 90, 2))
    key_heads, target = 1 + seed % 2, TARGETS[seed % len(TARGETS)]
    depth, channels = pick(rng, [5, 16, 36]), pick(rng, [3, 32, 70])
    q, k, v = operands(rng, queries, keys, key_heads * (1 + seed % 3), key_heads, depth, channels)
    bias = [random_array(rng, (2, q.shape[2], queries, keys))] if seed % 2 else []
    corner = [None, "TopLeft", "BottomRight"][seed % 3]
    seen = np.tri(queries, keys, {None: keys, "TopLeft": 0}.get(corner, keys - queries), bool)
    mod = relax_model(lambda *x: op.nn.attention(*x, causal_mask=corner), q, k, v, *bias)
    knobs = {"block_queries": int(rng.integers(1, 40)), "block_keys": int(rng.integers(1, 60))}
    if seed % 3 == 0:
        knobs |= {"tile_m": int(rng.integers(1, 6)), "tile_n": pick(rng, [1, 24, 40])}
    wanted = reference(q, k, v, lambda s: np.where(seen, s + sum(bias), -np.inf))
    assert_close(run_model(fused(mod, target, **knobs), q, k, v, *bias, target=target), wanted)


@pytest.mark.parametrize("build", ["operator", "chain"])
def test_one_library_serves_every_length(build):
    rng, open_axes = np.random.default_rng(0), {2: "batch", 7: "queries", 11: "keys"}
    attend = chain if build == "chain" else op.nn.attention
    mod = relax_model(attend, *operands(rng, 7, 11), open_axes=open_axes)
    loaded = schedlib.load(schedlib.compile(fused(mod, block_keys=32, block_queries=16)))
    for batch, queries, keys in [(1, 1, 1), (1, 1, 70), (3, 37, 16), (2, 13, 33), (1, 0, 5)]:
        q, k, v = operands(rng, queries, keys, batch=batch)
        assert_close(loaded(q, k, v)[0], reference(q, k, v))


def masks(queries, keys):
    """Causal, padded on the left, in a window, and at random; each hides some rows wholly."""
    causal = np.tri(queries, keys, dtype=bool)
    window = causal & ~np.tri(queries, keys, -9, bool)
    scattered = np.random.default_rng(0).random((queries, keys)) < 0.1
    for seen in (causal, causal & (np.arange(keys) > 40), window, scattered):
        yield seen
        yield seen & (np.arange(queries) % 17 != 5)[:, None]


def nan_to_zero(weights):
    return op.where(op.isnan(weights), relax.const(0, "float32"), weights)


@pytest.mark.parametrize(
    ("filler", "is_boolean", "is_guarded"),
    [(-np.inf, False, False), (LOWEST, False, False), (LOWEST, True, False), (-np.inf, True, True)],
)
def test_masks_and_wholly_masked_rows(filler, is_boolean, is_guarded):
    q, k, v = operands(np.random.default_rng(0), 75, 83)
    filler = np.float32(filler)

    def attend(q, k, v, mask):
        def change(scores):
            return op.where(mask, scores, relax.const(filler)) if is_boolean else scores + mask

        return chain(q, k, v, change, nan_to_zero if is_guarded else lambda weights: weights)

    def given(seen):
        return seen if is_boolean else np.where(seen, np.float32(0), filler)

    mod = fused(relax_model(attend, q, k, v, given(next(masks(75, 83)))), block_keys=32)
    loaded = schedlib.load(schedlib.compile(mod))
    for seen in masks(75, 83):
        wanted = reference(q, k, v, lambda scores, seen=seen: np.where(seen, scores, filler))
        assert_close(
            loaded(q, k, v, given(seen))[0], np.nan_to_num(wanted) if is_guarded else wanted
        )


def test_hidden_keys_are_never_read():
    q, k, v = operands(np.random.default_rng(0), 12, 200)
    mod = fused(relax_model(lambda *x: op.nn.attention(*x, causal_mask="TopLeft"), q, k, v))
    wanted = reference(q, k, v, lambda scores: np.where(np.tri(12, 200), scores, -np.inf))
    k[:, 16:], v[:, 16:] = np.nan, np.nan
    assert_close(run_model(mod, q, k, v), wanted)


def test_large_scores_and_nan():
    q, k, v = operands(np.random.default_rng(0), 9, 70)
    q, k = np.round(q * 8), np.round(k * 8)  # so that the scores are exact
    q[0, 3, 1, 2], k[1, 50, 2, 0] = np.nan, np.nan
    mod = relax_model(lambda *x: op.nn.attention(*x, scale=tirx.FloatImm("float32", 1)), q, k, v)
    assert_close(run_model(fused(mod, block_keys=16), q, k, v), reference(q, k, v, scale=1))


def test_one_attention_feeds_another():
    q, k, v = operands(np.random.default_rng(0), 9, 30, channels=20)
    mod = schedlib.apply_schedule(relax_model(lambda q, k, v: chain(chain(q, k, v), k, v), q, k, v))
    assert all("block_keys" in row.knobs for row in schedlib.explain(mod))
    assert_close(run_model(mod, q, k, v), reference(reference(q, k, v), k, v))


def test_weights_that_are_also_an_output_stay_in_memory():
    q, k, v = operands(np.random.default_rng(0), 9, 30)
    kept = []

    def attend(*x):
        builder = relax.BlockBuilder.current()
        mixed = chain(*x, after=lambda weights: kept.append(builder.emit(weights)) or kept[0])
        return relax.Tuple([mixed, kept[0]])

    mod = schedlib.apply_schedule(relax_model(attend, q, k, v))
    assert not any("block_keys" in row.knobs for row in schedlib.explain(mod))
    assert_close(run_model(mod, q, k, v)[0], reference(q, k, v))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_users_own_function_is_attention_only_if_its_softmax_is_over_the_keys(axis):

    q, k, v = (te.placeholder((19, 19)) for _ in range(3))
    weights = topi.nn.softmax(topi.tanh(topi.nn.dense(q, k)) * 3.0, axis)
    mod = schedlib.apply_schedule(te.create_prim_func([q, k, v, topi.nn.matmul(weights, v) + q]))
    assert ("block_keys" in schedlib.explain(mod)[0].knobs) == (axis == 1)
    a, b, c = (random_array(np.random.default_rng(n), (19, 19)) for n in range(3))
    powers = np.exp(3 * np.tanh(np.float64(a) @ b.T))
    check(mod, [a, b, c], powers / powers.sum(axis, keepdims=True) @ c + a)


@pytest.mark.skipif(not IS_X86, reason="It schedules for a Zen 4.")
@pytest.mark.parametrize(
    ("queries", "keys", "is_open"), [(37, 75, False), (1, 33, False), (9, 51, True)]
)
def test_bfloat16_operands_take_their_instruction(queries, keys, is_open):
    """A CPU that lacks it runs the portable spelling of the same tiles."""
    q, k, v = operands(np.random.default_rng(keys), queries, keys, depth=16)
    seen = np.tri(queries, keys, keys - queries, bool) | is_open
    bias = relax.const(np.where(seen, 0, LOWEST), "float32")
    masked = (lambda s: s) if is_open else (lambda s: s + bias)
    open_axes = {queries: "m", keys: "n"} if is_open else None
    mod = relax_model(lambda *x: chain(*x, masked), q, k, v, open_axes=open_axes)
    zen_4 = schedlib.resolve_target("llvm -mcpu=znver4 -num-cores 2")
    mod = Pipeline(mod, Options(zen_4, precision="bfloat16", portable=True)).decide().result()
    (row,) = [row for row in schedlib.explain(mod) if "block_keys" in row.knobs]
    assert row.knobs["instruction"] == "vdpbf16ps"
    assert_close(
        run_model(mod, q, k, v), reference(q, k, v, lambda s: np.where(seen, s, -np.inf)), 1e-2
    )


@pytest.mark.parametrize(("queries", "filler"), [(1, -np.inf), (9, LOWEST)])
def test_idle_threads_share_the_keys(queries, filler):
    q, k, v = operands(np.random.default_rng(0), queries, 1100, 2, 2, depth=64, batch=1)
    mask = np.zeros((queries, 1100), "float32")
    mod = relax_model(lambda q, k, v, m: chain(q, k, v, lambda s: s + m), q, k, v, mask)
    mod = fused(mod, {**TARGETS[0].export(), "num-cores": 64})
    assert schedlib.explain(mod)[0].knobs["key_shares"] > 1
    loaded = schedlib.load(schedlib.compile(mod))
    for first, end in ((0, 1100), (700, 1090), (0, 300)):
        mask[:] = np.where((np.arange(1100) >= first) & (np.arange(1100) < end), 0, filler)
        wanted = reference(q, k, v, lambda scores: scores + mask)
        assert_close(loaded(q, k, v, mask)[0], wanted)
    k[:, 400:], v[:, 400:] = np.nan, np.nan  # No share reads what is hidden.
    assert_close(loaded(q, k, v, mask)[0], wanted)
