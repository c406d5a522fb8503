"""The manual's `py` examples, which name a reader's own files and models, on small stand-ins."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import peer, statically_quantized
from support import assert_close

import schedlib
from schedlib.cli import main

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
TABLE, IDS = np.float32(np.random.default_rng(0).normal(size=(10, 8))), np.array([[3, 1, 4]])
EMBEDDING = """
<ir_version: 8, opset_import: ["": 17]>
embedding (int64[1, length] input_ids) => (float[1, length, 8] rows) {
    rows = Gather(table, input_ids)
}"""
DECODER = """
<ir_version: 8, opset_import: ["": 17]>
step (int64[1, length] input_ids, float[1, past, 8] keys, float[1, past, 8] values)
    => (float[1, length, 8] logits, float[1, total, 8] new_keys, float[1, total, 8] new_values) {
    x = Gather(table, input_ids)
    minus_x = Neg(x)
    new_keys = Concat<axis = 1>(keys, x)
    new_values = Concat<axis = 1>(values, minus_x)
    turned = Transpose<perm = [0, 2, 1]>(new_keys)
    scores = MatMul(x, turned)
    shares = Softmax(scores)
    logits = MatMul(shares, new_values)
}"""


def blocks(page, language="py"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def run_page(page, **names):
    names |= {"np": np, "schedlib": schedlib, "torch": torch}
    exec("\n".join(blocks(page)), names)
    return names


def save(text, path):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    onnx.save(model, path)


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.compiler.reset()


def test_every_page_that_has_such_an_example_is_run_here():
    run = re.findall(r'run_page\(\s*"([\w.-]+)"', Path(__file__).read_text())
    assert set(run) == {page for page in PAGES if blocks(page)}


def test_the_readme():
    save(EMBEDDING, "model.onnx")
    model, x = torch.nn.Linear(8, 4), torch.from_numpy(TABLE)
    names = run_page("README.md", model=model, ids=IDS)
    np.testing.assert_array_equal(names["outputs"], [TABLE[IDS]])
    with torch.no_grad():
        assert_close(names["fast"](x).numpy(), model(x).numpy())


def test_onnx():
    save(EMBEDDING, "model.onnx")
    np.testing.assert_array_equal(run_page("onnx.md", ids=IDS)["outputs"], [TABLE[IDS]])


def test_pytorch():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
    mod = schedlib.from_torch(model.eval(), (images := torch.randn(2, 3, 8, 8),))
    schedlib.tune(mod, work_dir="work_dirs/mine", max_trials=4, progress=False)
    names = run_page("pytorch.md", model=model, images=images)
    for got in (names["outputs"][0], names["output"].numpy()):
        assert_close(got, model(images).detach().numpy())


def test_profiling():
    save(EMBEDDING, "model.onnx")
    mod = schedlib.from_onnx("model.onnx", {"length": IDS.shape[1]})
    schedlib.tune(mod, work_dir="work_dirs/mine", inputs=[IDS], max_trials=2, progress=False)
    row = run_page("profiling.md", mod=mod, ids=IDS)["profile"][0]
    assert row.seconds > 0 and row.function in Path("profile.html").read_text()


def test_decoding():
    save(DECODER, "step.onnx")
    names = run_page("attention.md", prompt=IDS, token=(token := np.array([[5]])))
    feed = {"input_ids": token, "keys": TABLE[IDS], "values": -TABLE[IDS]}
    logits, *caches = onnxruntime.InferenceSession("step.onnx").run(None, feed)
    assert_close(names["logits"], logits)
    np.testing.assert_array_equal([cache[:, :4] for cache in names["caches"]], caches)


def test_a_model_that_is_already_quantized(tmp_path):
    x = np.float32(np.random.default_rng(0).normal(size=(1, 3, 14, 12)))
    onnx.save(model := statically_quantized(tmp_path, x), "resnet50-qdq.onnx")
    assert_close(run_page("low-precision.md")["model"](x)[0], peer(model, x), 0.03)


def test_deploying():
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.linear = torch.nn.Embedding(10, 8), torch.nn.Linear(8, 4)

        def forward(self, input_ids, attention_mask):
            return self.linear(self.embedding(input_ids)) * attention_mask[..., None]

    model, ids = Encoder(), torch.randint(10, (3, 7))
    run_page("deploying.md", model=model, ids=ids[:2, :4].clone(), mask=torch.ones(2, 4))
    command = shlex.split(blocks("deploying.md", "sh")[0].splitlines()[0], comments=True)
    assert main(command[1:]) == 0
    feed = {"input_ids": ids, "attention_mask": (ids > 2).float()}
    assert_close(schedlib.load("model.so").run(feed)[0], model(**feed).detach().numpy())
