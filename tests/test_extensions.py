"""What is added from outside the package's files is applied, tuned and reloaded."""

import json
from dataclasses import replace

import extensions
import numpy as np
import pytest
from onnx_models import Net, reference
from support import (
    assert_close,
    check,
    check_matmul,
    matmul,
    random_array,
    random_inputs,
    run_model,
)
from tvm import te
from tvm.relax.frontend.onnx import from_onnx

import schedlib
from schedlib.api import planned
from schedlib.cli import main
from schedlib.database.journal import Final
from schedlib.database.work_dir import WorkDir
from schedlib.forms import FORMS
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.kernels import RULES
from schedlib.schedules.rule import Rule, size


def int16_matmul(m=37, n=50, depth=71):
    a, b = te.placeholder((m, depth), "int16"), te.placeholder((depth, n), "int16")
    k = te.reduce_axis((0, depth))
    c = te.compute(
        (m, n), lambda i, j: te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), k)
    )
    return te.create_prim_func([a, b, c])


def test_a_micro_kernel(monkeypatch, tmp_path):
    monkeypatch.setitem(MICRO_KERNELS, "pairs", extensions.PAIRS)
    func = int16_matmul()
    applied = schedlib.apply_schedule(func)
    schedlib.tune(func, work_dir=tmp_path, max_trials=3, progress=False, instruction="pairs")
    loaded = schedlib.load_tuning(func, tmp_path, strict=True)
    a, b = random_inputs(func, 2)
    for mod, origin in ((applied, "default"), (loaded, "tuned")):
        (row,) = schedlib.explain(mod)
        assert (row.origin, row.knobs["instruction"]) == (origin, "pairs")
        assert "T.Shuffle" in mod.script()
        check(mod, [a, b], np.int64(a) @ b)


def test_the_tuner_runs_what_a_micro_kernel_emits(monkeypatch, tmp_path):
    wrong = replace(extensions.PAIRS, emit=extensions.subtract_pairs)
    monkeypatch.setitem(MICRO_KERNELS, "pairs", wrong)
    with pytest.raises(schedlib.SchedlibError, match="The first was wrong"):
        schedlib.tune(int16_matmul(), work_dir=tmp_path, max_trials=1, progress=False)


def set_times(path, of_forms, of_others):
    """As a final would, so that no test hangs on which is really faster."""
    with WorkDir(path, create=True) as work_dir:
        for record in work_dir.records():
            seconds = of_forms if record.recipe.form else of_others
            work_dir.note(Final(record.trial, {record.trial: seconds}))


def test_a_form_that_only_compile_may_take(monkeypatch, tmp_path, capsys):
    form, functions = extensions.TRANSPOSED, 2
    monkeypatch.setitem(FORMS, form.name, form)
    n = Net(9, 20)
    model = n.model(n("MatMul", n("MatMul", "x", n.weight(20, 33)), n.weight(33, 17)))
    mod, x = from_onnx(model), random_array(np.random.default_rng(0), n.shape)

    def in_the_form(result):
        assert_close(run_model(result, x), reference(model, x)[0])
        return [row.origin for row in schedlib.explain(result) if form.description in row.reason]

    assert in_the_form(planned(mod, None, builds=True).result()) == ["default"] * functions
    assert not in_the_form(schedlib.apply_schedule(mod))
    assert not in_the_form(schedlib.tune(mod, work_dir=tmp_path, max_trials=4, progress=False))

    set_times(tmp_path, of_forms=1e-6, of_others=2e-6)
    assert in_the_form(planned(mod, None, tmp_path, builds=True).result()) == ["tuned"] * functions
    assert not in_the_form(schedlib.load_tuning(mod, tmp_path, strict=True))
    set_times(tmp_path, of_forms=5e-6, of_others=2e-6)
    assert not in_the_form(planned(mod, None, tmp_path, builds=True).result())

    main(["show", str(tmp_path), "--json"])
    assert [row["form"] for row in json.loads(capsys.readouterr().out)].count(
        form.name
    ) == functions


@pytest.mark.long
def test_a_form_is_verified_against_what_it_replaces(monkeypatch):
    form = extensions.TRANSPOSED
    monkeypatch.setitem(FORMS, form.name, form)
    n = Net(9, 20)
    mod = from_onnx(n.model(n("MatMul", n("MatMul", "x", n.weight(20, 33)), n.weight(33, 17))))
    report = schedlib.verify(mod, inputs=[random_array(np.random.default_rng(0), n.shape)])
    assert {row.reason for row in report} == {f"in {form.description}; verified"}


def test_a_form_that_keeps_the_signature_serves_every_call(monkeypatch):
    monkeypatch.setitem(FORMS, "swapped", extensions.SWAPPED)
    mod = schedlib.apply_schedule(matmul(9, 20, 33))
    assert schedlib.explain(mod)[0].reason == "in the swapped form"
    check_matmul(mod)
    assert schedlib.explain(schedlib.apply_schedule(matmul(9, 20, 33), tile_m=2))[0].reason == ""


class ShortRows(Rule):
    families = ("dense",)
    chunk = size(4, [2, 4, 8])

    @classmethod
    def match(cls, program, stage):
        if stage.spatial[-1].size > 3:
            raise schedlib.DoesNotFit("its rows are long")
        return stage

    def apply(self):
        rows = self.program.loops(self.view)[self.view.spatial[0]]
        self.program.take(self.view)
        self.program.sch.unroll(self.program.sch.split(rows, [None, self.chunk])[1])


def test_a_rule(monkeypatch):
    monkeypatch.setitem(RULES, "llvm", (ShortRows, *RULES["llvm"]))
    short, long = (schedlib.apply_schedule(matmul(9, n, 7), chunk=2) for n in (3, 30))
    assert schedlib.explain(short)[0].knobs == {"chunk": 2}
    assert "tile_n" in schedlib.explain(long)[0].knobs
    check_matmul(short)
