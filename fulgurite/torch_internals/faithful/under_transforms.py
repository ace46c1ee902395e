"""Lets Dynamo trace a frame under the caller's transforms, as it does for its eager backend."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.autograd import forward_ad

from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.levels import has_dual_level
from fulgurite.torch_internals.modes import in_transform


def corrections() -> Iterator[Correction]:
    yield around(InstructionTranslator, "_throw_if_in_functorch", lambda refuse, translator: None)
    yield around(MetaTensorDescriber, "describe_tensor", _describe)
    yield around(OutputGraph, "init_ambient_guards", _guard_dual_level)
    if has_dual_level():
        yield around(VariableBuilder, "_wrap", _without_its_tangent)
    name = next(x for x in ("tp_getattro_impl", "var_getattr") if x in vars(TensorVariable))
    yield around(TensorVariable, name, _attribute)


def _guard_dual_level(add_dynamos: Any, output: Any) -> None:
    """No guard on a tensor sees its tangent."""
    add_dynamos(output)
    output.guards.add(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def _without_its_tangent(wrap: Any, builder: Any, value: Any) -> Any:
    """The newest torch refuses a dual tensor, since other backends would drop the tangent."""
    with forward_ad._set_fwd_grad_enabled(False):
        return wrap(builder, value)


def _describe(describe: Any, *args: Any, **kwargs: Any) -> Any:
    """No fake can be made of a wrapper that is a view, as each dual tensor is, or has a history.

    Neither matters to a graph, which is not compiled if it writes to an input.
    """
    found = describe(*args, **kwargs)
    if found.is_functorch_wrapped:
        return dataclasses.replace(found, is_view=False, base=None, is_leaf=True)
    return found


def _attribute(get: Any, tensor: Any, tx: Any, name: str) -> Any:
    if name in ("grad_fn", "is_leaf") and in_transform():
        leave_to_eager(name, "Under a transform, Dynamo does not know a tensor's history.")
    return get(tensor, tx, name)
