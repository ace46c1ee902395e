"""The names that the modules and weights of a Dynamo graph have in the model as a whole.

Dynamo names a thing by the way to it from the frame that it traces, which differs after a graph
break. These names are found from the outermost module instead, by identity.
"""

import operator
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from fulgurite.ir.binding import BUFFER, PARAMETER
from fulgurite.torch_internals import sources, subclasses
from fulgurite.torch_internals.modules import own_buffers, own_parameters, submodules


def identity(thing: Any) -> int:
    """A Program is the same module as its model, with which it shares its attributes."""
    return id(vars(thing) if isinstance(thing, nn.Module) else thing)


def outermost(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that are inside of none of the others."""
    tops: dict[int, nn.Module] = {}
    inner: set[int] = set()
    for module in modules:
        if (key := identity(module)) not in inner and key not in tops:
            tops[key] = module
            below = {identity(part) for _, part in submodules(module)} - {key}
            tops = {other: top for other, top in tops.items() if other not in below}
            inner |= below
    return list(tops.values())


def find(root: nn.Module | None, name: str) -> Any:
    """The submodule or weight of this name, or None."""
    try:
        return operator.attrgetter(name)(root) if name else root
    except AttributeError:
        return None


def _weights(root: nn.Module, prefix: str) -> Iterator[tuple[str, str, torch.Tensor]]:
    for path, module in submodules(root, prefix):
        yield from ((PARAMETER, *found) for found in own_parameters(module, path))
        yield from ((BUFFER, *found) for found in own_buffers(module, path))


class Names:
    """It keeps neither a module nor a tensor alive."""

    def __init__(
        self, model: nn.Module | None, running: Sequence[nn.Module], used: Sequence[sources.Used]
    ) -> None:
        """`running` are the modules whose methods have called the frame, outermost first."""
        variables = {identity(module): source for module, source in used}
        given = [] if model is None else [model]
        roots = outermost([*given, *running, *(module for module, _ in used)])
        weighted = [root for root in roots if next(_weights(root, ""), None)]
        # A function may use several models. Their names then start with those of its variables.
        if model is None and running:
            model = running[0]
        elif model is None and len(weighted or roots) == 1:
            model = (weighted or roots)[0]
        self._roots: dict[str, weakref.ref[nn.Module]] = {}
        self._paths: dict[int, str] = {}
        self._by_dynamos_key: dict[str, str] = {}
        self._weights: dict[int, tuple[str, str]] = {}
        if model is not None:
            self._add("", model)
        for root in (x for x in roots if identity(x) not in self._paths):
            source = variables.get(identity(root))
            name = type(root).__name__ if source is None else sources.variable_of(source)
            self._add(self._unused(name), root)
        by_id = {id(module): self.path(module) or "" for module, _ in used}
        self._by_dynamos_key |= {str(key): path for key, path in by_id.items()}
        self.of_frame = (self.path(running[-1]) or "") if running else ""

    def _unused(self, name: str) -> str:
        while name in self._roots or ("" in self._roots and hasattr(self._roots[""](), name)):
            name += "_"
        return name

    def _add(self, prefix: str, root: nn.Module) -> None:
        self._roots[prefix] = weakref.ref(root)
        for path, module in submodules(root, prefix):
            self._by_dynamos_key[str(id(module))] = self._paths.setdefault(identity(module), path)
        for kind, name, tensor in _weights(root, prefix):
            self._weights.setdefault(id(tensor), (kind, name))
            for path in filter(None, subclasses.leaf_paths(tensor)):
                leaf = subclasses.leaf_at(tensor, path)
                self._weights.setdefault(id(leaf), (kind, f"{name}.{path}"))

    @property
    def roots(self) -> dict[str, nn.Module]:
        """The outermost modules, by their paths."""
        return {path: x for path, held in self._roots.items() if (x := held()) is not None}

    @property
    def paths(self) -> list[str]:
        return list(self._paths.values())

    def path(self, module: nn.Module) -> str | None:
        return self._paths.get(identity(module))

    def is_root(self, name: str) -> bool:
        return name in self._roots

    def of_node(self, node: fx.Node) -> str:
        """The path of the innermost module whose code made the node."""
        for key, stated in sources.modules_around(node):
            # Dynamo's key is an id. An exported graph states its paths itself, also one like "0".
            if not key.isdigit() or key == stated:
                return stated
            if key in self._by_dynamos_key:
                return self._by_dynamos_key[key]
        return self.of_frame

    def of_weight(self, tensor: object) -> tuple[str, str] | None:
        """The attribute that says its kind, and its name. Ask only during the compilation."""
        if (found := self._weights.get(id(tensor))) is None and isinstance(tensor, nn.Parameter):
            return PARAMETER, ""
        return found

    def find(self, name: str) -> nn.Module | torch.Tensor | None:
        prefix, _, rest = name.partition(".")
        root, name = (
            (self._roots[prefix], rest) if prefix in self._roots else (self._roots.get(""), name)
        )
        return find(root and root(), name)
