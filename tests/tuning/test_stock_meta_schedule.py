"""`schedlib.space` under TVM's own tuner, builder, runner, search and database."""

from support import HOST, check_matmul, matmul
from tvm.s_tir import meta_schedule as ms

import schedlib


def test_tune_tir_with_our_space_and_load_what_it_wrote(tmp_path):
    func = matmul(24, 32, 16)
    # The stock builder's workers spend most of its default 30 s on imports.
    builder = ms.builder.LocalBuilder(max_workers=1, timeout_sec=300)
    strategy = ms.search_strategy.EvolutionarySearch(population_size=16, init_min_unmeasured=4)
    space = schedlib.space("dense", HOST, packed=True)
    database = ms.tune_tir(
        func, HOST, str(tmp_path), 3, space=space, builder=builder, strategy=strategy
    )

    found = database.get_all_tuning_records()
    assert len({str(record.trace) for record in found}) == 3
    assert all(float(record.run_secs[0]) < 1 for record in found)
    check_matmul(ms.tir_integration.compile_tir(database, func, HOST).mod)

    loaded = schedlib.load_tuning(func, tmp_path, strict=True)
    (row,) = schedlib.explain(loaded)
    assert (row.origin, row.schedule, row.knobs["packed"]) == ("tuned", "dense", True)
    check_matmul(loaded)
