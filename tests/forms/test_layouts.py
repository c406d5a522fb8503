import numpy as np
import pytest
import tvm
from support import assert_close, random_array, relax_model, run_model
from tvm import relax

import schedlib

op, RNG = relax.op, np.random.default_rng(0)


def weights(*shape):
    return relax.const(random_array(RNG, shape) / np.float32(shape[1]))


def conv(x, ins, outs, **settings):
    return op.nn.conv2d(x, weights(outs, ins, 3, 3), padding=1, **settings)


def tokens_and_images(x):
    """As SegFormer's blocks do."""
    batch = x.ty.shape[0]
    image = op.reshape(
        op.permute_dims(op.matmul(x, weights(12, 20)) + weights(1, 20), [0, 2, 1]),
        [batch, 20, 5, 7],
    )
    flat = op.nn.gelu(op.reshape(conv(image, 1, 20, groups=20), [batch, 20, 35]))
    return op.matmul(op.permute_dims(flat, [0, 2, 1]), weights(20, 12)) + x


def growing(x):
    """As a U-Net's decoder does."""
    small, skip = conv(x, 3, 6, strides=2), conv(x, 3, 5)
    grown = op.nn.conv2d_transpose(small, weights(6, 4, 2, 2), strides=2)
    return conv(op.concat([skip, grown, op.image.resize2d(small, (8, 10))], 1), 15, 7)


def both_layouts(x):
    turned = op.nn.relu(op.permute_dims(op.matmul(x, weights(12, 20)) + weights(1, 20), [0, 2, 1]))
    turned = relax.BlockBuilder.current().emit(op.reshape(turned, [2, 20, 5, 7]))
    mixed = op.reshape(turned, [2, 100, 7])  # These axes do not lie together in the source.
    return op.concat(
        [op.reshape(y, [2, n]) for y, n in ((conv(turned, 20, 3), 105), (op.exp(mixed), 700))], 1
    )


def lone_transposes(mod):
    names = [row.function for row in schedlib.explain(mod)]
    return sum(name.rstrip("0123456789") == "transpose" for name in names)


@pytest.mark.parametrize(
    ("build", "shape", "open_axes", "left"),
    [
        (tokens_and_images, (2, 35, 12), None, 0),
        (tokens_and_images, (2, 35, 12), {2: "batch"}, 0),
        (growing, (1, 3, 8, 10), None, 1),  # of the output
        (both_layouts, (2, 35, 12), None, 2),
    ],
)
def test_transposes_go_and_results_stay(build, shape, open_axes, left):
    x = random_array(RNG, shape)
    mod = relax_model(build, x, open_axes=open_axes)
    scheduled = schedlib.apply_schedule(mod)
    assert lone_transposes(scheduled) == left
    assert_close(run_model(scheduled, x), run_model(tvm.compile(mod, "llvm"), x))


def test_a_graph_with_nothing_to_gain_keeps_its_functions():
    mod = relax_model(
        lambda x: conv(op.nn.relu(conv(x * x, 3, 6)), 6, 4), np.zeros((1, 3, 8, 8), "f")
    )
    names = [
        {v.name_hint for v in m.get_global_vars()}
        for m in (schedlib.prepare(mod), schedlib.apply_schedule(mod))
    ]
    assert names[0] == names[1]


@pytest.mark.long
@pytest.mark.parametrize("functions", [None, "*"], ids=["regrouped", "as prepared"])
def test_a_work_dir_opens_in_the_form_that_it_was_tuned_in(tmp_path, functions):
    x = random_array(RNG, (2, 35, 12))
    mod = relax_model(tokens_and_images, x)
    tuned = schedlib.tune(
        mod, work_dir=tmp_path, functions=functions, max_trials=12, progress=False
    )
    assert (lone_transposes(tuned) == 0) == (functions is None)
    for given in (mod, schedlib.prepare(mod)):
        loaded = schedlib.load_tuning(given, tmp_path, strict=True)
        rows = [row for row in schedlib.explain(loaded) if "taken its place" not in row.reason]
        assert {row.function for row in rows} == {row.function for row in schedlib.explain(tuned)}
        assert {row.origin for row in rows} == {"tuned"}


def test_a_prepared_modules_functions_all_survive():
    x = random_array(RNG, (2, 35, 12))
    prepared = schedlib.prepare(relax_model(tokens_and_images, x))
    scheduled = schedlib.apply_schedule(prepared)
    assert all(variable.name_hint in scheduled for variable in prepared.get_global_vars())
    assert "transpose" not in scheduled["main"].script()
    assert_close(run_model(scheduled, x), run_model(prepared, x))
