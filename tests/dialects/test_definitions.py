"""Ops of other xDSL dialects that `define_op` has given a meaning."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from ir_opt.commands import opt
from xdsl import irdl
from xdsl.dialects import arith, scf
from xdsl.ir import Dialect, ParametrizedAttribute, TypeAttribute
from xdsl.traits import Pure

import fulgurite
from fulgurite import InvalidIR, aten, define_op, format_module, parse_module, prim

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_dialect.py"


@irdl.irdl_attr_definition
class RangeType(ParametrizedAttribute, TypeAttribute):
    name = "demo.range"


@irdl.irdl_op_definition
class MeasureOp(irdl.IRDLOperation):
    name = "demo.measure"
    x, result = irdl.operand_def(), irdl.result_def(RangeType)
    traits = irdl.traits_def(Pure())


@irdl.irdl_op_definition
class ScaleOp(irdl.IRDLOperation):
    name = "demo.scale"
    x, range, result = irdl.operand_def(), irdl.operand_def(RangeType), irdl.result_def()
    traits = irdl.traits_def(Pure())


@irdl.irdl_op_definition
class RepeatOp(irdl.IRDLOperation):
    name = "demo.repeat"
    x, result = irdl.operand_def(), irdl.result_def()
    times, body = irdl.prop_def(), irdl.region_def()
    traits = irdl.traits_def(Pure())


@irdl.irdl_op_definition
class LogOp(irdl.IRDLOperation):
    name = "demo.log"
    values, label = irdl.var_operand_def(), irdl.opt_attr_def()


class Range(NamedTuple):
    """A tuple that holds its operand, which nothing may take apart or overwrite."""

    source: torch.Tensor


def loop(x, times, body):
    for _ in range(times):
        x = body(x)
    return x


@pytest.fixture
def demo():
    ops = [MeasureOp, ScaleOp, RepeatOp, LogOp]
    fulgurite.register_dialect(Dialect("demo", ops, [RangeType]))
    logged = []
    measure = define_op(MeasureOp, Range)(lambda x: RangeType())
    scale = define_op(ScaleOp, lambda x, r: x / r.source.abs().max())(lambda x, range: x.type)
    fulgurite.gradient(scale)(lambda grad, out, x, range: scale(grad, range))
    log = define_op(LogOp, lambda xs, label: logged.append((label, xs[0].sum().item())))
    return SimpleNamespace(
        measure=measure, scale=scale, log=log(lambda values, label=None: ()), logged=logged
    )


def define_repeat(**options):
    return define_op(RepeatOp, **options)(lambda x, times, body: x.type)


def in_place_of_clone(make):
    @fulgurite.rewrite(aten("clone"), keeps_values=True)
    def swap(op, x, *_):
        return make(x)

    return swap


def derivatives(function, x):
    y = function(x)
    (plain,) = torch.autograd.grad(y.sin().sum(), x, retain_graph=True)
    (first,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    return y, plain, first, torch.autograd.grad(first.square().sum(), x)


def assert_like(program, function, sizes=(5,)):
    for size in sizes:
        x = torch.randn(size, 3, requires_grad=True)
        torch.testing.assert_close(derivatives(program, x), derivatives(function, x))


def test_the_example(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    text = capsys.readouterr().out
    assert "iter.repeat" in text
    assert opt(text, "--load", EXAMPLE, "-p", "default", "--check").status == 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_value_of_a_foreign_type_is_saved_for_backward(demo, dynamic):
    swap = in_place_of_clone(lambda x: demo.scale(x, demo.measure(x)))
    program = fulgurite.lower(lambda x: x.exp().clone().tanh() * x, dynamic=dynamic)
    program = program.run_passes([swap, "default"])
    assert_like(program, lambda x: (x.exp() / x.exp().max().detach()).tanh() * x, (5, 7))
    assert "!demo.range" in str(program).partition("func.func @backward")[2].partition("{\n")[0]
    assert "demo.scale" in str(program.explain())


def test_a_foreign_value_is_safe_from_the_callers_writes(demo):
    swap = in_place_of_clone(lambda x: demo.scale(x, demo.measure(x)))
    x = torch.tensor([1.0, 4.0], requires_grad=True)
    y = fulgurite.lower(lambda x: x.clone()).run_passes([swap, "default"])(x)
    x.data.fill_(100)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0.25, 0.25]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_region_differentiates_and_fuses_through_the_expansion(demo, dynamic):
    repeat = define_repeat(expansion=loop)
    inner = lambda y, x: repeat(y, 2, lambda z: aten("mul.Tensor")(prim.sin(z), x))
    swap = in_place_of_clone(lambda x: repeat(x, 2, lambda y: inner(y, x) + 1))
    eager = lambda x: loop(x, 2, lambda y: loop(y, 2, lambda z: z.sin() * x) + 1).cos()
    program = fulgurite.lower(lambda x: x.clone().cos(), dynamic=dynamic).run_passes(swap)
    assert_like(program, eager, (5, 7))
    assert_like(fast := program.run_passes("default"), eager, (5, 7))
    assert "demo." not in str(fast) and all(len(x.kernels) == 2 for x in fast.explain().graphs)


@pytest.mark.parametrize("options", [{"impl": loop}, {"expansion": loop}], ids=["run", "expand"])
def test_a_region_with_a_gradient_rule_at_every_stage(demo, options):
    repeat = define_repeat(**options)
    # The body is linear and its own transpose.
    fulgurite.gradient(repeat)(lambda grad, out, x, times, body: repeat(grad, times, body))
    swap = in_place_of_clone(lambda x: repeat(x, 3, lambda y: aten("flip")(y, [0]) * 0.5))
    function, x = lambda x: x.exp().clone().sin(), torch.randn(5, 3, requires_grad=True)
    program = fulgurite.lower(function, (x,)).run_passes(swap)
    assert_like(program.run_passes("default"), lambda x: (x.exp().flip(0) / 8).sin())
    checker = fulgurite.Checker(module := parse_module(str(program)))

    def check(step):
        assert format_module(parse_module(format_module(module))) == format_module(module)
        checker(step)

    fulgurite.run_pipeline(module, "default", check)
    assert ("demo.repeat" in format_module(module).partition("@reference(%")[0]) == (
        "impl" in options
    )


def test_a_random_op_in_a_region_samples_once(demo):
    repeat, x = define_repeat(expansion=loop), torch.ones(64, requires_grad=True)
    drop = lambda y: aten("native_dropout")(y, 0.5, True)[0]
    program = fulgurite.lower(lambda x: x.clone(), (x,))
    program = program.run_passes(in_place_of_clone(lambda x: repeat(x, 2, drop)))
    y = program.run_passes("default")(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x, create_graph=True)[0], y)
    assert opt(str(program), "-p", "default", "--check").err == ""


def test_its_rule_holds_for_vjp_of_vjp(demo):
    swap = in_place_of_clone(lambda x: demo.scale(x * x, demo.measure(x)))
    x = torch.tensor([1.0, 4.0], requires_grad=True)
    module = parse_module(str(fulgurite.lower(lambda x: x.clone(), (x,)).run_passes(swap)))
    fulgurite.run_pipeline(module, "vjp,default")
    _, gradient = fulgurite.Executable(module)(x, torch.ones(2, requires_grad=True))
    assert (
        gradient.tolist() == [0.5, 2]
        and torch.autograd.grad(gradient.sum(), x)[0].tolist() == [0.5] * 2
    )


def test_a_later_pass_that_changes_values_reaches_second_derivatives(demo):
    @fulgurite.rewrite(demo.measure)
    def of_double(op, x):
        return None if fulgurite.producer(x) else demo.measure(x * 2)

    swap = in_place_of_clone(lambda x: demo.scale(x, demo.measure(x)))
    program = fulgurite.lower(lambda x: x.clone()).run_passes([swap, "autodiff", of_double])
    x = torch.tensor([1.0, 4.0], requires_grad=True)
    assert torch.autograd.grad(program(x).sum(), x, create_graph=True)[0].tolist() == [0.125] * 2


def test_only_pure_ops_are_merged_and_dropped(demo):
    def noisy(x):
        demo.measure(x * 3)
        for label in ("a", "a", None):
            demo.log([x], label)
        return demo.scale(x, demo.measure(x)) + demo.scale(x, demo.measure(x))

    for pipeline in ("default", "xdsl.cse,xdsl.dce"):
        program = fulgurite.lower(lambda x: x.clone().exp())
        program = program.run_passes([in_place_of_clone(noisy), pipeline])
        torch.testing.assert_close(program(torch.ones(2)), torch.full((2,), 2.0).exp())
        assert demo.logged == [("a", 2), ("a", 2), (None, 2)]
        assert str(program).count("demo.measure") == str(program).count("demo.scale") == 1
        demo.logged.clear()


def test_stock_cse_keeps_histories_apart(demo):
    swap = in_place_of_clone(lambda x: demo.scale(x, demo.measure(x)))
    program = fulgurite.lower(lambda x: (x.clone().sin(), x.clone().cos()))
    for y in program.run_passes([swap, "xdsl.cse"])(torch.ones(2, requires_grad=True)):
        y.sum().backward()


def test_properties_tell_ops_apart_and_cost_is_reported(demo):
    repeat = define_repeat(impl=loop, cost=7)
    swap = in_place_of_clone(
        lambda x: repeat(x, 1, lambda y: y * 2) + repeat(x, 2, lambda y: y * 2)
    )
    program = fulgurite.lower(lambda x: x.clone()).run_passes([swap, "default"])
    assert program(torch.ones(2)).tolist() == [6, 6]
    ops = fulgurite.ops(program.ir.clone(), repeat)
    found = [(op.argument("times"), fulgurite.analysis.cost_of(op).flops) for op in ops]
    assert found == [(1, 14), (2, 14)]


def test_xdsls_own_ops_can_be_given_a_meaning():
    def run_for(lb, ub, step, iter_args, body):
        for index in range(lb, ub, step):
            iter_args = (body(index, *iter_args),)
        return iter_args[0]

    define_op(arith.ConstantOp, lambda value: value)(lambda value: None)
    define_op(scf.ForOp, run_for)(lambda lb, ub, step, iter_args, body: [x.type for x in iter_args])
    module = parse_module("""
    !t = !torch.tensor<[2], f32, "cpu">
    func.func @main(%x: !t, %n: index) -> !t {
      %0 = arith.constant 0 : index
      %1 = arith.constant 1 : index
      %e = prim.add(%x, %x) : !t
      %y = scf.for %i = %0 to %n step %1 iter_args(%a = %x) -> (!t) {
        %b = prim.mul(%a, %e) : !t
        scf.yield %b : !t
      }
      return %y : !t
    }""")
    fulgurite.run_pipeline(module, "default")
    assert fulgurite.Executable(module)(torch.tensor([1.0, 2.0]), 3)[0].tolist() == [8, 128]


@pytest.mark.parametrize(
    ("impl", "message"),
    [
        (lambda x, times, body: x[:1], r"must give .*\[2\].*, not .*\[1\]"),
        (lambda x, times, body: x.numpy(), "must give .*, not array"),
        (lambda x, times, body: x.add_(1), "wrote to an operand"),
        (lambda x, times, body: body(x.double()), "a region of demo.repeat takes"),
    ],
)
def test_a_wrong_implementation_raises(demo, impl, message):
    repeat = define_repeat(impl=impl)
    swap = in_place_of_clone(lambda x: repeat(x, 1, prim.sin))
    with pytest.raises(RuntimeError, match=rf"test_definitions.py:\d+: .*{message}"):
        fulgurite.lower(lambda x: x.exp().clone()).run_passes([swap, "default"])(torch.ones(2))


def test_a_missing_gradient_raises(demo):
    repeat, x = define_repeat(impl=loop), torch.ones(2, requires_grad=True)
    program = fulgurite.lower(lambda x: x.clone())
    program = program.run_passes(in_place_of_clone(lambda x: repeat(x, 1, lambda y: y * x)))
    with pytest.raises(InvalidIR, match=r"py:\d+: error: a gradient flows through demo.repeat"):
        program(x).sum().backward()
    fulgurite.gradient(repeat)(lambda grad, *_: grad)
    with pytest.raises(InvalidIR, match="uses a value with grad in a region"):
        program.run_passes("default")(x)


def test_the_type_rule_verifies_text(demo):
    text = """func.func @main(%x: !torch.tensor<[2], f32, "cpu", grad>, %r: !demo.range) {
      %y = "demo.scale"(%x, %r) : (!torch.tensor<[2], f32, "cpu", grad>, !demo.range) -> TYPE
      return
    }"""
    for type in ('!torch.tensor<[3], f32, "cpu", grad>', '!torch.tensor<[2], f32, "cpu">'):
        with pytest.raises(InvalidIR, match=r"2:7: error: demo.scale gives"):
            parse_module(text.replace("TYPE", type))


def test_wrong_definitions(demo):
    for define, message in (
        (lambda: define_op(ScaleOp), "needs an implementation or an expansion"),
        (lambda: define_op("demo.scale", loop), "takes a class"),
        (lambda: define_op(ScaleOp, loop)(lambda x: x.type), "needs the parameter 'range'"),
        (lambda: define_op(ScaleOp, loop)(lambda x, rang: x.type), "did you mean range"),
        (lambda: fulgurite.register_dialect(Dialect("prim")), "'prim' is taken"),
        (lambda: fulgurite.register_dialect(ScaleOp), "takes an xdsl.ir.Dialect"),
        (lambda: fulgurite.gradient(demo.scale, scope="pipeline"), "leave out `scope`"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            define()


@pytest.mark.parametrize("how", [fulgurite.emit, fulgurite.derive])
def test_a_traced_function_can_call_them(demo, how):
    weight, x = torch.nn.Parameter(torch.randn(5), requires_grad=False), torch.randn(5)
    swap = in_place_of_clone(lambda w: how(lambda w: demo.scale(w.sin(), demo.measure(w)), w))
    program = fulgurite.lower(lambda x: x * weight.clone()).run_passes([swap, "decompose,fuse"])
    for _ in range(2):
        torch.testing.assert_close(program(x), x * weight.sin() / weight.abs().max())
        weight.mul_(2)


def test_a_result_that_is_saved_can_be_listed_and_packed(demo):
    @fulgurite.module_pass
    def save_zeros(module):
        (saved,) = fulgurite.saved_tensors(module)
        assert saved.op.name == "demo.scale"
        saved.pack(lambda x: x * 0, lambda x: x)

    x = torch.randn(5, requires_grad=True)
    swap = in_place_of_clone(lambda x: demo.scale(x, demo.measure(x)))
    y = fulgurite.lower(lambda x: x.clone().sin()).run_passes([swap, "autodiff", save_zeros])(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (1 / x.abs().max()).expand(5))


@pytest.mark.parametrize("has_rule", [False, True])
def test_jvp_and_vmap_follow_the_rule_or_else_the_expansion(has_rule):
    repeat = define_repeat(expansion=loop)
    if has_rule:
        fulgurite.gradient(repeat)(lambda grad, out, x, times, body: grad * 2)
    swap = in_place_of_clone(lambda x: repeat(x, 2, prim.sin))
    xs = torch.randn(2, 3, requires_grad=True)
    module = fulgurite.lower(lambda x: x.clone(), (xs[0],)).run_passes(swap).ir
    fulgurite.run_pipeline(module, "jvp,vmap{size=2}")
    slope = 2 if has_rule else xs.sin().cos() * xs.cos()
    torch.testing.assert_close(fulgurite.Executable(module)(xs, xs), [xs.sin().sin(), slope * xs])
