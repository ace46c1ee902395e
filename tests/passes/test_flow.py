"""What passes and analyses make of branches and loops, from text."""

import pytest
import torch
from torch.testing import assert_close

import fulgurite
from fulgurite import Executable, InvalidIR, analysis, run_pipeline
from fulgurite.checking import Checker
from fulgurite.dialects.text import format_module, parse_module

TYPES = """
!t = !torch.tensor<[], bool, "cpu">
!n = !torch.tensor<[], i64, "cpu">
!r = !torch.tensor<[2, 4], f64, "cpu", grad>
!rs = !torch.tensor<[3, 2, 4], f64, "cpu", grad>
!w = !torch.tensor<[4, 4], f64, "cpu", grad>
"""
SCAN = """
func.func @main(%h: !r, %xs: !rs, %w: !w, %p: !t) -> !rs {
  %last, %ys = torch.scan([%h], [%xs], [%w, %p], reverse = true) : !r, !rs {
  ^bb0(%c: !r, %x: !r, %v: !w, %q: !t):
    %m = torch.aten.mm.default(%c, %v) : !r
    %y = torch.cond(%q, [%m, %x]) : !r {
    ^bb0(%a: !r, %b: !r):
      %0 = torch.aten.mul.Tensor(%a, %b) : !r
      torch.yield(%0)
    } {
    ^bb0(%a: !r, %b: !r):
      torch.yield(%b)
    }
    %next = torch.aten.sin.default(%y) : !r
    torch.yield(%next, %y)
  }
  func.return %ys : !rs
}
"""
WHILE = """
func.func @main(%h: !r, %xs: !rs, %w: !w, %p: !t) -> !r {
  %zero = torch.literal([0], [], i64, device("cpu")) : !n
  %count, %last = torch.while_loop([%zero, %h], [%w]) : !n, !r {
  ^bb0(%i: !n, %c: !r, %v: !w):
    %three = torch.constant(3) : !torch.scalar<i64, static>
    %0 = torch.aten.lt.Scalar(%i, %three) : !t
    torch.yield(%0)
  } {
  ^bb0(%i: !n, %c: !r, %v: !w):
    %one = torch.constant(1) : !torch.scalar<i64, static>
    %j = torch.aten.add.Tensor(%i, %one) : !n
    %m = torch.aten.mm.default(%c, %v) : !r
    %next = torch.aten.sin.default(%m) : !r
    torch.yield(%j, %next)
  }
  func.return %last : !r
}
"""
ASSOCIATIVE = """
func.func @main(%h: !r, %xs: !rs, %w: !w, %p: !t) -> !rs {
  %ys = torch.associative_scan([%xs], []) : !rs {
  ^bb0(%a: !r, %b: !r):
    %0 = torch.aten.mul.Tensor(%a, %b) : !r
    torch.yield(%0)
  }
  func.return %ys : !rs
}
"""


def scanned(h, xs, w, p):
    ys = []
    for x in xs.flip(0):
        ys.append(y := torch.where(p, h @ w * x, x))
        h = y.sin()
    return torch.stack(ys[::-1])


def repeated(h, xs, w, p):
    for _ in range(3):
        h = (h @ w).sin()
    return h


MODULES = {
    "scan": (SCAN, scanned),
    "while": (WHILE, repeated),
    "associative": (ASSOCIATIVE, lambda h, xs, w, p: xs.cumprod(0)),
}
each_module = pytest.mark.parametrize(("text", "function"), MODULES.values(), ids=MODULES)


def after(text, passes=()):
    run_pipeline(module := parse_module(TYPES + text), passes)
    return module


def floats(*batch):
    shapes = (2, 4), (3, 2, 4), (4, 4)
    return [torch.randn(*batch, *x, dtype=torch.float64, requires_grad=True) for x in shapes]


def gradients(y, given):
    return y, torch.autograd.grad(y.square().sum(), given, materialize_grads=True)


@each_module
def test_every_stage_prints_parses_and_runs(text, function):
    module = after(text)
    check = Checker(module)

    def after_each(step):
        check(step)
        if step.name in ("inline", "autodiff", "decompose", "bufferize"):
            assert format_module(parse_module(printed := format_module(module))) == printed

    run_pipeline(module, "default", after_each)
    given, p = floats(), torch.tensor(True)
    (y,) = Executable(module)(*given, p)
    assert_close(gradients(y, given), gradients(function(*given, p), given))


@each_module
def test_jvp(text, function):
    given, tangents, p = floats(), floats(), torch.tensor(True)
    found = Executable(after(text, "jvp"))(*given, p, *tangents)
    expected = torch.func.jvp(lambda *xs: function(*xs, p), tuple(given), tuple(tangents))
    assert_close(found, list(expected))


