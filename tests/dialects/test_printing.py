import pytest
import torch

import fulgurite
from fulgurite import format_module, parse_module


def test_long_lines_are_wrapped_and_parse_back():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(30)))
    text = str(fulgurite.lower(model, (torch.ones(2, 4),)).run_passes("autodiff"))
    lines = text.splitlines()
    first = lines.index("  func.func @main(")
    assert [line.count("%") for line in lines[first + 1 : first + 62]] == [1] * 61
    assert max(map(len, lines)) <= 240
    assert format_module(parse_module(text)) == text


def test_a_string_is_never_wrapped():
    note = 'a, (b) : {c} \\"d, ' * 40
    module = parse_module(f'func.func @f() attributes {{note = "{note}"}} {{ func.return }}')
    assert parse_module(format_module(module)).is_structurally_equivalent(module)


def test_types_that_would_share_an_alias_stay_apart():
    types = [f'!torch.tensor<[4], f32, "{device}">' for device in ("cpu", "cuda:0", "cuda:1")]
    arguments = ", ".join(f"%x{index}: {type}" for index, type in enumerate(types))
    text = format_module(parse_module(f"func.func @f({arguments}) {{ func.return }}"))
    assert "(%x0: !f32_4, %x1: !f32_4_cuda, %x2: !f32_4_2)" in text


@pytest.mark.parametrize("version", ['"0.9"', "2"])
def test_an_unknown_version_is_refused_before_its_ops_are_read(version):
    text = f"  builtin.module attributes {{ torch.version = {version}}} {{ later.op() }}"
    with pytest.raises(fulgurite.InvalidIR, match="if a later release wrote the file, upgrade"):
        parse_module(text)
