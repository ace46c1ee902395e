"""Describes how a call reaches @main and how its result is built, and what both take for granted.

Dynamo's bytecode does the first two. It is run on probes, which show where each value goes.
"""

import inspect
import itertools
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from xdsl.dialects.builtin import StringAttr

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.fakes import SYMBOLIC, from_torch
from fulgurite.frontend.calls import Sketch, map_leaves
from fulgurite.frontend.graph import Graph
from fulgurite.ir import functions, sizes
from fulgurite.ir.errors import Diagnostic, Unsupported
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.types import TensorType
from fulgurite.saving import fitting, structure
from fulgurite.saving.retracing import CHANGED, Retraced
from fulgurite.saving.structure import Node
from fulgurite.saving.weights import Weights
from fulgurite.torch_internals import inspection, modules

_OUTSIDE = "Python computes a value outside of the graph"


def describe(retraced: Retraced, graph: Graph) -> tuple[Node, dict[str, Tensor]]:
    """The description of the program, and the entries of its file."""
    if not retraced.module.body.is_structurally_equivalent(graph.captured.body):
        raise Diagnostic(CHANGED)
    inputs, weights = _Inputs(retraced), Weights(retraced.names.roots)
    wiring = _Wiring(retraced, inputs, weights)
    # A tensor that the bytecode makes anew gets another number the second time.
    if (found := wiring.run()) != wiring.run():
        raise Diagnostic(f"{_OUTSIDE}, such as a weight's .data; return a clone")
    stated = functions.argument_attributes(functions.lookup(graph.ir, "main"))
    for added in stated[len(found["arguments"]) :]:
        name = added[functions.PARAMETER].data  # pyright: ignore
        if not isinstance(parameter := retraced.names.find(name), Tensor):
            raise Diagnostic(f"the model has lost {name}, which a pass has added")
        found["arguments"].append(wiring.leaf(parameter, name))
    frozen = _read_by_passes(graph, found["arguments"], weights)
    described, tensors, entries = weights.stored()
    for node, x in zip(tensors, weights.tensors, strict=True):
        # Any other attribute of a weight is a constant of the model.
        asked = retraced.found.asked.get(id(x), ())
        changing = (*inspection.AUTOGRAD_STATE, inspection.CLASS)
        node |= _attributes(x, [name for name in asked if name in changing])
    program = {
        **inputs.described(),
        **found,
        "settings": retraced.call.settings,
        "reads_training": retraced.found.reads_training,
        "frozen": frozen,
        "modules": described,
        "weights": tensors,
    }
    return program, entries


def _attributes(x: Tensor, names: Sequence[str]) -> Node:
    return {"attributes": {name: fitting.attribute_of(x, name) for name in names}} if names else {}


def _read_by_passes(graph: Graph, arguments: Sequence[Node], weights: Weights) -> list[int]:
    """The weights whose values have gone into the IR."""
    for position, watch in graph.binding.watches.items():
        if (node := arguments[position])["kind"] != "weight":
            raise Diagnostic("a pass has read the value of an input")
        if not watch.is_unchanged(weights.tensors[node["index"]]):
            name = weights.names[node["index"]]
            raise Diagnostic(f"{name} has changed after a pass read it; run the passes again")
    return [arguments[position]["index"] for position in graph.binding.watches]


class _Int(int):
    """A number that can be told from an equal one."""

    node: Node | None = None


class _Float(float):
    node: Node | None = None


def _number(value: Any, node: Node | None) -> Any:
    number = _Float(value) if isinstance(value, float) else _Int(value)
    number.node = node
    return number


class _Probe:
    """Stands for a tensor. Whatever else the bytecode might do with one raises."""

    __slots__ = ("_strides", "node", "shape")

    def __init__(self, node: Node, shape: Sequence[Any] = (), strides: Sequence[Any] = ()) -> None:
        self.node, self.shape, self._strides = node, torch.Size(shape), tuple(strides)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def storage_offset(self) -> Any:
        return _number(0, None)

    def item(self) -> Any:
        """Dynamo's graph returns a float inside of a tensor."""
        return _number(0, {"kind": "item", "of": self.node})


