import numpy as np
import pytest
from support import IS_X86, check, conv_3x3, random_inputs

import schedlib
from schedlib.forms.whole_groups import WHOLE_GROUPS
from schedlib.graph.form import Context

ZEN_4 = schedlib.resolve_target("llvm -mtriple=x86_64-linux-gnu -mcpu=znver4 -num-cores 2")


@pytest.mark.skipif(not IS_X86, reason="the groups are x86's")
@pytest.mark.parametrize(("channels", "pays"), [(3, True), (5, True), (35, False)])
def test_channels_are_filled_up_and_the_sums_stay_exact(channels, pays):
    func, reference = conv_3x3(channels, 19, "uint8")
    rewrite = WHOLE_GROUPS.rewrite(func, Context(ZEN_4, [1]))
    x, w = random_inputs(func, 2)
    filled = rewrite.converters[1](w)
    assert (filled.shape[2], rewrite.pays) == (4 * int(np.ceil(channels / 4)), pays)
    check(schedlib.apply_schedule(rewrite.code), [x, filled], reference(x, w))


@pytest.mark.parametrize(("channels", "dtype"), [(8, "uint8"), (3, "float32")])
def test_it_leaves_alone_what_has_no_group_to_fill(channels, dtype):
    assert WHOLE_GROUPS.rewrite(conv_3x3(channels, 19, dtype)[0], Context(ZEN_4, [1])) is None
