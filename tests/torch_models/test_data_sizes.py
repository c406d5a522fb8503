"""Sizes that depend on the data, or that an export leaves open in unusual places."""

import numpy as np
import pytest
from torch_checks import Calls, normal, torch

import schedlib

Dim = torch.export.Dim
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:Some functions will be slow")]


def agrees(model, *inputs, dynamic_shapes=None):
    """It is exported on the first input, and run on all."""
    ours = schedlib.load(
        schedlib.compile(schedlib.from_torch(model, inputs[0], dynamic_shapes=dynamic_shapes))
    )
    for x in inputs:
        wanted = torch.utils._pytree.tree_leaves(model(x))
        for got, expected in zip(ours(x), wanted, strict=True):
            assert got.shape == expected.shape
            np.testing.assert_allclose(got, expected.detach(), 1e-4, 1e-5)


def some_all_and_none():
    x = normal(30, 4)
    return x, x.abs(), -x.abs()


def test_masks_that_read():
    def function(x):
        return (
            x[x[:, 0] > 0],
            x[x > 0],
            x[:, x[0] > 0],
            (x > 1).nonzero(),
            x.masked_select(x[0] > 0),
        )

    agrees(Calls(function), *some_all_and_none())


def test_masks_that_write():
    def function(x):
        inside, out, rows = x.abs() <= 1, torch.zeros_like(x), x.clone()
        out[~inside] = x[~inside]
        out[inside] = x[inside] * 2
        rows[x[:, 1] > 0] = x[0]
        return out, rows

    agrees(Calls(function), *some_all_and_none())


def test_a_detectors_last_steps():
    def function(x):
        kept = x[x[:, 0] > 0]
        best = kept[kept[:, 1].argsort(descending=True)][:5]
        return best, x[: (x[:, 2] > 0).sum().item()]

    agrees(Calls(function), *some_all_and_none())


def test_instance_norm_of_any_batch():
    model = torch.nn.InstanceNorm2d(4, affine=True).eval()
    agrees(model, normal(2, 4, 5, 5), normal(3, 4, 5, 5), dynamic_shapes=({0: Dim("batch")},))


def test_a_fixed_cache_whose_lengths_were_exported_apart():
    def step(x, keys, values):
        keys, values = torch.cat([keys, x], 2), torch.cat([values, x * 2], 2)
        return torch.nn.functional.scaled_dot_product_attention(x, keys, values), keys, values

    def layers(tensors):
        x, *first = step(*tensors[:3])
        x, *second = step(x, *tensors[3:])
        return x, *first, *second

    x, *caches = tensors = [normal(1, 2, 3, 16), *map(torch.clone, normal(4, 1, 2, 5, 16))]
    shapes = ([{2: Dim.DYNAMIC}] * 5,)
    mod = schedlib.from_torch(Calls(layers), (tensors,), dynamic_shapes=shapes)
    model = schedlib.load(schedlib.compile(schedlib.with_fixed_cache(mod, 12)))
    padded = [torch.nn.functional.pad(cache, (0, 0, 0, 7)) for cache in caches]
    np.testing.assert_allclose(model(x, *padded, np.array([5]))[0], layers(tensors)[0], 1e-4, 1e-5)
