"""Generated programs. Hypothesis shrinks a failure, and prints the small program that is left."""

import os

import pytest
from generated_checks import (
    check_cuda_program,
    check_irregular_program,
    check_relax_graph,
    check_te_program,
)
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st
from support import SCALE

# The same programs in every run, unless this says otherwise.
FIRST_SEED = int(os.environ.get("SCHEDLIB_TEST_SEED", "0"))


def run(check, count, number):
    @seed(FIRST_SEED + number)
    @settings(
        max_examples=count * SCALE,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(note_method_calls=False, use_true_random=False))
    def program(chance):
        check(chance, say=note)

    program()


@pytest.mark.parametrize(
    ("check", "count"),
    [(check_te_program, 24), (check_relax_graph, 5), (check_irregular_program, 8)],
)
def test_a_few_dozen(check, count):
    run(check, count, 0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("check", "count"),
    [
        (check_te_program, 80),
        (check_relax_graph, 12),
        (check_cuda_program, 10),
        (check_irregular_program, 50),
    ],
)
def test_a_hundred_more(check, count):
    run(check, count, 1)
