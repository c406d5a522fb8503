"""The forms that do not store what is gathered: direct scatters, and routed products."""

import numpy as np
import pytest
from support import assert_close, long_after, random_array, relax_model, run_model
from tvm import te
from tvm.relax import BlockBuilder, const, op

import schedlib

RNG = np.random.default_rng(0)
X, VALUES = random_array(RNG, (11, 20)), random_array(RNG, (40, 20))
ROWS, SOURCES = RNG.integers(-11, 5, 40), RNG.integers(0, 11, 40)


def flat(offsets):
    """As the front ends spell `index_add`."""

    def build(x, rows, values):
        def look_up(table, rows):
            return te.compute((rows.shape[0], 20), lambda i, j: table[rows[i] % 11, j])

        places = BlockBuilder.current().emit_te(look_up, const(offsets.reshape(11, 20)), rows)
        flattened = (op.reshape(each, [-1]) for each in (x, places, values))
        return op.reshape(op.scatter_elements(*flattened, 0, "add"), (11, 20))

    return build


def functions_of(mod):
    return [row.function for row in schedlib.explain(schedlib.apply_schedule(mod))]


@pytest.mark.parametrize("is_in_order", [True, False])
def test_a_flat_scatter_goes_by_rows_if_its_table_holds_offsets(is_in_order):
    offsets = np.arange(220) if is_in_order else RNG.permutation(220)
    mod, wanted = relax_model(flat(offsets), X, ROWS, VALUES), X.copy()
    assert (functions_of(mod) == ["direct_scatter"]) == is_in_order
    np.add.at(wanted.ravel(), offsets.reshape(11, 20)[ROWS], VALUES)
    assert_close(run_model(schedlib.compile(mod), X, ROWS, VALUES), wanted)


@pytest.mark.parametrize("open_axes", long_after(1, [None, {40: "edges"}]))
def test_messages_are_gathered_and_added_in_one_pass(open_axes):
    def build(x, rows, sources):
        spread = op.broadcast_to(op.expand_dims(rows, 1), (rows.ty.shape[0], 20))
        return op.scatter_elements(x, spread, op.take(x, sources, 0), 0, "add")

    mod, wanted = relax_model(build, X, ROWS, SOURCES, open_axes=open_axes), X.copy()
    assert "direct_scatter" in functions_of(mod) and "take" not in functions_of(mod)
    np.add.at(wanted, ROWS, X[SOURCES])
    assert_close(run_model(built := schedlib.compile(mod), X, ROWS, SOURCES), wanted)
    for inputs in ([ROWS + 11, SOURCES], [ROWS, SOURCES + 11]):
        with pytest.raises(IndexError, match="out of range"):
            run_model(built, X, *inputs)


@pytest.mark.long
def test_a_product_reads_gathered_weights_in_place():
    def build(x, w, chosen):
        return op.matmul(op.expand_dims(x, 1), op.take(w, chosen, 0))

    inputs = VALUES, random_array(RNG, (3, 20, 17)), SOURCES % 3
    mod = relax_model(build, *inputs)
    assert "routed_product" in functions_of(mod)
    assert_close(run_model(schedlib.compile(mod), *inputs), VALUES[:, None] @ inputs[1][inputs[2]])
    schedlib.verify(mod, inputs=inputs)
