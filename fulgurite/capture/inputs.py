"""The inputs of a Dynamo graph as arguments of @main, with Dynamo's symbols renamed to ours."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import fx
from xdsl.ir import Attribute

from fulgurite import torch_internals as internals
from fulgurite.capture.names import Names
from fulgurite.dialects.torch.fakes import SYMBOLIC, from_torch
from fulgurite.ir import sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.functions import ssa_name
from fulgurite.ir.layouts import Strides
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType, scalar_type, tensor_type
from fulgurite.torch_internals import subclasses, transforms


@attrs.frozen
class Input:
    name: str
    type: Attribute
    strides: Strides | None = None
    # For a scalar, its value in terms of the symbols.
    expression: Size = None
    # Dynamo passes a float that changes inside a tensor.
    is_boxed: bool = False
    is_leaf: bool = True
    # For a parameter or a buffer, the attribute that says so, and its name in the model.
    weight: tuple[str, str] | None = None


class Symbols:
    def __init__(self) -> None:
        self.hints: dict[str, Any] = {}
        # Dynamo's own symbolic number for each of our symbols.
        self.numbers: dict[str, Any] = {}
        self._renamed: dict[Any, Size] = {}
        self._counts = Counter[str]()

    def declare(self, number: Any, prefix: str) -> None:
        if not isinstance(number, SYMBOLIC):
            return
        expr, hint = internals.expression_of(number), internals.hint_of(number)
        if expr.is_Symbol and hint is not None and expr not in self._renamed:
            if isinstance(hint, int) and not -(2**63) <= hint < 2**63:
                raise Unsupported("an int that changes has more than 64 bits")
            prefix = "n" if prefix == "s" and hint < 2 else prefix
            name = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
            self._renamed[expr] = sizes.symbol(name)
            self.hints[name] = hint
            self.numbers[name] = number

    def new_float(self, hint: float) -> Size:
        """One that Dynamo does not know."""
        name = f"k{self._counts['k']}"
        self._counts["k"] += 1
        self.hints[name] = hint
        return sizes.symbol(name)

    def size(self, number: Any) -> Size:
        symbolic = isinstance(number, SYMBOLIC)
        return from_torch(internals.expression_of(number), self._renamed) if symbolic else number

    def guards(self) -> list[Size]:
        """What Dynamo's trace relies on, such as which way a branch on a size went."""
        found: list[Size] = []
        for number in list(self.numbers.values())[:1]:
            for condition in internals.conditions_on(number):
                if (own := condition.free_symbols) <= self._renamed.keys():
                    try:
                        found.append(from_torch(condition, self._renamed))
                    except Unsupported:  # It has no text, but it holds for the example.
                        ours = sorted((self._renamed[symbol] for symbol in own), key=str)
                        found += (sizes.call("eq", x, self.hints[x.name]) for x in ours)
        implied = {sizes.call("ge", sizes.symbol(x), 2) for x in self.hints if x.startswith("s")}
        return [x for x in dict.fromkeys(found) if sizes.is_symbolic(x) and x not in implied]


def describe_inputs(
    graph: fx.GraphModule, examples: Sequence[Any], names: Names
) -> tuple[list[Input], Symbols]:
    """One for each leaf of each input, and then of each tensor that the graph holds."""
    nodes, symbols = graph.graph.find_nodes(op="placeholder"), Symbols()
    leaves: list[tuple[fx.Node, str, Any, Any]] = []
    for node, example in zip(nodes, examples, strict=True):
        _declare(fake := node.meta["example_value"], example, symbols)
        for path in subclasses.leaf_paths(example):
            leaves.append((node, path, *(subclasses.leaf_at(x, path) for x in (fake, example))))
    inputs = [_describe(*leaf, symbols) for leaf in leaves]
    inputs += map(_describe_bound, bound := list(subclasses.leaves(bound_tensors(graph))))
    weights = map(names.of_weight, (*(leaf[-1] for leaf in leaves), *bound))
    return list(map(_as_weight, inputs, weights)), symbols


