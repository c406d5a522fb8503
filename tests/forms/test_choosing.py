"""A form over several calls is checked, raced and named, whatever it rewrites."""

import extensions
import numpy as np
import pytest
from onnx_models import one_node, transformer
from stored import store_as_a_stock_tuner
from support import assert_close, random_array, relax_model, run_model
from tvm import ir, relax

import schedlib
from schedlib import SchedlibError, SchedlibWarning
from schedlib.api import planned
from schedlib.database import upkeep
from schedlib.database.work_dir import JOURNAL, WorkDir
from schedlib.forms import FORMS, concatenations, integers
from schedlib.graph.differences import changed_regions
from schedlib.graph.form import Form, Level
from schedlib.graph.rewriter import rewrite_graph
from schedlib.tuning.budget import OutOfTime
from schedlib.tuning.evidence import Gain
from schedlib.tuning.referee import Examiner
from schedlib.tuning.region_checks import region_mistake, region_reference

op, RNG = relax.op, np.random.default_rng(0)
X = random_array(RNG, (9, 20))


def weights(*shape):
    return relax.const(random_array(RNG, shape))


def two_products(middle=33):
    return relax_model(
        lambda x: op.matmul(op.matmul(x, weights(20, middle)), weights(middle, 17)), X
    )


def side_by_side():
    return relax_model(lambda x: op.concat([op.matmul(x, weights(20, 32)) for _ in "ab"], 1), X)


def quantized_product():
    x, w = RNG.integers(0, 256, (9, 20)).astype("uint8"), RNG.integers(-99, 99, (20, 17))
    model = one_node("MatMulInteger", x, w.astype("int8"), np.uint8(7))
    return schedlib.from_onnx(model), x


def tune(mod, path, max_trials=1, **options):
    return schedlib.tune(mod, work_dir=path, max_trials=max_trials, progress=False, **options)


def names(mod):
    return {row.function for row in schedlib.explain(mod) if "taken its place" not in row.reason}


def findings(path, form):
    with WorkDir(path) as work_dir:
        return [verdict.finding for verdict in work_dir.journal.verdicts.get(form, [])]


def forms_of(mod, path=None):
    pipeline = planned(mod, None, path, builds=True)
    return [change.form.name for change in pipeline.forms.all_changes(pipeline.mod)]


def test_verify_and_tune_catch_a_wrong_form_over_several_calls(monkeypatch, tmp_path):
    monkeypatch.setitem(FORMS, "merged", extensions.WRONGLY_MERGED)
    mod, path = two_products(), tmp_path / "tuned"
    with pytest.raises(SchedlibError, match="form 'merged': in place of matmul1, .* are wrong"):
        schedlib.verify(mod)
    with pytest.warns(SchedlibWarning, match="not in one function, since it is wrong"):
        tuned = tune(mod, path, max_trials=2)
    upkeep.merge([path], tmp_path / "copy")
    for result in (tuned, schedlib.load_tuning(mod, tmp_path / "copy", strict=True)):
        assert names(result) == {"matmul", "matmul1"}
    assert_close(run_model(schedlib.compile(mod, work_dir=path), X), run_model(mod, X))
    assert (forms_of(two_products(40), path), forms_of(two_products(40))) == ([], ["merged"])


@pytest.mark.long
def test_a_sound_one_is_verified_checked_once_and_loaded(monkeypatch, tmp_path):
    monkeypatch.setitem(FORMS, "merged", extensions.MERGED)
    mod = two_products()
    assert [(row.function, row.reason) for row in schedlib.verify(mod)] == [("both", "verified")]
    tune(mod, tmp_path)
    tune(mod, tmp_path, max_trials=2, functions="*")  # More records for the other graph.
    assert findings(tmp_path, "merged") == ["open", "taken"]
    assert names(schedlib.load_tuning(two_products(), tmp_path, strict=True)) == {"both"}


@pytest.mark.long
def test_a_call_that_cannot_take_a_form_leaves_it_out_until_one_can(monkeypatch, tmp_path):
    monkeypatch.setitem(FORMS, "merged", extensions.MERGED)
    mod = two_products()
    tune(mod, tmp_path, functions="matmul")
    assert (findings(tmp_path, "merged"), forms_of(mod, tmp_path)) == (["left out"], [])
    tune(mod, tmp_path)
    assert forms_of(mod, tmp_path) == ["merged"]


