"""A user's pass or gradient rule is applied, or the call raises."""

import types
import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import fulgurite
from fulgurite import FellBack, aten


def to_relu(**options):
    def to_relu(op, x):
        return aten("relu")(x)

    return fulgurite.rewrite(aten("tanh"), **options)(to_relu)


def straight_through(**options):
    def straight_through(grad, out, x):
        return grad

    return fulgurite.gradient(aten("round"), **options)(straight_through)


def two():
    return torch.tensor([2.0], requires_grad=True)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def under(context):
    def route(program, x):
        with context():
            return program(x)

    return route


def hooked(program, x):
    program[0].register_backward_hook(lambda *_: None)
    with warnings.catch_warnings(action="ignore"):  # It is deprecated.
        return program(x.requires_grad_())


def inside(wrap, method="__call__"):
    def route(program, x):
        return wrap(lambda x: getattr(program, method)(x + 0) + 0)(x)

    return route


def dynamo_alone(function):
    return torch.compile(function, backend="eager")


EAGER_ROUTES = {
    "dispatch mode": under(Passing),
    "global hook": under(lambda: FlopCounterMode(display=False)),
    "backward hook": hooked,
    "stance": lambda program, x: under(lambda: torch.compiler.set_stance("force_eager"))(
        program, x
    ),
    "forced backend": under(lambda: torch.compiler.set_stance(force_backend="eager")),
    "checkpoint_sequential": lambda program, x: checkpoint_sequential(
        program, 1, x, use_reentrant=False
    ),
}


def test_pass_that_changes_values_holds_under_vmap():
    program = fulgurite.lower(nn.Sequential(nn.Tanh())).run_passes([to_relu(), "default"])
    assert torch.vmap(program)(two()[None]).item() == 2


@pytest.mark.parametrize("route", EAGER_ROUTES)
def test_pass_that_changes_values_is_never_dropped(route):
    program = fulgurite.lower(nn.Sequential(nn.Tanh()))
    with pytest.raises(FellBack, match=r"(?s)\.py:\d+: error: .* would drop the pass 'to-relu'"):
        EAGER_ROUTES[route](program.run_passes([to_relu(), "default"]), two())
    declared = program.run_passes([to_relu(keeps_values=True), "default"])
    assert EAGER_ROUTES[route](declared, two()).item() == pytest.approx(0.964, abs=1e-3)


@pytest.mark.parametrize("method", ["__call__", "forward"])
@pytest.mark.parametrize("outer", [dynamo_alone, lambda f: fulgurite.lower(f).run_passes("cse")])
def test_pass_holds_inside_another_compiled_function(outer, method):
    torch.compiler.reset()
    program = fulgurite.lower(nn.Sequential(nn.Tanh())).run_passes([to_relu(), "default"])
    assert inside(outer, method)(program, two()).item() == 2


def test_program_compiles_once_a_dispatch_mode_has_ended():
    program = fulgurite.lower(lambda x: x.sin()).run_passes("cse")
    under(Passing)(program, two())
    assert "TorchDispatchMode" in str(program.explain())
    program(two())
    assert program.explain().compilations == 1


def test_error_of_the_model_reaches_the_caller_but_no_handler_goes_on_in_eager():
    def guarded(x, i):
        try:
            return x.tanh()[i]
        except IndexError:
            return x.tanh()

    passes, bad = [to_relu(), "default"], torch.tensor([5])
    with pytest.raises(IndexError):
        fulgurite.lower(lambda x, i: x.tanh()[i]).run_passes(passes)(two(), bad)
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        fulgurite.lower(lambda x: x.tanh().view(5)).run_passes(passes)(two())
    with pytest.raises(FellBack, match="an op raised IndexError"):
        fulgurite.lower(guarded).run_passes(passes)(two(), bad)


def test_backend_refuses_to_drop_a_pass():
    def broken(x):
        return x.tanh().nonzero().squeeze().tanh()

    options = {"pipeline": [to_relu(), "default"]}
    assert torch.compile(lambda x: x.tanh(), backend="fulgurite", options=options)(two()) == 2
    with pytest.raises(Exception, match=r"depends on data|would drop"):
        torch.compile(lambda x: broken(x + 1), backend="fulgurite", options=options)(two())


def test_backend_refuses_to_drop_a_pass_before_the_first_graph():
    def rest(x):
        return x + 0

    def broken(x):
        for _ in range(1):
            print(end="")
        return rest(x.tanh())

    model = torch.compile(broken, backend="fulgurite", options={"pipeline": [to_relu(), "default"]})
    for _ in range(2):
        with pytest.raises(Exception, match=r"(?s)test_fallbacks.py:\d+: .* would drop the pass"):
            model(two())


@pytest.mark.parametrize(
    "model",
    [nn.Sequential(nn.Tanh()), type("Own", (nn.Module,), {"forward": lambda _, x: x.tanh()})()],
)
def test_backend_applies_a_pass_to_a_module(model):
    options = {"pipeline": [to_relu(), "default"]}
    model = torch.compile(model, backend="fulgurite", options=options)
    assert [model(x).sum() for x in (two(), two().expand(2))] == [2, 4]


