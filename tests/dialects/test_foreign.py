"""Ops of other xDSL dialects, about which nothing is known."""

import pytest
import torch
from ir_opt.commands import opt
from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, i64

import fulgurite
from fulgurite import InvalidIR, format_module, parse_module
from fulgurite.dialects.text import context
from fulgurite.ir import foreign, functions
from fulgurite.ir.op import is_foreign
from fulgurite.passes.kernels import KernelStep
from fulgurite.pipelines.registry import BUILT_IN

TYPES = '!t = !torch.tensor<[4], f32, "cpu">\n!g = !torch.tensor<[4], f32, "cpu", grad>\n'
# Its regions use values from outside, hold our ops, and call a function that nothing else does.
MIXED = f"""{TYPES}
ml_program.global private @table(dense<[1, 2]> : tensor<2xi32>) : tensor<2xi32>
func.func @main(%w: !g, %x: !t) -> (!g, i32) {{
  %one = arith.constant 1 : i32
  %unused = arith.constant dense<0.5> : tensor<8xf32>
  %e = prim.exp(%x) : !t
  %s = prim.sin(%w) : !g
  %flag = arith.cmpi eq, %one, %one : i32
  %chosen = scf.if %flag -> (!t) {{
    %inner = prim.cos(%s) : !g
    %plain = torch.aten.detach.default(%inner) : !t
    scf.yield %plain : !t
  }} else {{
    %called = func.call @helper(%e) : (!t) -> !t
    scf.yield %called : !t
  }}
  %state = "other.open"(%chosen) ({{
    "other.jump"()[^next] : () -> ()
  ^next:
    "other.end"(%e) : (!t) -> ()
  }}) {{mode = #other.mode<a,  b>}} : (!t) -> !other.state<1, "x">
  %a = "other.read"(%state) : (!other.state<1, "x">) -> !t
  %b = "other.read"(%state) : (!other.state<1, "x">) -> !t
  %sum = prim.add(%a, %b) : !t
  %y = prim.mul(%s, %sum) : !g
  func.return %y, %one : !g, i32
}}
func.func @helper(%x: !t) -> !t {{
  func.return %x : !t
}}"""


def main(body, result="!t"):
    return (
        f"{TYPES}func.func @main(%w: !g, %x: !t) -> {result} {{\n{body}\nreturn %y : {result}\n}}"
    )


def foreign_ops(module, name):
    ops = functions.lookup(module, name).body.ops
    return [foreign.name_of(op) for op in ops if is_foreign(op)]


def test_they_survive_each_pass_of_default_and_print():
    module, before = parse_module(MIXED), foreign_ops(parse_module(MIXED), "main")

    def reparses(step):
        for generic in (False, True):
            again = parse_module(format_module(module, generic=generic))
            assert format_module(again) == format_module(module)

    fulgurite.run_pipeline(module, "default", reparses)
    text = format_module(module)
    assert "fusion.launch" in text and "@helper(" in text and "#other.mode<a,  b>" in text
    assert foreign_ops(module, "forward") == before and before.count("other.read") == 2
    assert isinstance(functions.lookup(module, "forward").body.ops.first, arith.ConstantOp)


@pytest.mark.parametrize(
    "name", [name for name, kind in BUILT_IN.items() if not issubclass(kind, KernelStep)]
)
def test_each_built_in_pass_works_around_them(name):
    module, required = parse_module(MIXED), list(getattr(BUILT_IN[name], "requires", ()))
    if name == "vmap":
        with pytest.raises(fulgurite.PassFailed, match=r"cannot batch other\.open"):
            fulgurite.run_pipeline(module, name)
        return
    fulgurite.run_pipeline(module, [required, name])
    assert format_module(module).count('"other.read"') in (2, 4)  # Twice with a reference.


def test_they_are_drawn():
    assert opt(MIXED, "--emit", "dot").out.count("other.read") == 2


def test_running_names_the_op_and_its_line():
    text = main('%0 = prim.exp(%x) : !t\n%y = "other.op"(%0) : (!t) -> !t')
    for flags in (["--run"], ["-p", "default", "--run"], ["-p", "cse", "--check"]):
        assert opt(text, *flags).err.startswith("<stdin>:5:1: error: other.op cannot run")


@pytest.mark.parametrize("pipeline", ["default", "vjp"])
def test_a_gradient_through_one_names_the_op_and_its_line(pipeline):
    text = main('%0 = prim.exp(%w) : !g\n%y = "other.op"(%0) : (!g) -> !g', "!g")
    assert "<stdin>:5:1: error: a gradient flows through other.op" in opt(text, "-p", pipeline).err


