"""Runs a stage of a module, forward and backward, without a trace left on its caller."""

import contextlib
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.autograd.graph import saved_tensors_hooks
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import BlockArgument, SSAValue

from fulgurite import torch_internals as internals
from fulgurite.analysis.aliasing import in_callee
from fulgurite.dialects.text import TorchContext
from fulgurite.dialects.torch import autograd, boundary, outlining
from fulgurite.ir import foreign, functions
from fulgurite.ir.op import Effect, producer
from fulgurite.ir.types import TensorType, has_grad
from fulgurite.passes import Decompose
from fulgurite.passes.expansion import expand_for_gradients
from fulgurite.pipelines.executable import Executable
from fulgurite.runtime.generators import GeneratorStates
from fulgurite.runtime.links import linked_alias
from fulgurite.runtime.memory import copy_as

GRADIENT = "the gradient of"


@attrs.define
class Outcome:
    """All that a caller can see of one run, by a description such as `result 0`."""

    values: dict[str, Any] = attrs.Factory(dict)
    # What has to be the same exactly.
    traits: dict[str, Any] = attrs.Factory(dict)
    # Backward can fail for a model that is never meant to run it.
    backward_error: Exception | None = None


def with_same_samples(module: ModuleOp) -> ModuleOp:
    """A copy whose random ops are decomposed: they sample other numbers than ATen's do."""
    foreign.wrap_all(copy := module.clone())
    outlining.inline(copy)
    expand_for_gradients(copy)
    funcs = functions.functions(copy)
    if any(op.effect is Effect.RANDOM for op in functions.bodies(copy)):
        # In a reference function, `decompose` touches only random ops.
        for func in funcs:
            func.attributes[functions.REFERENCE] = UnitAttr()
        Decompose().apply(TorchContext(), copy)
        for func in funcs:
            del func.attributes[functions.REFERENCE]
    return copy


class Runner:
    """Gives every run the same arguments, random numbers and cotangents."""

    def __init__(self, module: ModuleOp, arguments: Sequence[Any]) -> None:
        main = functions.lookup(module, "main")
        self._arguments, self._has_grad = arguments, [has_grad(arg.type) for arg in main.args]
        self._names = [
            f"%{arg.name_hint}" if arg.name_hint else f"argument {arg.index}" for arg in main.args
        ]
        if len(set(self._names)) < len(self._names):
            self._names = [f"argument {index} ({name})" for index, name in enumerate(self._names)]
        sources = map(_source_of_memory, functions.returned(main))
        # Of any other result, the IR promises only the values.
        self._promised = {index: source for index, source in enumerate(sources) if source}
        types = (type for op in module.walk() for type in op.result_types)
        devices = {type.device for type in types if isinstance(type, TensorType)}
        self._generators = GeneratorStates(
            [d for d in devices | {torch.device("cpu")} if d.type != "meta"]
        )

    def __call__(self, module: ModuleOp, mode: Any = None) -> Outcome:
        """`mode` is a dispatch mode to run under, which also gets to `adjust` the arguments."""
        with (
            internals.on_real_tensors(),
            internals.autograd_available(),
            self._generators.revisited(),
        ):
            executable = Executable(module)
            leaves = [
                self._copy(x, grad, mode) if isinstance(x, torch.Tensor) else x
                for x, grad in zip(self._arguments, self._has_grad, strict=True)
            ]
            # A leaf could not be written to.
            pairs = zip(leaves, self._has_grad, strict=True)
            given = [linked_alias(x) if grad else x for x, grad in pairs]
            with mode or contextlib.nullcontext(), saved_tensors_hooks(_pack, _unpack):
                with torch.enable_grad():
                    results = executable(*given)
                seen = {f"result {index}": result for index, result in enumerate(results)}
                seen |= {
                    f"what is written to {self._names[index]}": given[index]
                    for index in executable.writes
                }
                outcome = _describe(seen)
                outcome.traits |= self._layouts(results, given)
                self._backward(list(seen.values()), leaves, outcome)
        return outcome

    def _layouts(self, results: Sequence[Any], arguments: Sequence[Any]) -> dict[str, Any]:
        traits, earlier = {}, dict(zip(self._names, arguments, strict=True))
        for index, source in self._promised.items():
            y, name = results[index] if index < len(results) else None, f"result {index}"
            if not isinstance(y, torch.Tensor) or not y.numel():
                continue
            tensors = ((key, x) for key, x in earlier.items() if isinstance(x, torch.Tensor))
            shared = [key for key, x in tensors if internals.shares_storage(x, y)]
            traits[f"what shares memory with {name}"] = ", ".join(shared) or "nothing"
            earlier[name] = y
            if (op := producer(source)) is None or op.argument("strides") is not None:
                steps = zip(y.shape, y.stride(), strict=True)
                traits[f"the strides of {name}"] = [step if n > 1 else 1 for n, step in steps]
        return traits

    @staticmethod
    def _copy(x: torch.Tensor, grad: bool, mode: Any) -> torch.Tensor:
        data = x.detach() if mode is None else mode.adjust(x.detach())
        return copy_as(data, x.stride()).requires_grad_(grad)

    def _backward(self, seen: Sequence[Any], leaves: Sequence[Any], outcome: Outcome) -> None:
        outputs = [y for y in seen if isinstance(y, torch.Tensor) and y.grad_fn is not None]
        wanted = [index for index, grad in enumerate(self._has_grad) if grad]
        if not outputs or not wanted:
            return
        generator = torch.Generator().manual_seed(0)
        cotangents = [
            torch.randn(y.shape, generator=generator, device="cpu").to(y.device, y.dtype)
            for y in outputs
        ]
        try:
            grads = torch.autograd.grad(
                outputs, [leaves[index] for index in wanted], cotangents, materialize_grads=True
            )
        except RuntimeError as error:
            outcome.backward_error = error
            return
        for index, grad in zip(wanted, grads, strict=True):
            outcome.values[f"{GRADIENT} {self._names[index]}"] = grad.detach().to_dense()


def _source_of_memory(value: SSAValue) -> SSAValue | None:
    """The argument or the `torch.result` whose memory a value of @main is, if it is any."""
    while (op := producer(value)) and op.operator in (boundary.alias, boundary.write_back):
        value = op.operands[0]
    if op and op.operator is autograd.attach and (output := op.argument("outputs")[value.index]):  # pyright: ignore
        value = output.ssa
    op = producer(value := in_callee(value))
    is_stated = isinstance(value, BlockArgument) or (op and op.operator is boundary.result)
    return value if is_stated else None


def _pack(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Keeps the caller's hooks from seeing these runs."""
    return x.detach(), internals.version_of(x)


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Under any hooks, autograd leaves this check out."""
    x, version = packed
    if internals.version_of(x) != version:
        raise RuntimeError("a tensor that backward needs has been modified by an inplace operation")
    return x


def _describe(seen: dict[str, Any]) -> Outcome:
    outcome = Outcome()
    for name, value in seen.items():
        if isinstance(value, torch.Tensor):
            outcome.values[name] = value.detach()
            grad = "with" if value.requires_grad else "without"
            outcome.traits[name] = f"{value.dtype} of shape {list(value.shape)}, {grad} grad"
        else:
            outcome.traits[name] = repr(value)
    return outcome