def test_lowering_a_program_again_drops_no_pass():
    program = fulgurite.lower(lambda x: x.tanh())
    with pytest.raises(FellBack, match=r"\.py:\d+: error: .* would drop the pass 'to-relu'"):
        fulgurite.lower(program.run_passes([to_relu(), "default"]))
    assert "torch.aten.tanh" in str(fulgurite.lower(program.run_passes("default"), (two(),)))


@pytest.mark.parametrize(
    "pack", [lambda y: (y, 1), lambda y: {"hidden": [y]}, lambda y: types.SimpleNamespace(y=y)]
)
def test_method_that_goes_around_the_program_raises(pack):
    class Model(nn.Linear):
        def encode(self, x):
            return pack(x.tanh())

        def pick(self, x):
            return pack((x, x[:1], self.weight.detach()))

    program = fulgurite.lower(Model(1, 1)).run_passes([to_relu(), "default"])
    program.pick(two())
    with pytest.raises(FellBack, match=r"encode\(\) does not call the model"):
        program.encode(two())


def test_pass_holds_in_a_submodule_that_a_method_calls():
    class Model(nn.Sequential):
        def generate(self, x):
            return self(self[0](x))

    program = fulgurite.lower(Model(nn.Tanh())).run_passes([to_relu(), "default"])
    assert [program.generate(two()) for _ in range(3)] == [2] * 3
    assert program.explain().compilations <= 3


@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
def test_pass_holds_under_a_stance_that_delays_compiling(stance):
    program = fulgurite.lower(lambda x: x.tanh()).run_passes([to_relu(), "default"])
    with torch.compiler.set_stance(stance):
        assert [program(two()) for _ in range(3)] == [2] * 3


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: fulgurite.lower(f).run_passes("default"),
        lambda f: torch.compile(f, backend="fulgurite"),
    ],
)
def test_rules_that_come_after_a_compilation_hold(wrap):
    program, x = wrap(lambda x: x.round() + x.erfinv()), torch.zeros((), requires_grad=True)
    (before,) = torch.autograd.grad(program(x), x)
    straight_through()
    assert torch.autograd.grad(program(x), x)[0] == before + 1
    fulgurite.decomposition(aten("erfinv"))(lambda out, x: x + 5)
    assert program(x) == 5


def slopes(program):
    x = torch.tensor([1.75], requires_grad=True)
    (plain,) = torch.autograd.grad(program(x), x)
    (slope,) = torch.autograd.grad(program(x), x, create_graph=True)
    return plain.item(), slope.item(), torch.autograd.grad(slope, x)[0].item()


def test_rule_of_a_pipeline_holds_there_alone_and_to_second_order():
    program = fulgurite.lower(lambda x: x.round() * x, (two(),))
    ruled = program.run_passes([straight_through(scope="pipeline"), "default"])
    assert slopes(ruled) == (3.75, 3.75, 2)
    assert slopes(program.run_passes("default")) == (2, 2, 0)
    assert not ruled.explain().unfused
    assert fulgurite.format_module(fulgurite.parse_module(str(ruled))) == str(ruled)


def test_rule_of_a_pipeline_comes_before_autodiff():
    program = fulgurite.lower(lambda x: x.round(), (two(),))
    with pytest.raises(fulgurite.PassFailed, match="before autodiff"):
        program.run_passes(["default", straight_through(scope="pipeline")])


def test_rule_of_the_process_holds_or_raises():
    program = fulgurite.lower(lambda x: x.round() * x).run_passes("default")
    straight_through()
    assert slopes(program) == (3.75, 3.75, 2)
    x = torch.tensor([1.75])
    assert torch.vmap(torch.func.grad(program))(x) == 3.75
    with pytest.raises(FellBack, match=r"the gradient rule for torch\.aten\.round"):
        torch.vmap(fulgurite.lower(lambda x: x.round_()).run_passes("default"))(x)


def test_rule_is_not_lost_to_a_pass_that_merges_its_op():
    rule = fulgurite.gradient(aten("linear"), scope="pipeline")(
        lambda grad, out, x, w, b: [None] * 3
    )
    x, weight = torch.randn(32, 4), torch.randn(1024, 4, requires_grad=True)

    def loss(weight):
        logits = nn.functional.linear(x, weight)
        return nn.functional.cross_entropy(logits, torch.arange(32)) + weight.sum()

    y = fulgurite.lower(loss).run_passes([rule, "canonicalize,chunk-loss,autodiff"])(weight)
    assert torch.autograd.grad(y, weight)[0].eq(1).all()


def test_pass_after_autodiff_is_not_dropped_under_create_graph():
    program = fulgurite.lower(lambda x: x.tanh()).run_passes(["autodiff", to_relu()])
    (slope,) = torch.autograd.grad(program(x := two()), x, create_graph=True)
    assert slope == torch.autograd.grad(program(x), x)[0] == 1 - x**2
