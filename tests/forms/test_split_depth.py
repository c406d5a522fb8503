import numpy as np
import pytest
from support import HOST, assert_close, random_array, relax_model
from tvm import relax

import schedlib
from schedlib.api import planned

op, RNG = relax.op, np.random.default_rng(0)
MANY_CORES = schedlib.resolve_target({**HOST.export(), "num-cores": 48})
WEIGHTS = random_array(RNG, (9000, 37)) / np.float32(100)
CASES = {
    "constant weights": (
        [(3, 9000)],
        lambda x: op.nn.relu(op.matmul(x, relax.const(WEIGHTS))),
        lambda x: np.maximum(x @ WEIGHTS, 0),
    ),
    "two inputs": ([(1, 2, 30030), (30030, 5)], op.matmul, np.matmul),
    "one sum": ([(7, 70000)], op.sum, np.sum),
    "a mean of columns": ([(50000, 9)], lambda x: op.mean(x, 0), lambda x: x.mean(0)),
}


def compiled(build, arrays, target):
    pipeline = planned(relax_model(build, *arrays), target, builds=True)
    is_split = any("partial sums" in o.row.reason for o in pipeline.outcomes.values())
    return schedlib.load(pipeline.build()[0]), is_split


@pytest.mark.parametrize("case", CASES)
def test_a_long_sum_of_few_results_is_shared_among_threads(case):
    shapes, build, wanted = CASES[case]
    arrays = [random_array(RNG, shape) + np.float32(0.5) for shape in shapes]
    model, is_split = compiled(build, arrays, MANY_CORES)
    assert is_split
    assert_close(model(*arrays)[0], wanted(*map(np.float64, arrays)).astype("float32"))


@pytest.mark.parametrize("shapes", [[(300, 4096), (4096, 64)], [(1, 300), (300, 5)]])
def test_not_if_it_has_enough_tiles_or_little_work(shapes):
    assert not compiled(op.matmul, [np.zeros(s, "float32") for s in shapes], MANY_CORES)[1]
