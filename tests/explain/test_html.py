"""The HTML report, read by a parser."""

import itertools
from collections import Counter
from dataclasses import dataclass
from html.parser import HTMLParser

import torch
from torch import nn
from xdsl.passes import ModulePass

import fulgurite
from fulgurite.pipelines import parse_pipeline

HOSTILE = "\"'><script>alert(1)<img src=x onerror=alert(1)>{{7*7}}%0 = {"


class Page(HTMLParser):
    def __init__(self, program, folder):
        super().__init__()
        self.tags, self.attributes, self.texts = Counter(), [], []
        program.explain().save_html(folder / "report.html")
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)

    def values(self, name):
        return [value for key, value in self.attributes if key == name]

    def assert_inert_and_self_contained(self):
        assert not self.tags.keys() & {"script", "img", "link", "iframe"}
        assert not [key for key, _ in self.attributes if key.startswith("on") or key == "src"]
        assert set(self.values("href")) <= {f"#{name}" for name in self.values("id")}


@torch.library.custom_op("explained::tagged", mutates_args=())
def tagged(x: torch.Tensor, tag: str) -> torch.Tensor:
    return x.clone()


tagged.register_fake(lambda x, tag: torch.empty_like(x))


def test_the_page_has_the_summary_the_passes_the_picture_and_the_source(tmp_path):
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(8, 8), nn.Tanh())))
    program = fulgurite.lower(model, (torch.ones(4, 8),)).run_passes("default")
    page, report = Page(program, tmp_path), program.explain()
    page.assert_inert_and_self_contained()
    assert "Saved for backward" in page.texts and "@backward" in page.texts
    assert {"capture", *(each.name for each in parse_pipeline("default"))} <= set(page.texts)
    assert {"added", "removed"} <= set(page.values("class"))
    assert page.values("class").count("kernel") == report.fusions
    assert page.values("class").count("library") == sum(report.library_calls.values())
    sources = [name for name in page.values("id") if name.startswith("kernel-")]
    assert 2 <= len(sources) < report.fusions
    assert all(f"int {kernel.name}_" in page.text for kernel in report.kernels)


def test_names_and_strings_stay_text(tmp_path):
    path = tmp_path / f"{HOSTILE}.py".replace('"', "")
    literal = f"</span></pre></title>\n{HOSTILE}"
    path.write_text(f"def model(x):\n    return tagged(x, {literal!r}).sin() + 1\n")
    scope = {"tagged": tagged}
    exec(compile(path.read_text(), str(path), "exec"), scope)
    scope["model"].__qualname__ = HOSTILE
    page = Page(fulgurite.lower(scope["model"], (torch.ones(3),)).run_passes("default"), tmp_path)
    page.assert_inert_and_self_contained()
    assert HOSTILE in page.texts and f"{path.name}:2" in page.text
    assert any("explained.tagged" in text and "</span></pre>" in text for text in page.texts)
    assert any(str(path) in title for title in page.values("title"))


def test_passes_run_again_only_for_the_page(tmp_path):
    runs = []

    @dataclass(frozen=True)
    class Watch(ModulePass):
        name = "watch"

        def apply(self, ctx, op):
            runs.append(op)

    program = fulgurite.lower(lambda x: x.sin(), (torch.ones(3),)).run_passes(Watch())
    assert "aten.sin" in str(program.explain()) and len(runs) == 1
    page = Page(program, tmp_path)
    assert ("watch", "no change") in itertools.pairwise(page.texts)
    assert len(runs) == 2 and runs[0] is not runs[1]


def test_a_pass_without_a_name_is_shown_by_its_class(tmp_path):
    class Nameless(ModulePass):
        def apply(self, ctx, op):
            pass

    program = fulgurite.lower(torch.sin, (torch.ones(3),)).run_passes(Nameless())
    assert "Nameless" in Page(program, tmp_path).texts


def test_a_long_function_is_drawn_in_parts(tmp_path):
    def model(x):
        for _ in range(100):
            x = x.sin()
        return x

    page = Page(fulgurite.lower(model, (torch.ones(3),)), tmp_path)
    assert page.tags["rect"] == 100 and "steps 51 to 100 of 100" in page.text
    assert "From earlier parts it reads #50" in page.text


def test_each_graph_has_its_section_even_if_it_runs_in_eager(tmp_path):
    program = fulgurite.lower(lambda x: x * 2).run_passes("default")
    program(torch.ones(3))
    program.graphs[0].executable, program.graphs[0].eager_reason = None, "of <this>"
    program(torch.ones(3).double())
    page = Page(program, tmp_path)
    page.assert_inert_and_self_contained()
    assert "It runs in eager: of <this>" in page.texts and "Passes of graph 1" in page.texts


def test_nvfuser_source_needs_no_gpu(tmp_path):
    program = fulgurite.lower(lambda x: x.sin() + 1, (torch.ones(3),))
    page = Page(program.run_passes("default{target=nvfuser}"), tmp_path)
    assert "fd.ops.sin" in page.text and page.values("class").count("unfused") == 1
