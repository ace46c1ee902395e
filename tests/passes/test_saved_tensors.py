import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from passes.stepping import assert_close, compile, gradients, held_bytes, peak_bytes, transformer
from torch.autograd.graph import saved_tensors_hooks

import fulgurite
from fulgurite import PassFailed, insert_pass

EXAMPLE = str(Path(__file__).parents[2] / "examples/int8_activations.py")
# Without a target no kernel is built, which saves seconds.
UNLOWERED = "autodiff,decompose,canonicalize,cse,rematerialize,canonicalize,cse"


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def to_each(action, **declared):
    @fulgurite.module_pass(**declared)
    def change_saved(module):
        for saved in fulgurite.saved_tensors(module):
            action(saved)

    return change_saved


def halve(x):
    return {"data": x.flatten().bfloat16(), "shape": x.shape, "dtype": x.dtype}


def restore(packed):
    return packed["data"].to(packed["dtype"]).view(packed["shape"])


as_bf16 = to_each(lambda saved: saved.pack(halve, restore), changes_values=True)
pin_all = to_each(fulgurite.SavedTensor.pin, keeps_values=True)
offload_all = to_each(fulgurite.SavedTensor.offload, keeps_values=True)


def chain(x):
    a, b = (x * 2).sin().chunk(2, -1)
    return (a * b).T.sin()


def test_the_list_is_what_explain_counts():
    x, weight = leaf(8, 6), leaf(6, 6)
    program = compile(lambda x: chain(x @ weight), "autodiff")
    program(x)
    found = fulgurite.saved_tensors(program.ir)
    assert [(s.op.operator.short_name, s.type.shape) for s in found] == [
        ("mul.Tensor", (8, 6)),
        ("sin", (8, 6)),
        ("mul.Tensor", (8, 3)),
    ]
    assert sum(s.bytes for s in found) == program.explain().saved_bytes
    assert found[0].line[:2] == (__file__, chain.__code__.co_firstlineno + 1)
    with pytest.raises(PassFailed, match="run 'autodiff' first"):
        fulgurite.lower(chain, (x,)).run_passes(pin_all)
    assert not fulgurite.saved_tensors(fulgurite.lower(chain, (x.detach(),)).ir)


@pytest.mark.parametrize("after", ["autodiff", pytest.param("cse", marks=pytest.mark.sweep)])
def test_packing_gives_what_eagers_hooks_give_and_is_never_undone(after):
    program = compile(chain, insert_pass(as_bf16, after=after, into=UNLOWERED), dynamic=True)
    for x in (leaf(8, 6), leaf(10, 4)):
        with saved_tensors_hooks(halve, restore):
            hooked = chain(x)
        y, (wanted,) = program(x), torch.autograd.grad(hooked.sum(), x)
        torch.testing.assert_close(y, chain(x))
        for keep in (True, False):
            torch.testing.assert_close(
                torch.autograd.grad(y.sum(), x, retain_graph=keep)[0], wanted
            )
        assert not torch.allclose(wanted, torch.autograd.grad(chain(x).sum(), x)[0])
    assert len(program.graphs) == 1 and program.explain().saved_bytes == 8 * (6 + 6 + 3) * 2

    module = fulgurite.parse_module(str(program))
    fulgurite.run_pipeline(module, "rematerialize{budget=1.0},canonicalize,cse")
    assert {s.type.dtype for s in fulgurite.saved_tensors(module)} == {torch.bfloat16}
    (y,) = fulgurite.Executable(module)(*x.shape, x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], wanted)


def test_int8_fuses_and_lowers_the_memory_that_is_held():
    example = runpy.run_path(EXAMPLE)
    model, x = transformer(1, 64), leaf(4, 32, 64)
    plain, packed = compile(model), compile(model, example["PIPELINE"])
    held = [held_bytes(program, x) - x.nbytes for program in (plain, packed)]
    report = packed.explain()
    assert held[1] < 0.4 * held[0]
    assert held[0] - held[1] == plain.explain().saved_bytes - report.saved_bytes
    assert peak_bytes(packed, x) < peak_bytes(plain, x) and not report.fallbacks
    for got, wanted in zip(gradients(packed, x), gradients(model, x), strict=True):
        assert (got - wanted).norm() < 0.03 * wanted.norm()


def test_example():
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_what_is_pinned_is_saved_and_not_recomputed():
    def model(x):
        return (x * 2).sin().exp().relu().sum()

    @fulgurite.module_pass(keeps_values=True)
    def pin_some(module):
        for saved in fulgurite.saved_tensors(module):
            if saved.op.operator.short_name in ("mul.Tensor", "relu"):
                saved.pin()

    x = leaf(64)
    plain = compile(model, UNLOWERED)
    pinned = compile(model, insert_pass(pin_some, after="autodiff", into=UNLOWERED))
    assert_close(gradients(pinned, x), gradients(plain, x))
    kept = [saved.op.name for saved in fulgurite.saved_tensors(pinned.ir)]
    assert pinned.explain().saved_bytes == 2 * plain.explain().saved_bytes == 2 * x.nbytes
    assert kept[0] == "prim.mul" and len(kept) == 2


