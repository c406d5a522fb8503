"""A real tracker and real servers, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from faults import doubler, faulty
from onnx_models import Net, reference, transformer
from own_bag import bag, bag_inputs, in_groups
from support import (
    HOST,
    assert_close,
    check_matmul,
    forget_log_handlers,
    free_port,
    matmul,
    run_model,
)
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule as ms

import schedlib
from schedlib import SchedlibError
from schedlib.database.work_dir import RECORDS, WorkDir
from schedlib.tuning.tracker import Tracker

KEY = "board"


class Fleet:
    def __init__(self, folder):
        self.folder, self.servers, port = folder, [], free_port()
        self.address = f"127.0.0.1:{port}"
        self.tracker = self._start("rpc_tracker", port)
        self.client = Tracker(self.address, KEY)

    def _start(self, program, port, *options):
        command = [sys.executable, "-m", f"tvm.exec.{program}", "--host=127.0.0.1"]
        command += [f"--port={port}", f"--port-end={port + 1}", *options]
        with (self.folder / f"{port}.log").open("w") as log:
            environment = {**os.environ, "TMPDIR": str(self.folder)}
            process = subprocess.Popen(command, stderr=log, env=environment, start_new_session=True)
        process.log = self.folder / f"{port}.log"
        return process

    def ensure(self, count):
        while len(self.servers) < count:
            options = (f"--tracker={self.address}", f"--key={KEY}")
            self.servers.append(self._start("rpc_server", free_port(), *options))
        give_up = time.monotonic() + 120
        while time.monotonic() < give_up:
            try:
                if self.client.count_servers() == count:
                    return
            except SchedlibError:
                pass  # The tracker is still starting.
            time.sleep(0.2)
        pytest.fail("the servers did not register")

    def kill_server_after(self, work_dir, records):
        def watch():
            path = work_dir / RECORDS
            while not path.exists() or path.read_bytes().count(b"\n") < records:
                time.sleep(0.01)
            self.kill(self.servers.pop())

        threading.Thread(target=watch, daemon=True).start()

    @staticmethod
    def kill(process):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def tune(self, mod, work_dir, target=HOST, key=KEY, **options):
        options |= {"work_dir": work_dir, "rpc_tracker": self.address, "progress": False}
        return schedlib.tune(mod, target, key, **options)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("fleet"))
    yield fleet
    for process in [*fleet.servers, fleet.tracker]:
        fleet.kill(process)


@pytest.mark.long
def test_a_form_is_raced_on_the_server(fleet, tmp_path, monkeypatch):
    fleet.ensure(max(len(fleet.servers), 1))
    monkeypatch.setattr("schedlib.tuning.referee._WORTH_A_RACE", 0)
    monkeypatch.setattr("schedlib.tuning.referee._CLEARLY", 0)
    monkeypatch.setattr("schedlib.tuning.evidence.Gain.is_certain", True)
    fleet.tune(from_onnx(transformer("length")), tmp_path, max_trials=1, sizes={"length": 5})
    with WorkDir(tmp_path) as work_dir:
        assert "what it replaces is faster" in work_dir.journal.verdicts["attention"][-1].cause


@pytest.mark.long
def test_work_is_shared_and_survives_a_server_but_not_all_of_them(fleet, tmp_path):
    fleet.ensure(2)
    logs = [server.log for server in fleet.servers]
    fleet.kill_server_after(tmp_path, 6)
    check_matmul(fleet.tune(matmul(30, 50, 40), tmp_path, max_trials=14, cross_compiler="cc"))
    assert len(fleet.servers) == 1
    assert all(re.search(r"load_module \S+\.so", log.read_text()) for log in logs)
    with WorkDir(tmp_path) as work_dir:
        assert [bool(record.seconds) for record in work_dir.records()] == [True] * 14

    fleet.kill_server_after(tmp_path, 16)
    with pytest.raises(SchedlibError, match="No server under the key 'board'.*are saved"):
        fleet.tune(matmul(30, 50, 40), tmp_path, max_trials=100)
    with WorkDir(tmp_path) as work_dir:
        assert len(work_dir.records()) >= 16
        assert all(record.seconds for record in work_dir.records())
    check_matmul(schedlib.load_tuning(matmul(30, 50, 40), tmp_path, strict=True))


@pytest.mark.long
def test_faults_on_the_device_cost_one_trial_each(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr("schedlib.tuning.trials._RUN_SECONDS", 1)
    monkeypatch.setattr("schedlib.tuning.runners._SESSION_SECONDS", 2)
    fleet.ensure(1)
    schedule = faulty("right", "wrong", "crash", "hang")
    tuned = fleet.tune(doubler(), tmp_path, schedule=schedule, max_trials=10, cross_compiler="cc")
    assert schedlib.explain(tuned)[0].knobs == {"behaviour": "right"}
    with WorkDir(tmp_path) as work_dir:
        failures = {trial.failure for trial in work_dir.journal.trials.values()}
    assert failures == {None, "wrong", "crash", "timeout"}


@pytest.mark.long
def test_a_model_is_timed_in_place_on_a_server(fleet, tmp_path):
    fleet.ensure(1)
    n = Net(6, 20)
    model = n.model(n("MatMul", n("Relu", n("MatMul", "x", n.weight(20, 33))), n.weight(33, 17)))
    tuned = fleet.tune(from_onnx(model), tmp_path, max_trials=3, cross_compiler="cc")
    assert all(row.origin == "tuned" and 0 < row.seconds < 1 for row in schedlib.explain(tuned))
    x = np.random.default_rng(0).standard_normal(n.shape, np.float32)
    assert_close(run_model(tuned, x), reference(model, x)[0])


@pytest.mark.long
def test_given_inputs_reach_a_server(fleet, tmp_path):
    fleet.ensure(1)
    func, arrays = bag(), bag_inputs()
    tuned = fleet.tune(func, tmp_path, schedule=in_groups, inputs=arrays, max_trials=2)
    assert schedlib.explain(tuned)[0].origin == "tuned"
    with pytest.raises(SchedlibError, match="All 1 trials failed. The first was wrong"):
        fleet.tune(
            doubler(), tmp_path, schedule=faulty("wrong"), inputs=[np.ones(64)], max_trials=1
        )


@pytest.mark.long
@pytest.mark.xdist_group("stock")
def test_stock_meta_schedule_on_a_server(fleet, tmp_path):
    forget_log_handlers()
    fleet.ensure(1)
    func, runner = matmul(8, 8, 8), schedlib.runner(KEY, rpc_tracker=fleet.address)
    parts = {"space": schedlib.space(target=HOST), "builder": schedlib.builder(), "runner": runner}
    ms.tune_tir(func, HOST, str(tmp_path), 2, strategy="replay-trace", **parts)
    check_matmul(schedlib.load_tuning(func, tmp_path, strict=True))


def test_servers_on_two_hosts_may_share_a_key_and_a_port(monkeypatch):
    listed = {"server_info": [{"key": f"server:{KEY}", "addr": ["second.invalid", 9090]}]}
    monkeypatch.setattr(tracker := Tracker("127.0.0.1:1", KEY), "_ask", lambda *_: listed)
    assert tracker.still_lists(("second.invalid", 9090, "ticket"))
    assert not tracker.still_lists(("first.invalid", 9090, "ticket"))


@pytest.mark.long
def test_mistakes_are_caught_before_tuning_starts(fleet, tmp_path):
    fleet.ensure(1)
    func, work_dir = matmul(8, 8, 8), tmp_path / "work"
    with pytest.raises(SchedlibError, match="key 'bored'. Its keys are: board"):
        fleet.tune(func, work_dir, key="bored")
    foreign = "llvm -mtriple=riscv64-linux-gnu -num-cores 1"
    with pytest.raises(SchedlibError, match="trivial function.*does not run on 'board'"):
        fleet.tune(func, work_dir, foreign)
    with pytest.raises(SchedlibError, match="does not link with cc"):
        fleet.tune(func, work_dir, foreign, cross_compiler="cc")
    assert not work_dir.exists()


def test_a_tracker_that_is_absent_or_silent(tmp_path, monkeypatch):
    monkeypatch.setattr("schedlib.tuning.tracker._ANSWER_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in (free_port(), silent.getsockname()[1]):
            monkeypatch.setenv("TVM_TRACKER_HOST", "127.0.0.1")
            monkeypatch.setenv("TVM_TRACKER_PORT", str(port))
            with pytest.raises(SchedlibError, match=f"No RPC tracker at 127.0.0.1:{port}"):
                schedlib.tune(matmul(8, 8, 8), HOST, KEY, work_dir=tmp_path)
    with pytest.raises(SchedlibError, match="host:port"):
        schedlib.tune(matmul(8, 8, 8), HOST, KEY, rpc_tracker="127.0.0.1")
