import pytest
import torch

import fulgurite
from fulgurite import analysis


def test_a_view_is_in_the_memory_of_its_base():
    module = fulgurite.lower(lambda x: x.sin().t()[0].cos(), (torch.ones(4, 4),)).ir
    sine, row, cosine = (
        next(fulgurite.ops(module, name)).values[0] for name in ("sin", "select.int", "cos")
    )
    assert analysis.memory_of(row) == sine
    assert analysis.may_alias(sine, row) and not analysis.may_alias(row, cosine)


def test_memory_lives_until_its_last_view_is_read():
    def model(x):
        row = x.sin()[0]
        return x.cos().sum() + row

    liveness = analysis.liveness_of(fulgurite.lower(model, (torch.ones(8, 8),)).ir)
    position = [op.name for op in liveness.ops].index("torch.aten.sum.default")
    made_by = [fulgurite.producer(each.value).name for each in liveness.live_at(position)]
    assert made_by == [f"torch.aten.{name}.default" for name in ("sin", "cos", "sum")]
    assert liveness.bytes_in_use[position] == liveness.peak_bytes == 256 + 256 + 4
    assert liveness.bytes_in_use[-1] == 32


def test_a_saved_value_lives_into_backward_as_the_report_says():
    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    program = fulgurite.lower(lambda x, w: x @ w @ w, (x, weight)).run_passes("default")
    (saved,), liveness = analysis.saved_values(module := program.ir), analysis.liveness_of(module)
    (span,) = (each for each in liveness.ranges if each.value == saved)
    homes = (liveness.ops[index].parent_op().sym_name.data for index in (span.first, span.last))
    assert tuple(homes) == ("forward", "backward")
    report = program.explain()
    assert (span.bytes, liveness.peak_bytes) == (report.saved_bytes, report.peak_bytes)


def test_a_users_analysis_returns_a_result_for_each_graph_at_any_stage():
    def model(x):
        x = x.sin().sin()
        print(end="")
        return x.sin()

    def count_sines(module):
        return sum(work.op.name.startswith("torch.aten.sin") for work in analysis.work_in(module))

    compiled = torch.compile(model, backend="fulgurite")
    with pytest.raises(ValueError, match="call it first"):
        fulgurite.analyze(compiled, count_sines)
    compiled(torch.ones(3))
    assert fulgurite.analyze(compiled, count_sines, after="capture") == [2, 1]
    assert fulgurite.analyze(compiled, count_sines, after="autodiff") == [2, 1]
    assert fulgurite.analyze(compiled, count_sines, after="decompose") == [0, 0]
    assert fulgurite.analyze(compiled, count_sines) == [0, 0]
    with pytest.raises(ValueError, match="did you mean fuse"):
        fulgurite.analyze(compiled, count_sines, after="fused")
