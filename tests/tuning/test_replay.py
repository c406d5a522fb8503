"""What is run when functions are timed, and at which sizes."""

import numpy as np
import pytest
import tvm
from onnx_models import Net, reference
from support import HOST, assert_close, check, long_after, matmul, module, random_array, run_model
from tvm import relax, te, topi
from tvm.relax.frontend.onnx import from_onnx

import schedlib
from schedlib.base.options import Options
from schedlib.database.journal import Final
from schedlib.database.records import encode_body
from schedlib.database.work_dir import WorkDir
from schedlib.intrinsics.micro_kernels import MICRO_KERNELS
from schedlib.pipeline import Pipeline
from schedlib.schedules.program import function_of
from schedlib.tuning import racing
from schedlib.tuning.builder import Toolchain, build
from schedlib.tuning.courses import courses_of
from schedlib.tuning.device import Session
from schedlib.tuning.neighbours import Experience
from schedlib.tuning.plan import Plan
from schedlib.tuning.runners import device_of
from schedlib.tuning.timing import Timing


@pytest.fixture
def courses(tmp_path):
    with WorkDir(tmp_path, create=True) as work_dir:

        def make(mod, sizes=None, caches="auto", **options):
            pipeline = Pipeline(mod, Options(HOST, **options))
            timing = Timing(pipeline.mod, sizes or {})
            tasks = Plan(pipeline, work_dir, False, 0, timing).tasks()
            made = courses_of(timing, tasks, caches)
            for contest in (contest for course in made for contest in course.contests):
                contest.leader = contest.tasks[0].baseline
            return made

        yield make


def residual_cnn():
    n = Net(1, 16, 10, 10)
    first = n("Relu", n("Conv", "x", n.weight(16, 16, 3, 3), pads=[1] * 4))
    second = n("Relu", n("Conv", first, n.weight(16, 16, 3, 3), pads=[1] * 4))
    third = n("Relu", n("Conv", second, n.weight(16, 16, 3, 3), pads=[1] * 4))
    return n.model(n("MatMul", n("Flatten", n("Add", first, third)), n.weight(1600, 7)))


def sequence_model():
    batch, length = (tvm.tirx.Var(name, "int64") for name in ("batch", "length"))
    rng, builder = np.random.default_rng(0), relax.BlockBuilder()
    table, weights = random_array(rng, (11, 24)), random_array(rng, (24, 40))
    ids = relax.Var("ids", relax.TensorType((batch, length), "int64"))
    with builder.function("main", [ids]):
        with builder.dataflow():
            rows = relax.op.take(relax.const(table), ids, axis=0)
            result = builder.emit_output(relax.op.matmul(rows, relax.const(weights)))
        builder.emit_func_output(result)
    return builder.get(), lambda x: np.float64(table[x]) @ weights


@pytest.mark.parametrize("form", [0, -1], ids=["direct", "Winograd"])
def test_a_replay_computes_what_the_model_does(courses, form):
    (course,) = courses(from_onnx(model := residual_cnn()))
    assert max(len(contest.tasks) for contest in course.contests) == 2
    assert sorted(contest.calls for contest in course.contests)[-1] == 2
    replay, toolchain = course.replay, Toolchain(str(HOST), "cc", True, False, MICRO_KERNELS)
    track, lanes = racing._Track(Session(device_of(HOST)), replay), []
    for task in (contest.tasks[form] for contest in course.contests):
        scheduled = tvm.ir.save_json(function_of(task.baseline.sch))
        lanes.append(track.load(task.key, build(scheduled, task.constants, toolchain)))
    assert (track.time(lanes) > 0).all()
    (calls,) = replay.passes
    x, y = (track._view(a, 0).numpy() for a in (calls[0].arguments[0], calls[-1].arguments[-1]))
    assert_close(y, reference(model, x)[0])
    written = [call.arguments[-1].storage for call in calls]
    assert len(set(written)) < sum(contest.calls for contest in course.contests)


def test_weights_that_are_left_out_are_made_up_for_by_copies(courses):
    n = Net(4, 32)
    mod = from_onnx(n.model(n("MatMul", n("MatMul", "x", n.weight(32, 16)), n.weight(16, 96))))
    assert courses(mod)[0].replay.copies == 1
    assert courses(mod, functions="matmul")[0].replay.copies == 4
    assert [course.replay.is_hot for course in courses(mod, caches="hot")] == [True, True]


