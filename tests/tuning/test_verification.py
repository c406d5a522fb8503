import numpy as np
import pytest
import tvm
from support import matmul
from tvm import te, topi

from schedlib.tuning.verification import set_exam


def exam_of(func):
    return set_exam(tvm.ir.save_json(func))


@pytest.mark.parametrize("depth", [3, 300, 30_000])
def test_rounding_passes_but_one_missing_term_does_not(depth):
    exam = exam_of(matmul(20, 20, depth))
    a, b, poisoned = exam.arguments
    assert exam.mistake(lambda _: np.float32(np.float64(a) @ b)) is None
    assert exam.mistake(lambda _: a[:, ::-1] @ b[::-1]) is None
    assert "are wrong" in exam.mistake(lambda _: a[:, 1:] @ b[1:])
    assert "400 of 400" in exam.mistake(lambda _: poisoned)
    assert "400 of 400" in exam.mistake(lambda _: np.full((20, 20), np.nan, "float32"))


def test_integers_must_be_exact():
    exam = exam_of(matmul(20, 20, 3000, "int32"))
    product = exam.arguments[0] @ exam.arguments[1]
    assert exam.mistake(lambda _: product) is None
    product[3, 4] += 1
    assert "at [3, 4]" in exam.mistake(lambda _: product)


def test_a_function_that_needs_positive_inputs_gets_them():
    x = te.placeholder((100,))
    exam = exam_of(te.create_prim_func([x, topi.log(x)]))
    assert np.isfinite(exam.answers[1].values).all()
