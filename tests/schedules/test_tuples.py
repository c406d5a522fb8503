"""Computes with several outputs, alone and around products and pools."""

import numpy as np
import pytest
from scipy.special import erf
from support import check, check_against_unscheduled, long_after, random_inputs, scheduled
from tuple_cases import CASES, activation
from tvm import ir, te, topi

import schedlib
from schedlib.analysis.ir import find, op_name
from schedlib.canonical import canonical


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "knobs", [{}, {"parallel": True, "unroll": False}], ids=["default", "pinned"]
)
def test_agrees_with_the_unscheduled_build(name, knobs):
    family, tensors, _ = CASES[name]()
    check_against_unscheduled(tensors, family, **knobs)


@pytest.mark.parametrize("name", CASES)
def test_a_shared_term_is_written_once(name):
    func = te.create_prim_func(CASES[name]()[1])
    assert [*map(op_name, find(func.body, ir.Call))].count("erf") > 1
    assert [*map(op_name, find(canonical(func).body, ir.Call))].count("erf") == 1


def test_a_shared_term_stays_under_its_guard():
    table, at = te.placeholder((5,)), te.placeholder((40,), "int32")

    def element(i):
        term = te.erf(table[at[i]])
        return [te.if_then_else(at[i] < 5, term + n, 0.0) for n in (1, 2)]

    mod = scheduled(te.create_prim_func([table, at, *te.compute((40,), element)]), "elementwise")
    x, rows = np.float32(np.arange(5)), np.int32([0, 3, 2**30, 4] * 10)
    check(mod, [x, rows], *(np.where(rows < 5, erf(x[rows % 5]) + n, 0) for n in (1, 2)))


def test_a_function_that_needs_no_respelling_is_left_as_it_is():
    x = te.placeholder((8, 20))
    func = te.create_prim_func([x, topi.nn.softmax(x)])
    assert canonical(func).same_as(func)


def test_a_users_own_schedule_sees_its_own_blocks():
    x = te.placeholder((8, 20))
    func, seen = te.create_prim_func([x, *activation(x, x)]), []
    schedlib.apply_schedule(func, lambda sch: seen.append(sch.get_sblock("activation_v1")))
    assert seen


@pytest.mark.parametrize("length", long_after(2, [4, 30, 200]))
def test_a_long_chain_of_reuse(length):
    x = y = te.placeholder((4, 37))
    (data,) = random_inputs(te.create_prim_func([x]), 1)
    wanted = np.float64(data)
    for _ in range(length):
        y = topi.maximum(y + topi.tanh(y) * 0.01, -y)
        wanted = np.maximum(wanted + np.tanh(wanted) * 0.01, -wanted)
    check(scheduled(te.create_prim_func([x, y]), "elementwise"), [data], wanted)