def test_a_lone_function_is_hot_unless_asked(courses):
    mod = module(main=matmul(512, 512, 512))
    assert courses(mod)[0].replay.is_hot
    cold = courses(mod, caches="cold")[0].replay
    assert not cold.is_hot and len(cold.rotated) == 2 and cold.copies > 1


def test_sizes_have_a_default_spread_and_indices_stay_valid(courses):
    def shapes(sizes):
        (course,) = courses(sequence_model()[0], sizes)
        ids = [calls[0].arguments[1] for calls in course.replay.passes]
        assert all(set(course.replay.storages[a.storage].flat) <= set(range(11)) for a in ids)
        return [operand.shape for operand in ids]

    assert shapes(None) == [(1, 8), (1, 64), (4, 256)]
    assert shapes({"length": [5, 300], "batch": [2]}) == [(2, 5), (2, 300)]
    with pytest.raises(schedlib.SchedlibError, match="nothing valid to time.*length=0"):
        shapes({"length": [0]})


@pytest.mark.long
def test_every_record_of_a_symbolic_model_is_right_at_any_size(tmp_path):
    mod, wanted = sequence_model()
    schedlib.tune(mod, work_dir=tmp_path, max_trials=6, sizes={"length": [4, 50]}, progress=False)
    assert len(tvm.s_tir.meta_schedule.database.JSONDatabase(work_dir=str(tmp_path))) == 6
    with WorkDir(tmp_path, create=True) as work_dir:
        for index, record in enumerate(work_dir.records()[1:]):
            work_dir.note(Final(record.trial, {record.trial: 1e-9 / (1 + index)}))
            loaded = schedlib.load_tuning(sequence_model()[0], tmp_path, strict=True)
            assert {row.origin for row in schedlib.explain(loaded)} == {"tuned"}
            ids = np.random.default_rng(index).integers(0, 11, (3, 37 * index + 1))
            assert_close(run_model(loaded, ids), wanted(ids))


@pytest.mark.parametrize(
    "knobs", long_after(1, [{}, {"variant": "transposed"}, {"variant": "dot", "packed": True}])
)
def test_a_symbolic_record_serves_a_twin_with_other_symbols(tmp_path, knobs):
    def twin():
        return matmul(*(tvm.tirx.Var(name, "int64") for name in "mnk"))

    with WorkDir(tmp_path, create=True) as work_dir:
        pipeline = Pipeline(module(main=twin()), Options(HOST, pinned=knobs))
        (task,) = Plan(pipeline, work_dir, False, 0).tasks()
        work_dir.add_record(
            task.workload, encode_body(task.baseline.sch.trace, [1], HOST, task.workload)
        )
    loaded = schedlib.load_tuning(twin(), tmp_path, strict=True)
    a, b = (random_array(np.random.default_rng(0), shape) for shape in ((13, 150), (150, 71)))
    check(loaded, [a, b], np.float64(a) @ b)


def test_every_heavy_stage_is_searched_and_may_be_pinned(courses):
    a, b, c = (te.placeholder(shape) for shape in ((40, 70), (70, 90), (90, 50)))
    func = te.create_prim_func([a, b, c, topi.matmul(topi.matmul(a, b), c)])
    task = courses(module(main=func))[0].contests[0].tasks[0]
    assert not any(name.startswith("stage") for name in task.baseline.recipe.knobs)
    moved = next(c for c in task.candidates(Experience()) if c.move.knob == "stage2_tile_m")
    pinned = schedlib.apply_schedule(func, target=HOST, **moved.recipe.knobs)
    assert schedlib.explain(pinned)[0].knobs == moved.recipe.knobs
    assert pinned.script() != schedlib.apply_schedule(func, target=HOST).script()
    x, y, z = (random_array(np.random.default_rng(0), list(map(int, t.shape))) for t in (a, b, c))
    check(pinned, [x, y, z], np.float64(x) @ y @ z)
    with pytest.raises(schedlib.SchedlibError, match="'stage2_tile_m' must be at most 64"):
        schedlib.apply_schedule(func, stage2_tile_m=65)
