import pickle
import sys
from dataclasses import dataclass
from typing import Literal

import pytest
import torch
from xdsl.passes import ModulePass

import fulgurite
from fulgurite import InvalidIR, PassFailed, aten, prim
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import source_line
from fulgurite.pipelines import parse_pipeline, registry

TEXT = """!g = !torch.tensor<[s0], f32, "cpu", grad>
func.func @main(%x: !g) -> !g {
  %0 = torch.aten.tanh.default(%x) : !g
  func.return %0 : !g
}
"""


def after(pipeline):
    module = fulgurite.parse_module(TEXT, "in.mlir")
    fulgurite.run_pipeline(module, pipeline)
    return module


def rewriting(pattern):
    return fulgurite.rewrite(aten("tanh"))(pattern)


def test_replacement_has_inferred_grad_and_the_source_line():
    module = after(rewriting(lambda op, x: prim.sinh(x) / prim.cosh(x)))
    made = [(op.name, op.values[0].grad, source_line(op)) for op in fulgurite.ops(module)]
    assert made == [(f"prim.{name}", True, "in.mlir:3") for name in ("sinh", "cosh", "div")]


def test_declining_leaves_nothing_behind():
    def declines(op, x):
        prim.exp(aten("rand_like")(x))

    assert [op.name for op in fulgurite.ops(after(rewriting(declines)))] == [aten("tanh").name]


@pytest.mark.parametrize("copies", [1, 2])
def test_rewrite_that_never_settles(copies):
    def again(op, x):
        return sum(aten("tanh")(x) for _ in range(copies))

    with pytest.raises(PassFailed, match=r"in.mlir:3:3: error: the rewrite again never settles"):
        after(rewriting(again))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (lambda op, x: aten("detach")(x), "only aten.detach drops it"),
        (lambda op, x: x.to(torch.float64), r"is .*f64.*, not .*f32"),
        (lambda op, x: (x, x), r"is .*>, .*>, not"),
        (lambda op, x: 1.0, "must be values, got 1.0"),
        (lambda op, x: op.values[0], "cannot be its own result"),
        (lambda op, x: op.values[0] * 2, "cannot use its result"),
        (lambda op, x: x + x.to(torch.float64), "prim.add needs one shape, dtype"),
    ],
)
def test_wrong_replacement(pattern, message):
    with pytest.raises(InvalidIR, match=rf"in.mlir:3:3: error: .*{message}.*\n  in pass"):
        after(rewriting(pattern))


def test_pass_that_breaks_the_module_is_named():
    @fulgurite.module_pass
    def lying(module):
        for op in fulgurite.ops(module):
            with fulgurite.Builder.before(op):
                aten("exp").emit(op.arguments, [op.values[0].type.replace(shape=[3])])

    with pytest.raises(InvalidIR, match=r"exp.default gives .*\n  after pass 'lying'"):
        after("lying")


def give_up(*_):
    raise Unsupported("not today")


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda: rewriting(give_up),
        lambda: fulgurite.module_pass(give_up),
        lambda: fulgurite.gradient(aten("tanh"))(give_up) and "autodiff",
        lambda: fulgurite.decomposition(aten("tanh"))(give_up) and "autodiff,decompose",
    ],
    ids=["rewrite", "module_pass", "gradient", "decomposition"],
)
def test_giving_up_is_no_silent_fallback(pipeline):
    program = fulgurite.lower(torch.tanh).run_passes(pipeline())
    with pytest.raises(PassFailed, match="not today"):
        program(torch.randn(3, requires_grad=True))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda out, x: (x, x), "needs 1 values, got 2"),
        (lambda out, x: prim.cat([x, x], 0), r"gives .*2\*s0"),
    ],
)
def test_wrong_decomposition(rule, message):
    fulgurite.decomposition(aten("tanh"))(rule)
    with pytest.raises(InvalidIR, match=f"decomposition of torch.aten.tanh.default {message}"):
        after("autodiff,decompose")


