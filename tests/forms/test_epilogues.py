import numpy as np
import pytest
from support import assert_close, random_array, relax_model, run_model
from tvm import relax

import schedlib

op, RNG = relax.op, np.random.default_rng(0)


def weights(*shape):
    return relax.const(random_array(RNG, shape) / np.float32(shape[-1]))


def flat_product(x, outs):
    """As GPT-2's layers do."""
    batch, length, width = x.ty.shape
    flat = op.matmul(op.reshape(x, [batch * length, width]), weights(int(width), outs))
    return relax.BlockBuilder.current().emit(
        op.reshape(flat + weights(outs), [batch, length, outs])
    )


def block(x):
    wide = relax.BlockBuilder.current().emit(op.nn.gelu_tanh(flat_product(x, 40)))
    return flat_product(wide, 12) * weights(12) + x


def by_position(x):
    return flat_product(x, 12) + weights(7, 12)


def read_twice(x):
    return op.matmul(op.exp(y := flat_product(x, 12)), op.permute_dims(y, [0, 2, 1]))


def compare(mod, x):
    """Returns the names of its functions."""
    assert_close(schedlib.load(schedlib.compile(mod))(x)[0], run_model(mod, x))
    return [row.function for row in schedlib.explain(schedlib.apply_schedule(mod))]


@pytest.mark.parametrize("open_axes", [None, {3: "batch", 7: "length"}])
def test_an_epilogue_runs_in_its_product_across_a_reshape(open_axes):
    x = random_array(RNG, (3, 7, 12))
    names = compare(relax_model(block, x, open_axes=open_axes), x)
    assert len(names) == 2 and all("matmul" in name for name in names)


@pytest.mark.parametrize("build", [by_position, read_twice])
def test_one_that_needs_the_reshaped_axes_or_shares_the_product_stays(build):
    x = random_array(RNG, (3, 7, 12))
    assert not all("matmul" in name for name in compare(relax_model(build, x), x))


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "settings"),
    [
        ((2, 1, 1003), (70, 1, 10), {"strides": 5}),
        ((1, 5, 6, 101), (37, 5, 1, 1), {}),
        ((1, 3, 9, 61), (20, 3, 7, 7), {"strides": 2, "padding": 3}),
        ((2, 19, 5, 59), (19, 1, 3, 3), {"groups": 19, "padding": 1}),
    ],
)
def test_a_shallow_convolution_writes_channels_first(shape, kernel, settings, is_open):
    conv, x = op.nn.conv1d if len(shape) == 3 else op.nn.conv2d, random_array(RNG, shape)
    open_axes = {shape[-1]: "width"} if is_open else None
    mod = relax_model(
        lambda x: op.nn.relu(conv(x, weights(*kernel), **settings)), x, open_axes=open_axes
    )
    names = compare(mod, x)
    assert any("conv" in name and "transpose" in name for name in names)
    assert len(names) == (1 if shape[1] <= 3 else 2)  # An image is read as it is, too.


def test_a_convolution_is_left_for_winograds_form():
    x = random_array(RNG, (1, 16, 12, 12))
    mod = relax_model(lambda x: op.nn.conv2d(x, weights(16, 16, 3, 3), padding=1), x)
    assert not any("conv" in name and "transpose" in name for name in compare(mod, x))
