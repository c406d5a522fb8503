"""The page on deploying runs as it is written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from schedlib.cli import main

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/deploying.md").read_text()
TABLE = np.float32(np.arange(20)).reshape(10, 2)


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "input_ids"], ["rows"])],
        "embedding",
        [helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, [1, "length"])],
        [helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(TABLE, "table")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "model.onnx")
    assert main(["compile", "model.onnx", "--shape", "1,length", "--threads", "2"]) == 0
    assert "Warning" not in capfd.readouterr().err


def test_from_python():
    names = {"ids": np.array([[3, 1, 4]])}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    assert names["model"].outputs[0].name == "rows"
    for got in (names["outputs"][0], names["result"].numpy()):
        np.testing.assert_array_equal(got, TABLE[names["ids"]])


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="It needs g++.")
def test_from_cpp(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("examples").symlink_to(ROOT / "examples")
    (script,) = re.findall(r"```sh\n(SITE=.*?)```", PAGE, re.DOTALL)
    printed = subprocess.check_output(["sh", "-ec", script], text=True)
    assert list(map(float, printed.split())) == TABLE[[3, 1, 4]].ravel().tolist()
    refused = subprocess.run(["./serve", "./model.so", "10"], capture_output=True, text=True)
    assert refused.returncode == 1 and "out of range" in refused.stderr
    assert "libtvm_compiler" not in subprocess.check_output(["ldd", "serve"], text=True)