def _declare(fake: Any, example: Any, symbols: Symbols) -> None:
    if not isinstance(example, torch.Tensor):
        if not (isinstance(example, torch.SymInt | int) or subclasses.is_opaque(example)):
            raise Unsupported(f"an input is a {type(example).__name__}")
        return
    is_wrapper = subclasses.is_wrapper_subclass(example) and not example.is_nested
    plain = transforms.unwrapped(example if is_wrapper else subclasses.as_plain(example))
    if not (is_wrapper or internals.has_plain_storage(plain)):
        raise Unsupported(f"an input is a {type(example).__name__} without plain storage")
    for number in (*fake.shape, *fake.stride()):
        symbols.declare(number, "s")
    for name, part in subclasses.flatten(example)[0].items() if is_wrapper else ():
        _declare(getattr(fake, name), part, symbols)


def describe_carrier(type: Any) -> Input:
    """An argument without data, which is there to be given a gradient."""
    return Input("carrier", type, (0,) * len(type.shape))


def with_grad(described: Input, grad: bool) -> Input:
    if not isinstance(described.type, TensorType):
        return described
    return attrs.evolve(described, type=described.type.replace(grad=grad), is_leaf=not grad)


def _as_weight(described: Input, weight: tuple[str, str] | None) -> Input:
    if weight is None or not isinstance(described.type, TensorType):
        return described
    kind, name = weight[0], weight[1] or described.name
    return attrs.evolve(described, name=ssa_name(name), weight=(kind, name))


def bound_tensors(graph: fx.GraphModule) -> list[torch.Tensor]:
    """What Dynamo binds to the graph instead of passing it, such as an optimizer's state."""
    nodes = graph.graph.find_nodes(op="get_attr")
    bound = (operator.attrgetter(str(node.target))(graph) for node in nodes)
    return list({id(x): x for x in bound if isinstance(x, torch.Tensor)}.values())


def _describe_bound(tensor: torch.Tensor) -> Input:
    if not internals.has_plain_storage(tensor):
        raise Unsupported(f"it holds a {type(tensor).__name__} without plain storage")
    type_ = tensor_type(tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad)
    return Input("held", type_, tensor.stride(), is_leaf=tensor.is_leaf)


def _describe(node: fx.Node, path: str, fake: Any, example: Any, symbols: Symbols) -> Input:
    name = _short_name(f"{node.name}_{path.replace('.', '_')}")
    if not isinstance(example, torch.Tensor):
        symbols.declare(fake, "n")
        size = symbols.size(fake)
        name = sizes.format_size(size) if getattr(size, "is_Symbol", False) else name
        return Input(name, scalar_type(torch.int64, static=False), expression=size)
    if not path and (number := _boxed_float(node)) is not None:
        symbols.declare(number, "k")
        type = scalar_type(torch.float64, static=False)
        return Input(name, type, expression=symbols.size(number), is_boxed=True)
    # Dynamo's fakes show the state after the graph, so the flags come from the real tensor.
    shape, strides = (tuple(map(symbols.size, extents)) for extents in (fake.shape, fake.stride()))
    if tuple(sizes.evaluate(size, symbols.hints) for size in shape) != example.shape:
        raise Unsupported("it changes the shape of an input")
    type = tensor_type(shape, example.dtype, example.device, example.requires_grad)
    return Input(name, type, strides, is_leaf=example.is_leaf)


def _boxed_float(node: fx.Node) -> Any:
    is_unboxed = all(
        user.target == "item" or isinstance(user.target, internals.HigherOrderOperator)
        for user in node.users
    )
    return internals.boxed_float(node) if is_unboxed else None


def _short_name(name: str) -> str:
    """From Dynamo's `l_model_modules_fc_parameters_weight_` to `fc_weight`."""
    noise = ("l", "g", "self", "model", "modules", "parameters", "buffers", "kwargs", "")
    words = [word for word in name.split("_") if word not in noise and word.isascii()]
    text = "_".join(words).replace("args_", "arg")
    return text if text[:1].isalpha() else f"arg{text}"