def test_a_packed_result_can_be_overwritten():
    x = leaf(8)
    y = compile(lambda x: x.exp(), insert_pass(as_bf16, after="autodiff", into=UNLOWERED))(x)
    torch.testing.assert_close(torch.autograd.grad(y.mul_(2).sum(), x)[0], y, rtol=0.01, atol=0)


def test_second_derivatives_of_a_packed_backward():
    program = compile(chain, insert_pass(as_bf16, after="cse", into=UNLOWERED))
    x = leaf(8, 6)

    def derivatives(function):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)[0]

    (first, second), (_, exact) = derivatives(program), derivatives(chain)
    assert torch.equal(first, torch.autograd.grad(program(x).sum(), x)[0])
    torch.testing.assert_close(second, exact)


def test_a_pack_may_round_at_random_without_changing_the_models_numbers():
    def noisy(x):
        return (x * 64 + torch.rand_like(x)).floor().to(torch.int16)

    def pack(saved):
        if saved.type.dtype.is_floating_point:
            saved.pack(noisy, lambda whole: whole / 64)

    def model(x):
        return F.dropout((x * 2).sin(), 0.5).sin()

    x, step = leaf(64), to_each(pack, changes_values=True)
    plain, packed = (
        compile(model, insert_pass(s, after="cse", into=UNLOWERED)) for s in ([], step)
    )
    torch.testing.assert_close(gradients(packed, x), gradients(plain, x), rtol=0.1, atol=0.1)
    torch.autograd.grad(packed(x).sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("step", [as_bf16, pin_all])
def test_the_callers_tensors_are_as_in_eager(step):
    def model(x, buffer):
        y = (x * buffer.add_(1)).sin() * x
        return y.exp()

    program, x = compile(model, insert_pass(step, after="autodiff", into=UNLOWERED)), leaf(4)
    (wanted,) = torch.autograd.grad(model(x, torch.ones(4)).sum(), x)
    y = program(x, torch.ones(4))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], wanted, rtol=0.05, atol=0.05)
    y = program(x, torch.ones(4))
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda s: s.pack(torch.Tensor.half, lambda x: x), "unpack has to return the saved"),
        (lambda s: s.pack(lambda x: x[x > 0], lambda x: x), "needs the data"),
        (lambda s: (s.pack(halve, restore), s.pin()), "is no longer saved"),
    ],
)
def test_mistakes(action, message):
    with pytest.raises(PassFailed, match=message):
        fulgurite.lower(chain, (leaf(2, 2),)).run_passes(["autodiff", to_each(action)])


def test_inserting_a_pass():
    steps = insert_pass(pin_all, before="fuse", into=insert_pass("dce", after="canonicalize"))
    names = [step.name for step in steps]
    assert (
        names[1:3] == ["canonicalize", "dce"]
        and len(names) == len(insert_pass([], after="cse")) + 2
    )
    assert names[names.index("fuse") - 1] == "change-saved"
    with pytest.raises(ValueError, match="no pass 'remat'"):
        insert_pass(pin_all, after="remat")
    with pytest.raises(TypeError, match="either before= or after="):
        insert_pass(pin_all)


@pytest.mark.cuda
@pytest.mark.parametrize("after", ["autodiff", "rematerialize"])
def test_what_is_offloaded_leaves_the_device(after):
    weight, x = leaf(32, 32, device="cuda"), leaf(64, 32, device="cuda")

    def model(x):
        return ((x @ weight).sin() @ weight).sin().sum()

    def held(program):
        program(x)
        before, loss = torch.cuda.memory_allocated(), program(x)
        return (torch.cuda.memory_allocated() - before) // x.nbytes, loss

    plain, offloaded = compile(model), compile(model, insert_pass(offload_all, after=after))
    assert held(plain)[0] >= 2 and held(offloaded)[0] == 0 == offloaded.explain().saved_bytes
    assert_close(gradients(offloaded, x, leaves=[weight]), gradients(model, x, leaves=[weight]))
    assert offloaded.explain().peak_bytes <= plain.explain().peak_bytes
    twice = (torch.autograd.grad(f(x), x, create_graph=True)[0] for f in (offloaded, model))
    assert_close(*(torch.autograd.grad(first.sum(), x) for first in twice))


@pytest.mark.cuda
def test_packing_offloading_and_cuda_graphs_together():
    def pack_and_offload(saved):
        for part in saved.pack(halve, restore):
            part.offload()

    step = to_each(pack_and_offload, changes_values=True)
    program = compile(chain, [insert_pass(step, after="autodiff"), "cuda-graphs"])
    for _ in range(4):
        x = leaf(8, 6, device="cuda")
        with saved_tensors_hooks(halve, restore):
            wanted = chain(x).sum()
        assert_close(torch.autograd.grad(program(x).sum(), x), torch.autograd.grad(wanted, x))
    kept = {(s.type.dtype, s.type.device.type) for s in fulgurite.saved_tensors(program.ir)}
    assert kept == {(torch.bfloat16, "cpu")}
