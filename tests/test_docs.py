"""The docs and examples run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ir_opt.commands import opt, run_line

import fulgurite
from fulgurite import aten
from fulgurite.ir_opt.options import make_parser
from fulgurite.pipelines import registry

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'(?ms)^```(\w+)(?: title="(.*?)")?\n(.*?)^```')


def load(path):
    registry.load_file(path)
    return sys.modules[f"fulgurite_loaded_{path.stem}"]


def assert_shows(shown, output):
    """Each shown line is in the output, in order. `...` stands for anything."""
    lines = (".*".join(map(re.escape, line.strip().split("..."))) for line in shown.splitlines())
    assert re.search(r"[\s\S]*?".join(lines), output), f"{shown}\nis not in\n{output}"


@pytest.mark.parametrize(
    "page",
    [
        "../README.md",
        "levels.md",
        "ir.md",
        "tutorial.md",
        "extending.md",
        "weights.md",
        "kernels.md",
        "scatters.md",
        "loops.md",
        "dialects.md",
        "patterns.md",
        "checking.md",
        "analyses.md",
        "export.md",
        "saving.md",
        "saved-tensors.md",
        "instrumenting.md",
        "attention.md",
        "transforms.md",
        "derivatives.md",
        "control-flow.md",
        "data-dependent.md",
        "startup.md",
        "steps.md",
        pytest.param("subclasses.md", marks=pytest.mark.models),
    ],
)
def test_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    blocks, namespace = BLOCK.findall((ROOT / "docs" / page).read_text()), {}
    assert len(blocks) > 1
    for number, (language, title, text) in enumerate(blocks):
        if title:
            Path(title).write_text(text)
        elif language == "python":
            (script := Path(f"block{number}.py")).write_text(text)
            exec(compile(text, script, "exec"), namespace)
        elif language == "text":
            assert_shows(text, capsys.readouterr().out)
        elif language == "console":
            for session in text.split("$ ")[1:]:
                command, _, shown = session.partition("\n")
                assert_shows(shown, run_line(command))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    dead = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tools/*/*.md")):
        text = BLOCK.sub("", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                dead.append((page.name, path, anchor))
    assert not dead


def test_reference_is_current():
    """In a process of its own, since other tests define ops."""
    check = "import make_reference as m; assert m.PATH.read_text('utf-8') == m.reference()"
    check += "; assert m.PATH.with_name('api.md').read_text('utf-8') == m.api()"
    done = subprocess.run([sys.executable, "-c", check], cwd=ROOT / "docs", check=False)
    assert done.returncode == 0, "run: python docs/make_reference.py"


def test_every_attribute_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "fulgurite").rglob("*.py"))
    lines = re.findall(r'(?m)^[A-Z_, ]+ = "(?:torch|fusion|mem)\..*', source)
    names = re.findall(r'"([\w.]+)"', " ".join(lines))
    attributes = (ROOT / "docs/ir.md").read_text().partition("## Attributes")[2]
    assert len(names) > 20 and not [name for name in names if f"`{name}`" not in attributes]


def test_every_option_of_ir_opt_is_documented():
    page = (ROOT / "docs/ir-opt.md").read_text()
    options = set(re.findall(r"--(?!mlir|help)[a-z][\w-]+", make_parser().format_help()))
    assert {option for option in options if f"`{option}" not in page} == set()


def test_merging_linears(capsys):
    example = load(path := ROOT / "examples/merge_linears.py")
    example.main()
    assert capsys.readouterr().out == "4 linear layers became 2\n"
    model = example.Attention()
    model.q.requires_grad_(False)
    text = str(fulgurite.lower(model, (torch.randn(2, 3, 32),)))
    status, out, _ = opt(text, "--load", path, "-p", "merge-linears", "--check")
    # The frozen layer has no `grad`, so it stays apart.
    assert (status, out.count("aten.linear")) == (0, 3)


def test_custom_kernel(capsys):
    example = load(path := ROOT / "examples/custom_kernel.py")
    example.main()
    assert "example.swiglu(" in capsys.readouterr().out
    text = str(fulgurite.lower(example.FeedForward(), (torch.randn(2, 32),)))
    swapped = opt(text, "--load", path, "-p", "use-swiglu").out
    assert not [*fulgurite.ops(fulgurite.parse_module(swapped), aten("silu"))]
    assert opt(swapped, "--load", path, "-p", "autodiff", "--check").status == 0