def test_decomposition_may_decline():
    fulgurite.decomposition("tanh", exact_gradient=True)(lambda out, x: None)
    assert [op.name for op in fulgurite.ops(after("decompose"))] == [aten("tanh").name]


@dataclass(frozen=True)
class Tuned(ModulePass):
    name = "tuned"

    budget: float | int | str | None = None
    rate: float = 1.0
    fast_path: bool = False
    policy: Literal["min-cut", "all"] = "all"
    keep: tuple[str, ...] = ()

    def apply(self, ctx, op):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("budget=0.5", Tuned(budget=0.5)),
        ("budget=1024", Tuned(budget=1024)),
        ('budget="4GiB"', Tuned(budget="4GiB")),
        ("budget=4GiB", Tuned(budget="4GiB")),
        ("budget=1.5GiB", Tuned(budget="1.5GiB")),
        ('budget="a, {b}"', Tuned(budget="a, {b}")),
        ("budget=none rate=1e-3", Tuned(rate=0.001)),
        ("rate=2 fast-path", Tuned(rate=2.0, fast_path=True)),
        ("\n policy = min-cut ,\r\n fast_path=false ", Tuned(policy="min-cut")),
        ("keep=aten.mm, bmm, rate=3", Tuned(keep=("aten.mm", "bmm"), rate=3.0)),
    ],
)
def test_options(options, wanted):
    registry.register(Tuned)
    (_, parsed) = parse_pipeline(f" cse ,\n tuned {{{options}}},\n")
    assert repr(parsed) == repr(wanted)
    assert parse_pipeline(str(parsed)) == (wanted,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fuze", "there is no pass 'fuze'; did you mean fuse?"),
        ("tuned{budgte=1}", "no option 'budgte'; did you mean budget?"),
        ("cse{a=1}", "it takes none"),
        ("tuned{rate=fast}", "'rate' of tuned takes float, got fast"),
        ("tuned{rate}", "takes float, got no value"),
        ("tuned{policy=some}", "takes Literal"),
        ("tuned{rate=1 rate=2}", "given twice"),
        ("tuned{rate=}", "cannot read"),
        ("tuned{rate=1", "cannot read"),
        ("cse dce", "cannot read"),
        ("default{target=tpu}", "there is no target 'tpu'"),
    ],
)
def test_bad_pipeline(text, message):
    registry.register(Tuned)
    with pytest.raises(ValueError) as caught:
        parse_pipeline(text)
    assert message in str(caught.value)


def test_default_is_spelled_out_within_a_pipeline():
    steps = fulgurite.passes.Default(budget="4GiB").passes()
    assert parse_pipeline("dce,default{budget=4GiB}") == (fulgurite.passes.DCE(), *steps)


def test_built_in_names_are_kept():
    def fuse(module):
        pass

    with pytest.raises(ValueError, match="'fuse' is a built-in pass"):
        fulgurite.module_pass(fuse)


@pytest.mark.parametrize("name", ["rewrite", "decomposition", "gradient"])
def test_decorator_without_operators(name):
    with pytest.raises(TypeError, match=f"{name} needs the operators"):
        getattr(fulgurite, name)()
    with pytest.raises(TypeError, match="expected an operator"):
        getattr(fulgurite, name)(give_up)