class _Inputs:
    """The tensors and the changing numbers of a call, and the symbols that they give a value."""

    def __init__(self, retraced: Retraced) -> None:
        self._retraced, call = retraced, retraced.call
        self._given = map_leaves(self._told_apart, (call.args, call.kwargs))
        args, kwargs = self._given
        leaves: list[Any] = []
        map_leaves(leaves.append, self._given)
        known = {id(x) for x in leaves if isinstance(x, Tensor | _Int | _Float)}
        self._fakes: dict[int, Any] = {}
        # What is in the model keeps its value, although Dynamo may have given it a symbol.
        self._fixed: list[Any] = []
        for source, fake in retraced.found.fakes:
            x = inspection.argument_at(source, {"args": args, "kwargs": kwargs})
            if id(x) in known:
                self._fakes[id(x)] = fake
            else:
                self._fixed += _symbolic_parts(fake)
        self._own = [n for fake in self._fakes.values() for n in _symbolic_parts(fake)]
        self._symbols = self._named_symbols()
        self.table: list[Node] = []
        self.probes_by_id: dict[int, Any] = {}
        self.probes = map_leaves(self._probe_for, self._given)

    def _told_apart(self, x: Any) -> Any:
        if isinstance(x, Sketch):
            return self._retraced.tensors[x]
        return _number(x, None) if type(x) in (int, float) else x

    def _named_symbols(self) -> dict[Any, Any]:
        """As in the IR, where that has them."""
        ours = {internals.expression_of(x): name for name, x in self._retraced.symbols.items()}
        found, taken = {}, set(self._retraced.symbols)
        for number in self._own:
            if (symbol := internals.expression_of(number)).is_Symbol and symbol not in found:
                prefix = "k" if isinstance(number, torch.SymFloat) else "n"
                fresh = (name for n in itertools.count() if (name := f"{prefix}{n}") not in taken)
                taken.add(name := ours.get(symbol) or next(fresh))
                found[symbol] = sizes.symbol(name)
        return found

    def _size(self, expression: Any) -> Any:
        """A symbol that no input gives a value keeps the one that it has."""
        hints = self._retraced.found.hints
        others = {x: hints[x] for x in expression.free_symbols - self._symbols.keys() if x in hints}
        return from_torch(sympy.sympify(expression.xreplace(others)), self._symbols)

    def size(self, number: Any) -> Any:
        """As JSON holds it: an int, or text."""
        is_symbolic = isinstance(number, SYMBOLIC)
        try:
            size = self._size(internals.expression_of(number)) if is_symbolic else number
        except Unsupported as error:
            raise Diagnostic(str(error)) from None
        return size if type(size) is int else sizes.format_size(size)

    def node_for(self, number: Any) -> Node:
        return {"kind": "size", "value": self.size(number)}

    def _probe_for(self, x: Any) -> Any:
        fake = self._fakes.get(id(x))
        if isinstance(x, _Int | _Float) and fake is None:
            return int(x) if isinstance(x, int) else float(x)
        if isinstance(x, Tensor | _Int | _Float) and id(x) not in self.probes_by_id:
            node = {"kind": "input", "index": len(self.table)}
            self.table.append(self._entry(x, fake))
            if isinstance(x, Tensor):
                extents = ((), ()) if fake is None else (fake.shape, fake.stride())
                numbers = ([_number(0, self.node_for(n)) for n in part] for part in extents)
                self.probes_by_id[id(x)] = _Probe(node, *numbers)
            else:
                self.probes_by_id[id(x)] = _number(x, node)
        return self.probes_by_id.get(id(x), x)

    def _entry(self, x: Any, fake: Any) -> Node:
        if not isinstance(x, Tensor):
            return {"type": "int" if isinstance(x, int) else "float", "value": self.size(fake)}
        if fake is None:
            return {"type": "unread"}
        return {
            "type": "tensor",
            "dtype": ENUM_NAMES[x.dtype],
            "device": str(x.device),
            "requires_grad": x.requires_grad,
            "shape": list(map(self.size, fake.shape)),
            "strides": list(map(self.size, fake.stride())),
            **_attributes(x, self._retraced.found.asked.get(id(x), ())),
        }

    def _conditions(self) -> list[str]:
        stated = [x for number in self._own[:1] for x in internals.conditions_on(number)]
        stated += (
            sympy.Eq(internals.expression_of(x), internals.hint_of(x), evaluate=False)
            for x in self._fixed
        )
        found, hints = [], self._retraced.found.hints
        for condition in stated:
            if own := sorted(condition.free_symbols & self._symbols.keys(), key=str):
                try:
                    found.append(self._size(condition))
                except Unsupported:  # It has no text, but it holds for the example.
                    found += (sizes.call("eq", self._symbols[x], hints[x]) for x in own)
        return [sizes.format_size(x) for x in dict.fromkeys(found) if sizes.is_symbolic(x)]

    def described(self) -> Node:
        args, kwargs = self.probes
        return {
            "args": structure.describe(args, "args", lambda x, _: x.node),
            "kwargs": structure.describe(kwargs, "kwargs", lambda x, _: x.node),
            "any_keyword_order": kwargs.keys() <= _named_parameters(self._retraced.function),
            "inputs": self.table,
            "conditions": self._conditions(),
        }


