"""Files and lines in the text."""

import pytest

import fulgurite
from fulgurite.ir.errors import InvalidIR

TEXT = """\
func.func @main(%x: !torch.tensor<[2], f32, "cpu">) -> !torch.tensor<[2], f32, "cpu"> {
  %y = prim.sin(%x) : !torch.tensor<[2], f32, "cpu"> loc("/données/模型.py":2:0)
  return %y : !torch.tensor<[2], f32, "cpu">
}
"""


def test_a_path_that_is_not_ascii_parses_back():
    printed = fulgurite.format_module(fulgurite.parse_module(TEXT), locations=True)
    files = [
        getattr(op.location, "filename", None) for op in fulgurite.parse_module(printed).walk()
    ]
    assert "/données/模型.py" in [file.data for file in files if file is not None]


def test_a_part_of_a_file_keeps_its_line_numbers():
    with pytest.raises(InvalidIR, match=r"^part\.mlir:41:"):
        fulgurite.parse_module(TEXT.replace("sin", "sine"), "part.mlir", first_line=40)
