"""Keeps a call of a Function's `apply` whole, as one node, so that capture runs all its methods.

Dynamo traces only a forward and a backward, and that backward only without grad. Nothing traces
the Python inside of a whole call, so its bytecode has to show what it reads, for a guard to hold.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import SymNodeVariable, TensorVariable, TupleVariable
from torch._dynamo.variables.base import AttributeMutationExisting
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.autograd import Function

from fulgurite.torch_internals.custom_functions import APPLIES
from fulgurite.torch_internals.faithful.purity import IMMUTABLE, Search
from fulgurite.torch_internals.guards import guard

# They have effects or meanings that a dispatch mode does not see.
_UNSEEN = re.compile(
    r"(?!set_(grad_enabled|materialize_grads)$)(set|use)_\w+|\w*(seed|rng|stream|hook)\w*|backward"
    r"|data|requires_grad_|retain_grad|save|load|synchronize|checkpoint|inference_mode|sdpa_kernel",
    re.IGNORECASE,
)


class Methods(Search):
    """Searches all methods of a Function. Those that run during `apply` may read constants."""

    def of(self, kind: Any) -> Iterator[str]:
        allowed = self.may_read_constants
        has_setup = kind.setup_context is not Function.setup_context
        for name in ("forward", "setup_context", "jvp", "vmap", "backward", "vjp"):
            self.may_read_constants = allowed and name not in ("backward", "vjp")
            takes_ctx = name != "forward" or not has_setup
            yield from self.value(self.attribute(kind, name), name, takes_ctx=takes_ctx)
        self.may_read_constants = allowed
        self.attribute(kind, "generate_vmap_rule")
        if any("apply" in vars(base) for base in kind.__mro__ if base not in Function.__mro__):
            yield "apply"
        if self.attribute(kind, "boxed_grads_call"):
            yield "boxed_grads_call"
        if kind.backward is not Function.backward and kind.vjp is not Function.vjp:
            yield "vjp"  # Eager's backward raises then.

    def application(self, kind: Any, name: str) -> Iterator[str]:
        """Capture does not see an `apply` that was looked up beforehand."""
        return self.of(kind) if name.endswith(".apply") else iter([name])


def state_behind(function: Any, tx: Any, arguments: Sequence[Any]) -> tuple[Methods, str | None]:
    """The search, and the first reason not to keep the call whole."""
    search = Methods(may_read_constants=True)
    found = [] if _source_of(function) else ["its class"]
    found += search.of(function.fn_cls)
    search.may_read_constants = False
    found += (state for x in arguments for state in _state_in(x, search))
    found += sorted(filter(_UNSEEN.fullmatch, search.names))
    # Dynamo makes the frame's own assignments only after the graph has run.
    for owner, assigned in tx.output.side_effects.store_attr_mutations.items():
        if isinstance(owner.mutation_type, AttributeMutationExisting):
            found += sorted(search.reads.keys() & assigned.keys())
    return search, next(iter(found), None)


def _state_in(argument: Any, search: Search) -> Iterator[str]:
    argument = argument.realize()
    if isinstance(argument, TupleVariable) or argument.python_type() is torch.Size:
        for item in argument.items:
            yield from _state_in(item, search)
    elif not isinstance(argument, TensorVariable | SymNodeVariable):
        name = f"an argument of type {argument.python_type().__name__}"
        if not argument.is_python_constant():
            yield name
        elif not isinstance(value := argument.as_python_constant(), IMMUTABLE):
            yield from search.value(value, name) if argument.source else [name]


def _source_of(function: Any) -> Any:
    return getattr(function, "fn_cls_source", function.source)


def apply_whole(function: Any, tx: Any, args: Any, kwargs: Any, search: Search) -> Any:
    kind, proxies = function.fn_cls, list[Any]()

    def rebuilder(argument: Any) -> Callable[[Sequence[Any]], Any]:
        """A graph can hold only some kinds of constant."""
        argument = argument.realize()
        if isinstance(argument, TensorVariable | SymNodeVariable):
            proxies.append(argument.as_proxy())
            index = len(proxies) - 1
            return lambda values: values[index]
        if argument.is_python_constant():
            constant = argument.as_python_constant()
            return lambda _: constant
        sequence, parts = argument.python_type(), list(map(rebuilder, argument.items))
        make = getattr(sequence, "_make", sequence)
        return lambda values: make(part(values) for part in parts)

    positional = list(map(rebuilder, args))
    named = {name: rebuilder(argument) for name, argument in kwargs.items()}

    def apply(*values: Any) -> Any:
        keywords = {name: part(values) for name, part in named.items()}
        return kind.apply(*(part(values) for part in positional), **keywords)

    install_guard(_source_of(function).make_guard(GuardBuilder.ID_MATCH))
    reads = [read for some in search.reads.values() for read in some]
    guard(lambda: all(read.holds() for read in reads), f"{kind.__name__} reads what it did")
    proxy = tx.output.create_proxy("call_function", apply, tuple(proxies), {})
    proxy.node.meta[APPLIES] = True
    return wrap_fx_proxy(tx, proxy)
