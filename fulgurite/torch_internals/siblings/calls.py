"""All that the trace of a call can depend on, besides the module and what the frame has changed."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch._dynamo.variables import (
    ConstDictVariable,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
)
from torch._dynamo.variables.lists import SizeVariable
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.traceback import get_current_meta

from fulgurite.torch_internals.modes import choice_of_attention, without_dispatch_modes
from fulgurite.torch_internals.siblings.ledger import is_literal


class Unlike(Exception):
    """It cannot be proved that two calls would be traced alike."""


class Call:
    def __init__(self, tx: Any, args: Any, kwargs: Any) -> None:
        """Raises `Unlike` for an argument that cannot be compared."""
        self._effects = tx.output.side_effects
        # The nodes of the tensors that the graph has computed, and the sources of other arguments.
        self.nodes: list[fx.Node] = []
        self.variables: dict[fx.Node, Any] = {}
        self.sources: list[Any] = []
        # The lists and the like that the frame has made.
        self.containers: list[Any] = []
        given = *map(self._describe, args), *((k, self._describe(x)) for k, x in kwargs.items())
        ids = list(map(id, self.containers))
        self.key = given, list(map(ids.index, ids)), _modes(tx), tuple(callers(tx))

    def _describe(self, variable: Any) -> Hashable:
        kind = type(variable := variable.unwrap())
        if is_literal(variable):
            return repr(variable.value)
        if kind is SymNodeVariable:
            return variable.as_proxy().node
        if variable.source is not None:
            self.sources.append(variable.source)
            is_tensor = kind is TensorVariable
            return variable.source, is_tensor and describe_fake(fake_of(variable.as_proxy().node))
        if kind is TensorVariable and not self._effects.has_pending_mutation(variable):
            self.nodes.append(node := variable.as_proxy().node)
            self.variables[node] = variable
            fakes = list(map(fake_of, self.nodes))
            same = list(map(id, fakes)).index(id(fakes[-1])), self.nodes.index(node)
            return describe_fake(fakes[-1]), variable.class_type, same
        self.containers.append(variable)
        if kind in (TupleVariable, ListVariable, SizeVariable):
            return kind, *map(self._describe, variable.items)
        if kind is ConstDictVariable:
            pairs = ((self._describe(k.vt), self._describe(x)) for k, x in variable.items.items())
            return variable.python_type(), *pairs
        raise Unlike


def fake_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def describe_fake(x: Any) -> Hashable:
    """Symbolic sizes stand as their text, since comparing them would add guards."""
    if not isinstance(x, torch.Tensor):
        return None
    if type(x) is not FakeTensor or x.layout is not torch.strided or x.is_nested:
        raise Unlike
    layout = repr((x.shape, x.stride(), x.storage_offset(), x._base is None or x._base.shape))
    flags = x.requires_grad, x.is_leaf, x.is_conj(), x.is_neg(), x.is_inference()
    return x.dtype, x.device, layout, flags, _known_value(x)


def _known_value(x: FakeTensor) -> str | None:
    """Dynamo folds `torch.tensor(2).item()`."""
    if x.constant is None:
        return None
    with without_dispatch_modes():
        return repr(x.constant.tolist())


def _modes(tx: Any) -> tuple[Any, ...]:
    """Dynamo switches PyTorch's real modes as it traces, and keeps its own torch function modes."""
    functions = tx.symbolic_torch_function_state
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        *((torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")),
        torch.is_autocast_cache_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        choice_of_attention(),
        dict(get_current_meta().get("custom", {})),
        [(id(mode), mode) for mode in functions.mode_stack],
        functions.torch_function_subclass_enabled,
        functions.torch_function_mode_enabled,
    )


def callers(tx: Any) -> list[tuple[Any, int]]:
    """Each node states the lines that have led to it."""
    return [] if tx is None else [*callers(getattr(tx, "parent", None)), (tx.f_code, tx.lineno)]
