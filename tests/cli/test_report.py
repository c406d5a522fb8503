from html.parser import HTMLParser

import pytest
from stored import store
from support import matmul

import schedlib
from schedlib.cli import main
from schedlib.database.journal import Tried
from schedlib.database.work_dir import RECORDS, WorkDir

HOSTILE = "</summary><script>alert('&amp;')</script><img src=x onerror=\"y\"><!-- ]]> é"


class Page(HTMLParser):
    def __init__(self, work_dir):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        assert main(["report", str(work_dir), "-o", str(work_dir / "report.html")]) == 0
        self.feed((work_dir / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)

    def after(self, text):
        return self.texts[self.texts.index(text) + 1]


def fail(path, failure, cause):
    with WorkDir(path) as work_dir:
        failed = [record for record in work_dir.records() if not record.seconds]
        work_dir.note(*(Tried(record.trial, 0.5, failure, cause) for record in failed))


def test_times_failures_knobs_and_tir(tmp_path):
    store(tmp_path, matmul(20, 30, 40), {1: 3e-3, 2: 1e-3, 3: None}, name="first")
    store(tmp_path, matmul(9, 9, 9), {1: 1e-3}, name="second")
    fail(tmp_path, "timeout", "it did not finish in 5 s")
    page = Page(tmp_path)
    figures = [page.after(name) for name in ("functions", "default", "tuned", "gain", "trials")]
    assert figures == ["2", "4 ms", "2 ms", "2.00×", "4"]
    assert (page.after("timed out"), page.tags.count("svg")) == ("1", 3)
    for part in ("3.00×", "it did not finish in 5 s", "tile_m=2", "T.vectorized"):
        assert part in "".join(page.texts)


def test_names_stay_text_and_nothing_is_fetched(tmp_path):
    folder = tmp_path / "<b>&"
    func = matmul(8, 8, 8, names=[HOSTILE, "</pre><b>", "C"])
    store(folder, func, {1: 1e-3, 2: None}, name=HOSTILE + "\x00\u202e")
    fail(folder, "build", HOSTILE)
    page = Page(folder)
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert page.texts.count(HOSTILE + "\\x00\\u202e") == 3 and HOSTILE in page.texts


def test_each_target_has_a_section_even_if_every_trial_failed(tmp_path):
    store(tmp_path, matmul(8, 8, 8), {1: None})
    store(tmp_path, matmul(8, 8, 8), {2: 1e-3}, target=schedlib.resolve_target("pi4"))
    page = Page(tmp_path)
    assert page.tags.count("section") == 2 and "No trial succeeded." in page.texts


def test_a_convolution_counts_once_in_its_faster_form(tmp_path):
    store(tmp_path, matmul(8, 8, 8), {1: 3e-3}, name="conv")
    store(tmp_path, matmul(9, 9, 9), {1: 2e-3}, name="conv (Winograd)")
    assert Page(tmp_path).after("tuned") == "2 ms"


def test_an_empty_work_dir(tmp_path):
    WorkDir(tmp_path, create=True).close()
    assert "This work dir holds no records." in Page(tmp_path).texts


@pytest.mark.parametrize(
    ("output", "message"), [(RECORDS, "a file of a work dir"), ("no/such.html", "Cannot write")]
)
def test_a_bad_output_loses_nothing(tmp_path, capsys, output, message):
    store(tmp_path, matmul(8, 8, 8), {1: 1e-3})
    before = (tmp_path / RECORDS).read_bytes()
    assert main(["report", str(tmp_path), "-o", str(tmp_path / output)]) == 1
    assert message in capsys.readouterr().err and (tmp_path / RECORDS).read_bytes() == before