@pytest.mark.long
@pytest.mark.parametrize(("ratio", "finding"), [(1.05, "taken"), (1.5, "slower")])
def test_a_form_that_is_clearly_slower_is_dropped(monkeypatch, tmp_path, ratio, finding):
    monkeypatch.setitem(FORMS, "merged", extensions.MERGED)
    monkeypatch.setattr("schedlib.tuning.referee._WORTH_A_RACE", 0)
    monkeypatch.setattr("schedlib.tuning.racing.Race.gain", lambda *_: Gain(np.log(ratio), 0))
    tuned = tune(mod := two_products(), tmp_path, max_trials=2)
    assert findings(tmp_path, "merged")[-1] == finding
    assert names(tuned) == names(schedlib.load_tuning(mod, tmp_path, strict=True))
    assert ("both" in names(tuned)) == (finding == "taken")


@pytest.mark.long
@pytest.mark.parametrize(
    ("form", "make"), [("integers", lambda: quantized_product()[0]), ("in place", side_by_side)]
)
def test_forms_before_and_after_the_schedules_race_too(monkeypatch, tmp_path, form, make):
    monkeypatch.setattr("schedlib.tuning.referee._WORTH_A_RACE", 0)
    monkeypatch.setattr("schedlib.tuning.racing.Race.gain", lambda *_: Gain(1, 0))
    tune(mod := make(), tmp_path, max_trials=4)
    assert (findings(tmp_path, form)[-1], forms_of(mod, tmp_path)) == ("slower", [])
    assert "_in_place" not in schedlib.compile(mod, work_dir=tmp_path).as_text()


@pytest.mark.long
def test_checks_that_the_budget_cut_short_carry_on(monkeypatch, tmp_path):
    def halves(x):
        return op.concat([op.matmul(x, weights(20, 32)) for _ in "ab"], 0)

    mod, checked = relax_model(lambda x: relax.Tuple([halves(x), halves(op.concat([x, x]))]), X), []

    def one_in_each_call(_, change, region):
        if len(checked) > calls:
            raise OutOfTime
        checked.append(region.elements)

    monkeypatch.setattr(Examiner, "mistake", one_in_each_call)
    for calls in range(2):  # noqa: B007
        tune(mod, tmp_path)
    assert len(set(checked)) == 2 and findings(tmp_path, "in place") == ["open", "open", "taken"]


@pytest.mark.long
def test_a_wrong_integer_form_is_caught(monkeypatch, tmp_path):
    sums = integers.Matmul.weight_sums
    monkeypatch.setattr(integers.Matmul, "weight_sums", lambda *x: sums(*x) + 1)
    mod, x = quantized_product()
    with pytest.raises(SchedlibError, match="form 'integers'"):
        schedlib.verify(mod)
    with pytest.warns(SchedlibWarning, match="not in integers, since it is wrong"):
        tune(mod, tmp_path, max_trials=4)
    assert_close(run_model(schedlib.compile(mod, work_dir=tmp_path), x), run_model(mod, x))


@pytest.mark.long
def test_a_wrong_concatenation_is_caught(monkeypatch, tmp_path):
    move = concatenations._writing_into
    monkeypatch.setattr(concatenations, "_writing_into", lambda *x: move(*x[:-1], 32 - x[-1]))
    mod = side_by_side()
    with pytest.raises(SchedlibError, match="form 'in place'"):
        schedlib.verify(mod)
    with pytest.warns(SchedlibWarning, match="concatenates in place, since it is wrong"):
        tune(mod, tmp_path, max_trials=2)
    assert_close(run_model(schedlib.compile(mod, work_dir=tmp_path), X), run_model(mod, X))


@pytest.mark.parametrize("level", Level)
def test_a_form_that_raises_costs_a_warning(monkeypatch, level):
    monkeypatch.setitem(FORMS, "bad", Form("bad", "a bad form", level, lambda: None, "dense"))
    with pytest.warns(SchedlibWarning, match="not in a bad form.*a bug in schedlib: TypeError"):
        built = schedlib.compile(mod := two_products())
    assert_close(run_model(built, X), run_model(mod, X))