def test_a_pass_can_add_one_to_a_program_and_another_take_it_out():
    @fulgurite.module_pass(keeps_values=True)
    def mark(module):
        with fulgurite.Builder.before(next(fulgurite.ops(module))) as builder:
            builder.insert(arith.ConstantOp(IntegerAttr(1, i64)))

    @fulgurite.module_pass(keeps_values=True)
    def unmark(module):
        for op in [op for op in module.walk() if isinstance(op, arith.ConstantOp)]:
            op.parent.erase_op(op)

    program, x = fulgurite.lower(lambda x: x.sin()), torch.ones(3, requires_grad=True)
    torch.testing.assert_close(program.run_passes([mark, "default", unmark])(x), x.sin())
    with pytest.raises(InvalidIR, match=r"test_foreign.py:\d+: error: arith.constant cannot run"):
        program.run_passes([mark, "default"])(x)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = arith.constnt 1 : i32", "4:6: .*did you mean arith.constant"),
        ('%y = "arith.constnt"() : () -> i32', "did you mean arith.constant"),
        (
            "%0 = arith.constant 1.0 : f32\n%y = arith.addi %0, %0 : f32",
            "5:1: .*Unexpected attribute f32",
        ),
        ("%y = other.op(%x) : !t", "there is no op other.op"),
        (
            '%y = "other.op"() ({\n%0 = prim.exp(%x) : !g\n}) : () -> !t',
            "5:1: .*no operand has grad",
        ),
        ('%y = "other.op"() ({\n"other.use"(%y) : (!t) -> ()\n}) : () -> !t', "other.use uses a"),
        ('%y = "other.op"() : () -> !torch.tensr<1>', "'torch.tensr' is not registered"),
        (
            '%0 = "other.op"() : () -> !torch.scalar<i64, static> %y = prim.exp(%x) : !t',
            "only torch.constant",
        ),
        ('%y = "other.op"() ({\nfunc.return\n}) : () -> !t', "can end only a function"),
        ('%0 = "other.op"() : () -> !other.t\n%y = prim.exp(%0) : !t', "5:1: .*prim.exp"),
        (
            '%y = "other.op"() : () -> !t\n"arith.addi"(%y) : (!t) -> ()',
            "5:1: .*addi does not verify",
        ),
    ],
)
def test_wrong_text(body, message):
    with pytest.raises(InvalidIR, match=message):
        parse_module(main(body))


def test_mlirs_builtin_tensor_is_no_argument_of_main():
    with pytest.raises(InvalidIR, match="is not a torch type"):
        parse_module("func.func @main(%x: tensor<4xf32>) { return }")


def test_a_long_line_leaves_an_unknown_type_as_it_is():
    type = f"!other.t<{', '.join(['word'] * 60)}>"
    text = main(f'%0 = "other.make"() : () -> {type}\n%y = "other.use"(%0) : ({type}) -> !t')
    assert format_module(parse_module(format_module(parse_module(text)))).count(type) == 2


def test_reducing_keeps_the_op_that_fails():
    text = main(
        '%0 = prim.exp(%w) : !g\n%1 = "other.op"(%0) : (!g) -> !g\n%y = prim.sin(%1) : !g', "!g"
    )
    out = opt(text, "-p", "autodiff", "--reduce").out
    assert "other.op" in out and "prim." not in out


DIALECT = """
from xdsl import irdl, ir, universe
import fulgurite

@irdl.irdl_op_definition
class Twice(irdl.IRDLOperation):
    name = "{name}.twice"
    x, y = irdl.operand_def(), irdl.result_def()
    assembly_format = "$x attr-dict `:` type($x) `->` type($y)"

fulgurite.define_op(Twice, lambda x: 2 * x)(lambda x: x.type)
DIALECT = ir.Dialect("{name}", [Twice])
UNIVERSE = universe.Universe(all_dialects=dict({name}=lambda: DIALECT))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, group, value):
        (tmp_path / f"{name}.py").write_text(DIALECT.format(name=name))
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {name}{value}\n")
        monkeypatch.syspath_prepend(tmp_path)
        context._installed.cache_clear()
        return main(f"%y = {name}.twice %x : !t -> !t")

    yield install
    context._installed.cache_clear()


@pytest.mark.parametrize(
    "entry",
    [
        ("by_object", "fulgurite.dialects", ":DIALECT"),
        ("by_module", "fulgurite.dialects", ""),
        ("by_universe", "xdsl.universe", ":UNIVERSE"),
    ],
)
def test_an_installed_dialect_is_found(install, entry):
    module, x = parse_module(install(*entry)), torch.arange(4.0)
    assert torch.equal(*fulgurite.Executable(module)(x.clone().requires_grad_(), x), 2 * x)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("absent", ":MISSING", "cannot load absent:MISSING"), ("wrong", ":Twice", "neither a module")],
)
def test_a_wrong_entry_point_fails_only_text_that_needs_it(install, name, value, message):
    text = install(name, "fulgurite.dialects", value)
    parse_module(MIXED)
    with pytest.raises(InvalidIR, match=message):
        parse_module(text)


def test_a_loaded_file_brings_its_dialects(tmp_path):
    (path := tmp_path / "mine.py").write_text(
        DIALECT.format(name="mine") + "from xdsl.dialects.comb import Comb"
    )
    text = main(
        "%0 = arith.constant 1 : i32\n%1 = comb.add %0, %0 : i32\n%y = mine.twice %x : !t -> !t"
    )
    assert "give it to fulgurite.register_dialect" in opt(text).err
    out = opt(text, "--load", path, "-p", "default").out
    assert "comb.add" in out and "mine.twice %x" in out
