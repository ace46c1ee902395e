"""A kernel prints, parses and runs after each of its target's passes, and can be rewritten."""

import pytest
import torch

import fulgurite
from fulgurite import InvalidIR, format_module, parse_module, targets
from fulgurite.checking import Checker
from fulgurite.dialects import fusion, loop, low
from fulgurite.passes import Default, Lower

ON_GPU = {name: [pytest.mark.cuda, getattr(pytest.mark, name)] for name in ("nvfuser", "triton")}
PLACES = [
    *((name, "cpu") for name in ("c", *ON_GPU)),
    *(pytest.param(name, "cuda", marks=marks) for name, marks in ON_GPU.items()),
]


def steps_of_default(target):
    for step in Default(target).passes():
        if isinstance(step, Lower):
            yield f"outline-kernels{{target={target}}}"
            yield from (each.name for each in targets.target(target).passes)
        else:
            yield step


@pytest.mark.parametrize(("target", "device"), PLACES)
def test_every_prefix_of_default_on_a_transformer_block(target, device):
    block = torch.nn.TransformerEncoderLayer(16, 2, 40, 0.0, "gelu", norm_first=True, device=device)
    module = fulgurite.lower(block, (torch.randn(5, 3, 16, device=device),)).ir
    check, whole = Checker(module), module.clone()

    def through_text(step):
        text = format_module(module)
        parsed = parse_module(text)
        assert format_module(parsed) == text
        module.attributes = parsed.attributes
        module.body.erase_block(0)
        parsed.body.move_blocks(module.body)
        check(step)

    for step in steps_of_default(target):
        fulgurite.run_pipeline(module, step, through_text)
    fulgurite.run_pipeline(whole, Default(target))
    assert targets.source(fusion.kernels(module)) == targets.source(fusion.kernels(whole))
    launchers = fulgurite.Executable(module).launchers.values()
    runs = targets.target(target).device_type == device
    assert launchers and all((launcher.refusal is None) == runs for launcher in launchers)


def lowered(target, device):
    return (
        fulgurite.lower(torch.sin, (torch.ones(9, device=device),)).run_passes(Default(target)).ir
    )


@pytest.mark.parametrize(("target", "device"), [PLACES[0], *PLACES[3:]])
def test_what_runs_is_the_text(target, device):
    dialect = "nvfuser" if target == "nvfuser" else "loop"
    text = format_module(lowered(target, device)).replace(f"{dialect}.sin(", f"{dialect}.cos(")
    x = torch.randn(9, device=device)
    torch.testing.assert_close(fulgurite.Executable(parse_module(text))(x)[0], x.cos())


def test_check_blames_a_pass_that_breaks_a_loop():
    @fulgurite.module_pass
    def skip_the_sine(module):
        for op in low.walk(fusion.kernels(module)[0].implementation):
            if op.operator is loop.pointwise("sin"):
                op.results[0].replace_all_uses_with(op.operands[0])

    program = fulgurite.lower(torch.sin, (torch.randn(9),))
    with pytest.raises(fulgurite.CheckFailed, match=r"skip.the.sine"):
        program.run_passes(["default", skip_the_sine], check=True)


CUMSUM = """
!t = !torch.tensor<[6], f32, "cpu">
!f = !loop.value<f32>
func.func @main(%x: !t) -> !t {
  %y = fusion.launch(@k, [%x])
      {torch.strides = #torch.literal<[[1]]>, torch.result_strides = #torch.literal<[[1]]>} : !t
  func.return %y : !t
}
fusion.kernel(@k, strides = [[1]], result_strides = [[1]])
    {fusion.target = "c", fusion.stage = "hoist"} {
^bb0(%x: !t):
  fusion.yield(%x)
} {
  loop.kernel() {
  ^bb0(%in: !loop.buffer<f32>, %out: !loop.buffer<f32>):
    %zero = loop.constant(0.0) : !f
    %last = loop.for(6, carried = [%zero]) : !f {
    ^bb0(%i: !loop.value<index>, %sum: !f):
      %term = loop.load(%in, %i) : !f
      %next = loop.add(%sum, %term) : !f
      loop.store(%out, %i, %next)
      loop.yield([%next])
    }
  }
}
"""


def run(text):
    return fulgurite.Executable(parse_module(text))(torch.arange(6.0))[0]


def test_loops_written_by_hand_carry_values():
    assert torch.equal(run(CUMSUM), torch.arange(6.0).cumsum(0))


def test_no_name_reaches_the_source():
    text = CUMSUM.replace("@k", '@"k(); abort"').replace("%sum", "%abort").replace("%in", "%status")
    assert "abort" not in targets.source(fusion.kernels(parse_module(text)))
    assert torch.equal(run(text), torch.arange(6.0).cumsum(0))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%in, %i)", "%in, %i + 1)", "reaches elements 1 to 6 of a buffer of 6"),
        ("%out, %i,", "%out, %i * (-1),", "reaches elements -5 to 0"),
        ("store(%out", "store(%in", "cannot write to an operand"),
        ("%in, %i)", "%in, %sum)", "'index' of loop.load must be an index"),
        ("%in, %i)", "%in, div(%i, 0))", "'index' of loop.load must be an index"),
        ("constant(0.0)", 'constant("abort()")', "'value' of loop.constant must be a number"),
        ("for(6,", 'for("6",', "'extent' of loop.for must be a size"),
        ("for(6,", "for(6, step = 0,", "'step' of loop.for must be a size of at least 1"),
        ("for(6,", "for(6, stpe = 1,", "did you mean step"),
        ("for(6,", 'for(6, reductions = ["prod"],', "'reductions' of loop.for must be"),
        ("loop.yield([%next])", "", "must yield one value for each"),
        ("loop.add(", "loop.and(", "loop.and takes i64"),
        ("%out: !loop.buffer<f32>", "%out: !loop.buffer<f64>", "loop.kernel takes"),
        ("!f = !loop.value<f32>", "!f = !loop.value<f32, [3]>", "powers of two"),
        ("launch(@k", "launch(@other", "no kernel @other"),
        ("result_strides = [[1]])", "result_strides = [[2]])", "results are dense"),
        ("torch.strides = #torch.literal<[[1]]>,", "", "must be those of @k"),
        ("func.return", "loop.barrier()\nfunc.return", "stands only in a kernel"),
        ("loop.store(", "loop.barrier()\nloop.store(", "loop.barrier: .* does not support"),
        ('target = "c", fusion.stage = "hoist"', 'target = "c", fusion.stage = "x"', "no pass 'x'"),
    ],
)
def test_malformed_loops(old, new, message):
    assert old in CUMSUM
    with pytest.raises(InvalidIR, match=message):
        run(CUMSUM.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nvfuser.sin(", "nvfuser.execute(", "there is no op nvfuser.execute"),
        ("[9], [1], 0, [0])", '[9], [1], "0", [0])', "'start' of nvfuser.define_tensor must be"),
        ("[9], [1], 0, [0])", "[9], [1], 0, [1])", "needs an order of 1 dimensions"),
        ("shape = [9], strides = [1]", "", "needs an output that fits"),
        ("definition([[1]])", "definition([[2]])", "in the stated strides"),
    ],
)
def test_malformed_definitions(old, new, message):
    text = format_module(lowered("nvfuser", "cpu"))
    assert old in text
    with pytest.raises(InvalidIR, match=message):
        parse_module(text.replace(old, new).replace(", )", ")"))