def install(entry_point, folder, monkeypatch):
    (info := folder / "installed_passes-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed-passes\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[fulgurite.passes]\nany = {entry_point}\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(registry, "load_installed", registry.load_installed.__wrapped__)


def test_entry_point(tmp_path, monkeypatch):
    (tmp_path / "installed_passes.py").write_text(
        "import fulgurite\n@fulgurite.module_pass\ndef from_afar(module, *, level=1): pass\n"
    )
    install("installed_passes", tmp_path, monkeypatch)
    (found,) = parse_pipeline("from-afar{level=2}")
    assert pickle.loads(pickle.dumps(found)) == sys.modules["installed_passes"].from_afar(level=2)


def test_entry_point_that_is_no_pass(tmp_path, monkeypatch):
    install("math:sin", tmp_path, monkeypatch)
    with pytest.raises(ValueError, match=r"math:sin, .* is neither a module nor a pass"):
        parse_pipeline("from-afar")


def test_a_rewrite_sees_every_function_and_region():
    module = fulgurite.parse_module("""!t = !torch.tensor<[4], f32, "cpu">
        func.func @callee(%x: !t) -> !t {
          %0 = prim.neg(%x) : !t
          func.return %0 : !t
        }
        func.func @main(%x: !t) -> !t {
          %0 = func.call @callee(%x) : (!t) -> !t
          %1 = fusion.region(%0) : !t {
          ^bb0(%y: !t):
            %2 = prim.neg(%y) : !t
            fusion.yield(%2)
          }
          func.return %1 : !t
        }""")
    fulgurite.run_pipeline(module, fulgurite.rewrite(prim.neg)(lambda op, x: x * -1))
    names = [op.name for op in module.walk()]
    assert (names.count("prim.neg"), names.count("prim.mul")) == (0, 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_region_that_a_rewrite_has_emptied_still_runs(device):
    @fulgurite.rewrite(prim.neg, keeps_values=True)
    def cancel(op, x):
        source = fulgurite.producer(x)
        return source.arguments[0] if source and source.operator is prim.neg else None

    x = torch.randn(4, device=device)
    program = fulgurite.lower(lambda x: x.neg().neg()).run_passes(
        ["decompose,fuse", cancel, "lower"]
    )
    assert torch.equal(y := program(x), x) and y.data_ptr() != x.data_ptr()
    assert program.explain().fusions == 1 and "prim.neg" not in str(program)


@pytest.mark.parametrize("decorator", [fulgurite.rewrite, fulgurite.gradient])
@pytest.mark.parametrize(
    ("name", "instead", "model"),
    [
        ("clip", "clamp", lambda x: x.clip(0, 1)),
        ("relu6", "hardtanh", torch.nn.functional.relu6),
        ("square", "pow.Tensor_Scalar", torch.square),
        ("matmul", "mm", lambda x: x @ x),
        ("layer_norm", "native_layer_norm", lambda x: torch.layer_norm(x, [3])),
        ("relu_", "relu", lambda x: (x + 1).relu_()),
    ],
)
def test_an_op_that_capture_expands_cannot_be_matched(decorator, name, instead, model):
    with pytest.raises(ValueError, match=rf'never apply.*match aten\("{instead}"\)'):
        decorator(aten(name))
    decorator(aten(instead))
    captured = fulgurite.lower(lambda x: model(x), (torch.ones(3, 3),)).ir
    assert list(fulgurite.ops(captured, instead)) and not list(fulgurite.ops(captured, name))


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda: fulgurite.rewrite("linear")(lambda op, *_: None),
        lambda: fulgurite.gradient("linear", scope="pipeline")(lambda *_: NotImplemented),
        lambda: fulgurite.gradient("linear")(lambda *_: NotImplemented) and "autodiff",
    ],
)
def test_a_rule_does_not_miss_a_linear_that_capture_expands(pipeline):
    program, x = (
        fulgurite.lower(torch.nn.functional.linear).run_passes(pipeline()),
        torch.ones(2, 3),
    )
    program(x, x)
    with pytest.raises(PassFailed, match=r'match aten\("addmm"\)'):
        program(x, x[0])


@pytest.mark.parametrize("linear", [torch.ops.aten.linear, torch.ops.aten.linear.default])
def test_linear_stays_one_op_however_it_is_called(linear):
    x = torch.ones(2, 3)
    assert "aten.linear" in str(fulgurite.lower(lambda x: linear(x, x), (x,)))