@pytest.mark.parametrize("dims", [(None, 0, None, None), (0, None, 0, 0)])
@each_module
def test_vmap(text, function, dims):
    module = after(text, fulgurite.passes.Vmap(dims, 5))
    pairs = zip([*floats(5), torch.arange(5) % 2 == 0], dims, strict=True)
    given = [x[0] if dim is None else x for x, dim in pairs]
    assert_close(Executable(module)(*given)[0], torch.vmap(function, dims)(*given))


def test_vjp_of_vjp():
    given, p, (_, cotangent, _) = floats(), torch.tensor(True), floats()
    _, *found = Executable(after(SCAN, "vjp,autodiff"))(*given, p, cotangent)
    expected = torch.autograd.grad(scanned(*given, p), given, cotangent, create_graph=True)
    assert_close(*(gradients(xs[2], given) for xs in (found, expected)))


@pytest.mark.parametrize("passes", [(), "default"])
def test_results_have_memory_of_their_own(passes):
    text = """
    !f = !torch.tensor<[4], f32, "cpu">
    func.func @main(%x: !f, %p: !t) -> (!f, !f, !f) {
      %a, %b, %c = torch.cond(%p, [%x]) : !f, !f, !f {
      ^bb0(%y: !f):
        %0 = prim.sin(%y) : !f
        torch.yield(%y, %0, %0)
      } {
      ^bb0(%y: !f):
        %0 = torch.literal([1.0, 2.0, 3.0, 4.0], [4], f32, device("cpu")) : !f
        torch.yield(%0, %y, %y)
      }
      func.return %a, %b, %c : !f, !f, !f
    }"""
    run, x = Executable(after(text, passes)), torch.ones(4)
    results = [y for p in (True, False, False) for y in run(x, torch.tensor(p))]
    assert len({y.data_ptr() for y in (x, *results)}) == 10


@pytest.mark.parametrize("passes", ["autodiff", "default"])
def test_costs_count_each_trip(passes):
    step = 2 * 2 * 4 * 4
    for text, trips in ((SCAN, 3), (WHILE, 1)):
        module = after(text, passes)
        forward, backward = (
            analysis.cost_by_module(module, x)[""] for x in ("forward", "backward")
        )
        assert forward.matmul_flops in (trips * step, 0) and forward.flops >= trips * step
        assert backward.flops >= 2 * trips * step
        assert analysis.liveness_of(module).peak_bytes >= 2 * trips * 2 * 4 * 8


def test_a_pass_finds_the_weight_in_a_region():
    (matmul,) = fulgurite.ops(after(SCAN), "mm")
    carry, weight = map(fulgurite.argument_of, matmul.arguments)
    assert carry is None and weight.position == 2


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (SCAN, "torch.cond(%q,", "torch.cond(%x,", "not one bool"),
        (SCAN, "[%w, %p]", "[%w]", "takes 4 values, not 3"),
        (SCAN, "[%xs], [%w, %p]", "[%w], [%w, %p]", "a region of torch.scan takes"),
        (SCAN, "[%xs], [%w, %p]", "[%xs, %w], [%p]", "of one length"),
        (SCAN, "[%h], [%xs], [%w, %p]", "[%h], [], [%xs, %w, %p]", "at least one of xs"),
        (SCAN, "[%h], [%xs]", "[1], [%xs]", "a list of tensors for its carries"),
        (SCAN, "torch.yield(%next, %y)", "torch.yield(%v, %y)", "carries on"),
        (SCAN, "torch.yield(%b)", "torch.yield(%b, %b)", "torch.cond gives"),
        (SCAN, "torch.yield(%b)", "torch.yield(%m)", "not defined before it"),
        (SCAN, "      torch.yield(%b)\n", "", "must end in torch.yield"),
        (SCAN, "%v: !w", '%v: !torch.tensor<[4, 4], f64, "cpu">', "needs grad on"),
        (WHILE, "torch.yield(%0)", "torch.yield(%i)", "not one bool"),
        (ASSOCIATIVE, "torch.yield(%0)", "torch.yield(%0, %0)", "yields"),
    ],
)
def test_verifier(text, old, new, message):
    assert old in text
    with pytest.raises(InvalidIR, match=message):
        parse_module(TYPES + text.replace(old, new))


def test_vmap_sees_a_random_op_in_a_region():
    noisy = "%u = torch.aten.rand_like.default(%x) : !u\n    torch.evaluate(%u)\n    %m ="
    text = '!u = !torch.tensor<[2, 4], f64, "cpu">' + SCAN.replace("%m =", noisy)
    with pytest.raises(fulgurite.PassFailed, match="it is random"):
        after(text, fulgurite.passes.Vmap(size=5))