def _symbolic_parts(fake: Any) -> list[Any]:
    parts = (*fake.shape, *fake.stride()) if isinstance(fake, Tensor) else (fake,)
    return [number for number in parts if isinstance(number, SYMBOLIC)]


def _named_parameters(function: Any) -> set[str]:
    """Only a function with `**kwargs` can tell in which order keywords come."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # A builtin may have none.
        return set()
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {name for name, x in signature.parameters.items() if x.kind in named}


class _Wiring:
    """Where each argument of @main comes from, and where each of its results goes."""

    def __init__(self, retraced: Retraced, inputs: _Inputs, weights: Weights) -> None:
        self._retraced, self._inputs, self._weights = retraced, inputs, weights
        self._main = functions.lookup(retraced.module, "main")
        self._tables = {path: modules.table_of_buffers(x) for path, x in weights.modules.items()}
        self._gradients = [x.grad for x in weights.tensors if x.grad is not None]
        for source, changed in retraced.found.changed:
            if not any(changed is table for table in self._tables.values()):
                name = re.sub(r"[LG]\['(\w+)'\]", r"\1", source.replace("L['function']", "model"))
                raise Diagnostic(
                    f"the call changes a Python object, {name}, and a file holds no Python; "
                    "keep that state in a buffer, or return it"
                )

    def leaf(self, x: Any, where: str) -> Node:
        x = self._inputs.probes_by_id.get(id(x), x)  # The graph may hold an input itself.
        if isinstance(x, _Probe | _Int | _Float) and x.node:
            return x.node
        if not isinstance(x, Tensor):
            raise Diagnostic(
                f"{where} is a {type(x).__name__}, but a saved program gives only tensors, "
                "numbers, strings and None, in tuples, lists, dicts and dataclasses"
            )
        if any(x is gradient for gradient in self._gradients):
            raise Diagnostic("it reads the .grad of a weight, which a file does not hold")
        if x.requires_grad and x not in self._weights and not isinstance(x, nn.Parameter):
            raise Diagnostic(f"{where} requires grad, but is neither an input nor a parameter")
        return {"kind": "weight", "index": self._weights.number(x, where)}

    def _arguments(self, given: Sequence[Any]) -> list[Node]:
        nodes, stated = [], functions.argument_attributes(self._main)
        for index, x in enumerate((*given, *self._retraced.bound)):
            if index in self._retraced.numbers:
                nodes.append(self._inputs.node_for(self._retraced.numbers[index]))
                continue
            name = stated[index].get(functions.PARAMETER)
            is_loose = isinstance(x, nn.Parameter) and x not in self._weights
            if is_loose and isinstance(name, StringAttr) and id(x) not in self._inputs.probes_by_id:
                self._weights.add_parameter(name.data, x)
            nodes.append(self.leaf(x, self._main.args[index].name_hint or "constant"))
        return nodes

    def run(self) -> Node:
        given: list[Any] = []

        def graph(*inputs: Any) -> tuple[Any, ...]:
            given.extend(inputs)
            types = enumerate(self._main.function_type.outputs)
            nodes = ((type, {"kind": "result", "index": index}) for index, type in types)
            return tuple(
                _Probe(x) if isinstance(t, TensorType) else _number(0, x) for t, x in nodes
            )

        self._retraced.graph, (args, kwargs) = graph, self._inputs.probes
        before = {path: dict(table) for path, table in self._tables.items()}
        try:
            returned = self._retraced.bytecode(*args, **kwargs)
            after = {path: dict(table) for path, table in self._tables.items()}
        except (AttributeError, TypeError) as error:
            raise Diagnostic(f"{_OUTSIDE}: {str(error).replace('_Probe', 'Tensor')}") from None
        finally:
            for path, table in self._tables.items():
                if table.keys() != before[path].keys():
                    table.clear()
                table.update(before[path])
        return {
            "arguments": self._arguments(given),
            "returned": structure.describe(returned, "result", self.leaf),
            "assigned": self._assigned(before, after),
        }

    def _assigned(self, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Node]:
        found = {}
        for path, table in after.items():
            for key in dict.fromkeys([*before[path], *table]):
                old, new, name = before[path].get(key), table.get(key), f"{path}.{key}".lstrip(".")
                if old is not new and (old is None or new is None):
                    raise Diagnostic(f"the call adds or removes the buffer {name}")
                if old is not new:
                    found[name] = self.leaf(new, name)
        return found
