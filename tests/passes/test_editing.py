"""Passes that pick ops by module or by direction, and that instrument them."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulgurite

SEEN = []


@torch.library.custom_op("test_editing::see", mutates_args=())
def see(x: torch.Tensor, label: str) -> None:
    if x.isnan().any():
        raise FloatingPointError(label)
    SEEN.append((label, x.clone()))


see.register_fake(lambda x, label: None)


def watch(module, *, directions: tuple[str, ...] = ("forward", "backward")):
    for direction in directions:
        for op in fulgurite.ops(module, "sin", "mul.Tensor", direction=direction):
            with fulgurite.Builder.after(op):
                fulgurite.emit(see, op.values[0], direction)


watch_strictly = fulgurite.module_pass(watch)
watch_what_compiles = fulgurite.module_pass(keeps_values=True)(watch)


def watched(function, step=watch_strictly):
    SEEN.clear()
    return fulgurite.lower(function).run_passes(fulgurite.insert_pass(step, after="autodiff"))


def test_each_value_is_seen_once_although_backward_recomputes():
    x = torch.randn(4, requires_grad=True)
    program = watched(lambda x: checkpoint(lambda y: y.sin().exp(), x, use_reentrant=False).sum())
    program(x).backward()
    assert [label for label, _ in SEEN] == ["forward", "backward", "backward"]
    wanted = [x.sin(), x.sin().exp(), x.sin().exp() * x.cos()]
    torch.testing.assert_close([*(y for _, y in SEEN), x.grad], [*wanted, wanted[-1]])
    SEEN.clear()
    with torch.no_grad():
        program(x)
    assert [label for label, _ in SEEN] == ["forward"]


def test_a_check_that_raises_is_not_followed_by_eager():
    count = torch.zeros(())
    with pytest.raises(FloatingPointError, match="forward") as raised:
        watched(lambda x: (x.sin(), count.add_(1)))(torch.tensor([torch.inf]))
    assert count == 0 and not hasattr(raised.value, "__notes__")


def test_a_failure_that_eager_lacks_names_the_users_pass():
    @fulgurite.module_pass
    def assert_positive(module):
        for op in fulgurite.ops(module, "sin"):
            with fulgurite.Builder.after(op):
                fulgurite.emit(lambda y: torch._assert_async((y > 0).all()), *op.values)

    with pytest.raises(RuntimeError, match="the cause may be the pass 'assert-positive'"):
        fulgurite.lower(lambda x: x.sin()).run_passes(assert_positive)(-torch.ones(2))


def test_second_derivatives_need_a_pass_that_keeps_values():
    def second(function):
        (first,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(first, x)[0]

    x = torch.tensor(1.0, requires_grad=True)
    torch.testing.assert_close(second(watched(lambda x: x.sin(), watch_what_compiles)), -x.sin())
    with pytest.raises(RuntimeError, match="pass"):
        second(watched(lambda x: x.sin()))


def test_a_direction_leaves_out_calls_and_autograd_nodes():
    program = fulgurite.lower(lambda x: x.sin(), (torch.ones(2, requires_grad=True),))
    with pytest.raises(fulgurite.PassFailed, match="no backward yet"):
        program.run_passes(watch_strictly(directions="backward"))
    with pytest.raises(ValueError, match="got 'both'"):
        fulgurite.ops(program.ir, direction="both")
    fulgurite.run_pipeline(joint := program.ir, "vjp")
    with pytest.raises(fulgurite.PassFailed, match="joint function"):
        fulgurite.ops(joint, direction="forward")
    module = program.run_passes("autodiff").ir
    assert [op.name for op in fulgurite.ops(module, direction="forward")] == [
        "torch.aten.sin.default"
    ]


@fulgurite.module_pass(keeps_values=True)
def tag_modules(module, *, paths: tuple[str, ...]):
    for op in fulgurite.ops(module, "linear"):
        op.tags["chosen"] = int(any(map(op.is_in, paths)))


@pytest.fixture(scope="module")
def layers():
    blocks = [nn.Sequential() for _ in range(2)]
    for block in blocks:
        block.add_module("attention", nn.Linear(2, 2))
        block.add_module("mlp", nn.Sequential(nn.Linear(2, 2)))
        block.add_module("idle", nn.Identity())
    return fulgurite.lower(nn.Sequential(*blocks), (torch.ones(2),))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "paths, wanted",
    [("*.mlp", ["0.mlp.0", "1.mlp.0"]), (["1.*.0", "0.idle"], ["1.mlp.0"]), ("0.idle", [])],
)
def test_paths_choose_modules(layers, paths, wanted):
    module = layers.run_passes(tag_modules(paths=paths)).ir
    assert [op.module for op in fulgurite.ops(module, "linear") if op.tags["chosen"]] == wanted


@pytest.mark.parametrize(
    "path, hint", [("mlp", r"write '0.mlp' or '\*.mlp'"), ("1.mpl", "did you mean 1.mlp")]
)
def test_a_path_that_the_model_lacks_warns(layers, path, hint):
    with pytest.warns(UserWarning, match=f"'tag-modules' asks for the module '{path}'.*{hint}"):
        layers.run_passes(tag_modules(paths=("0", path)))


def test_text_without_locations_warns_of_any_path(layers):
    with pytest.warns(UserWarning, match="locations=True"):
        fulgurite.run_pipeline(fulgurite.parse_module(str(layers)), "tag-modules{paths=*.mlp}")