@pytest.mark.parametrize("keeps_the_sum", [False, True])
def test_both_sides_of_a_region_start_from_the_same_values(keeps_the_sum):
    def layers(x):
        emit = relax.BlockBuilder.current().emit
        doubled = emit(x + x)
        return op.tanh(op.subtract(emit(op.cos(x * x)), doubled) * op.sin(doubled))

    def past_the_sum(graph, call):
        if call.op.name != "relax.subtract":
            return None
        (other, doubled), x = call.args, graph.producer(call.args[1], "add").args[0]
        return other - x - (doubled - x if keeps_the_sum else x)

    mod = relax_model(layers, X)
    (region,) = changed_regions(mod, rewrite_graph(mod, past_the_sum))
    assert "cos" not in region.before.script()
    inputs = [random_array(RNG, X.shape) for _ in region.before["main"].params]
    assert_close(run_model(region.after, *inputs), run_model(region.before, *inputs))


def test_layers_that_share_a_mask_are_one_small_region():
    def layers(x):
        emit = relax.BlockBuilder.current().emit
        places = emit(op.arange(0, x.ty.shape[1], dtype="float32"))
        rows = emit(op.reshape(places, [x.ty.shape[1], 1]))
        mask, x = emit(op.minimum(rows - places, relax.const(0.0))), emit(x + rows)
        for _ in range(3):
            scores = op.matmul(x, op.permute_dims(x, [0, 2, 1])) + mask
            x = emit(op.matmul(emit(op.matmul(op.nn.softmax(scores), x)), weights(8, 8)))
        return x

    mod = relax_model(layers, np.zeros((1, 5, 8), "float32"), open_axes={5: "length"})
    (change,) = planned(mod, None).forms.changes
    (region,) = changed_regions(change.before, change.after)
    reference = region_reference(ir.save_json(region.before), {"length": [6]})
    assert [case.answers[0].values.shape[1] for case in reference.cases] == [3, 6]
    assert region.count == 3 and not region_mistake(ir.save_json(region.after), reference)


def test_a_function_that_changes_under_its_own_name_is_a_region():
    prepared = schedlib.prepare(two_products())
    changed = prepared.clone()
    changed["matmul"] = extensions.a_little_too_large(prepared["matmul"])
    assert [region.name for region in changed_regions(prepared, changed)] == ["matmul"]
    assert changed_regions(prepared, prepared.clone()) == []


def test_what_a_stock_tuner_found_does_not_cost_fused_attention(tmp_path):
    mod = schedlib.from_onnx(transformer())
    store_as_a_stock_tuner(tmp_path / "plain", prepared := schedlib.prepare(mod))
    for given in (mod, prepared):
        report = schedlib.explain(schedlib.load_tuning(given, tmp_path / "plain", strict=True))
        origins = {row.function: row.origin for row in report if "its place" not in row.reason}
        assert origins.pop("fused_attention") == "default" and set(origins.values()) == {"tuned"}
    store_as_a_stock_tuner(tmp_path / "formed", formed := schedlib.prepare(mod, forms=True))
    for given in (mod, formed):
        report = schedlib.explain(schedlib.load_tuning(given, tmp_path / "formed", strict=True))
        assert {row.origin for row in report} == {report["fused_attention"].origin} == {"tuned"}


def test_a_quantized_models_records_serve_its_prepared_module(tmp_path):
    mod, x = quantized_product()
    tuned, prepared = tune(mod, tmp_path, max_trials=3), schedlib.prepare(mod)
    loaded = schedlib.load_tuning(prepared, tmp_path, strict=True)
    assert names(loaded) == names(tuned) and forms_of(prepared) == []
    assert_close(run_model(loaded, x), run_model(mod, x))
    prepared["extra"] = prepared[min(names(prepared))].with_attr("global_symbol", "extra")
    with pytest.warns(SchedlibWarning, match="no record.* in integers: give the module before"):
        assert "extra" in schedlib.load_tuning(prepared, tmp_path)


def test_a_damaged_verdict_is_skipped(tmp_path):
    store_as_a_stock_tuner(tmp_path, schedlib.prepare(mod := two_products()))
    with (tmp_path / JOURNAL).open("a") as journal:
        journal.write('{"type":"form","form":"a","graph":"b","target":"{}","finding":"wrong"}\n')
    with pytest.warns(SchedlibWarning, match=f"{JOURNAL}.* 2"):
        assert names(schedlib.load_tuning(mod, tmp_path, strict=True)) == {"matmul", "matmul1"}
