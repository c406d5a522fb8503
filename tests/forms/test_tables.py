import numpy as np
import pytest
import tvm
from support import assert_close, random_array, relax_model, run_model
from tvm import relax

import schedlib


@pytest.mark.parametrize(
    ("method", "transform", "is_open"),
    [
        ("linear", "half_pixel", True),
        ("nearest_neighbor", "asymmetric", False),
        ("cubic", "align_corners", False),
    ],
)
def test_a_resize_looks_its_places_up(method, transform, is_open):
    x = random_array(np.random.default_rng(0), (2, 3, 7, 19))

    def resize(x):
        size = (x.ty.shape[2] * 4, 11)
        return relax.op.image.resize2d(
            x,
            size,
            method=method,
            coordinate_transformation_mode=transform,
            rounding_method="floor",
        )

    mod = relax_model(resize, x, open_axes={7: "height"} if is_open else None)
    scheduled = schedlib.apply_schedule(mod)
    assert ("floor" in scheduled["resize2d_by_tables"].script()) == is_open
    assert_close(run_model(schedlib.compile(mod), x), run_model(tvm.compile(mod, "llvm"), x))
