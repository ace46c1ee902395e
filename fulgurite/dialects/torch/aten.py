"""One operator for each overload in `torch.ops`, made from its schema when first named.

All of them work on values. A view takes operands of any layout. An op that writes to an
argument writes to a copy instead, and gives the copies as its last results.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch
from xdsl.dialects.builtin import NoneType
from xdsl.ir import Attribute

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch import scalars
from fulgurite.dialects.torch.fakes import Fakes, expression_of, fakes_of
from fulgurite.ir import sizes
from fulgurite.ir.builder import current_builder, shape_env
from fulgurite.ir.errors import InvalidIR, Unsupported
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import REQUIRED, Effect, Op, Parameter
from fulgurite.ir.operator import Operator
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import OPERATORS, Value, is_tensor
from fulgurite.runtime.functions import flatten
from fulgurite.torch_internals import OpOverload

_NAME = re.compile(r"torch\.(\w+)\.(\w+)\.(\w+)", re.ASCII)
_RESAMPLING_GRADIENT = re.compile(r"torch\.aten\._?upsample_\w+_backward\.default")
_ops: Any = torch.ops.aten
_MAX_REMEMBERED = 1 << 15


def _as_strided(x: torch.Tensor, size: Any, stride: Any, offset: int | None) -> torch.Tensor:
    """Strides and offset count elements of `x`, in order."""
    x = x.contiguous()
    return x.as_strided(size, stride, x.storage_offset() + (offset or 0))


def _aligned(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


# Views whose ATen kernels care about layout, or leave a flag that a generated kernel cannot see.
_VALUE_IMPLS: dict[OpOverload, Callable[..., Any]] = {
    _ops.view.default: torch.reshape,
    _ops._unsafe_view.default: torch.reshape,
    _ops.as_strided.default: _as_strided,
    _ops.view.dtype: lambda x, dtype: (
        x.view(dtype) if x.dtype.itemsize == dtype.itemsize else _aligned(x).view(dtype)
    ),
    _ops.view_as_complex.default: lambda x: torch.view_as_complex(_aligned(x)),
    _ops._conj.default: torch.conj_physical,
    _ops._neg_view.default: torch.neg,
}
# These alias their operand without saying so in their schema.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
# Their schemas call it an int.
_ENUM_DEFAULTS: dict[str, dict[int, Any]] = {
    "ScalarType": {4: torch.int64},
    "Layout": {0: torch.strided},
    "MemoryFormat": {0: torch.contiguous_format},
}


@attrs.frozen(eq=False, slots=False, repr=False)
class Aten(Operator):
    overload: OpOverload = attrs.field(kw_only=True)
    # The positions of the arguments that the overload writes to.
    written: tuple[int, ...] = attrs.field(kw_only=True)
    # The position of the first argument that has to be passed by name.
    first_keyword: int = attrs.field(kw_only=True)
    has_autograd_formula: ClassVar[bool] = True

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("torch.aten.").removesuffix(".default")

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self.overload.tags

    def dispatch(self, *arguments: Any) -> Any:
        """Call the overload as it is, with one argument a parameter."""
        first = self.first_keyword
        named = zip(self.parameters[first:], arguments[first:], strict=False)
        return self.overload(*arguments[:first], **{p.name: a for p, a in named})

    def effect_of(self, op: Op) -> Effect:
        # Attention is tagged as random whether or not it drops anything.
        index = self.positions.get("dropout_p")
        return Effect.NONE if index is not None and op.literals[index] == 0 else self.effect

    def fresh_results(self, returned: Any) -> list[Any]:
        """The tensors that a call returned, but not those it wrote to. None if undefined."""
        items = [returned] if len(self._is_fresh) == 1 else returned or ()
        return flatten(list(itertools.compress(items, self._is_fresh)))

    @functools.cached_property
    def _is_fresh(self) -> list[bool]:
        declared = internals.schema(self.overload).returns
        return ["Tensor" in str(result.type) and not _is_written(result) for result in declared]

    def run(self, *arguments: Any) -> list[Any]:
        """The op's results, as a flat list."""
        if self.overload in _VALUE_IMPLS:
            return [_VALUE_IMPLS[self.overload](*arguments)]
        if not self.written:
            return self.fresh_results(self.dispatch(*arguments))
        return self.dispatch_on_copies(*arguments)

    def dispatch_on_copies(self, *arguments: Any) -> list[Any]:
        copies = list(arguments)
        for index in self.written:
            copies[index] = map_arguments(lambda x: x if x is None else x.clone(), copies[index])
        results = self.fresh_results(self.dispatch(*copies))
        written = flatten([copies[index] for index in self.written])
        return results + [tensor for tensor in written if tensor is not None]

    @functools.cached_property
    def gives_one_tensor(self) -> bool:
        return [str(d.type) for d in internals.schema(self.overload).returns] == ["Tensor"]

    @functools.cached_property
    def is_plain_call(self) -> bool:
        """Whether calling the overload directly gives the op's only result."""
        return self.gives_one_tensor and not self.written and self.overload not in _VALUE_IMPLS


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _parameter(argument: Any) -> Parameter:
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    default = argument.default_value if argument.has_default_value() else REQUIRED
    if isinstance(default, list):
        default = tuple(default)
    elif isinstance(default, int):
        default = _ENUM_DEFAULTS.get(kind, {}).get(default, default)
    return Parameter(argument.name, default, kind in ("Tensor", "number"))


def _effect(overload: OpOverload, writes: bool) -> Effect:
    if torch.Tag.nondeterministic_seeded in overload.tags:
        return Effect.RANDOM
    # Without results an op is there for its effect. Others' ops may have effects undeclared.
    silent = not writes and not internals.schema(overload).returns
    return Effect.OBSERVABLE if silent or overload.namespace != "aten" else Effect.NONE


@functools.cache
def operator_of(overload: OpOverload) -> Aten:
    schema = internals.schema(overload)
    written = tuple(
        index for index, argument in enumerate(schema.arguments) if _is_written(argument)
    )
    aliases = any(d.alias_info is not None and not _is_written(d) for d in schema.returns)
    operator: Aten = Aten(
        f"torch.{overload}",
        tuple(map(_parameter, schema.arguments)),
        lambda *arguments: _infer(operator, arguments),
        lambda *arguments: operator.run(*arguments),
        _effect(overload, bool(written)),
        is_view=aliases or overload.overloadpacket.__name__ in _UNDECLARED_VIEWS,
        infers_slowly=True,
        overload=overload,
        written=written,
        first_keyword=sum(not argument.kwarg_only for argument in schema.arguments),
    )
    return operator


def find(name: str) -> Operator | None:
    """The operator of any dialect that has this name in the text."""
    if name in OPERATORS or not (match := _NAME.fullmatch(name)):
        return OPERATORS.get(name)
    found: Any = torch.ops
    for part in match.groups():
        found = getattr(found, part, None)
    return operator_of(found) if isinstance(found, OpOverload) else None


def full_name(short_name: str) -> str:
    """From `add.Tensor` or `mm` to the name in the text."""
    return f"torch.aten.{short_name}" + ("" if "." in short_name else ".default")


def aten(short_name: str) -> Aten:
    """An ATen operator: `aten("add.Tensor")`, or `aten("mm")` for the default overload."""
    operator = find(full_name(short_name))
    if not isinstance(operator, Aten):
        raise InvalidIR(f"ATen has no operator {short_name}")
    return operator


def as_operator(given: Operator | str) -> Operator:
    """An operator, from its name in the text or from what `aten` takes."""
    if isinstance(given, str):
        return find(given) or aten(given)
    if not isinstance(given, Operator):
        raise TypeError(f'expected an operator, such as aten("mm") or prim.add, got {given!r}')
    return given


def operators_for(decorator: str, given: Sequence[Operator | str]) -> list[Operator]:
    """The arguments of a decorator, which would do nothing if it had none or stood bare."""
    if not given:
        raise TypeError(f'{decorator} needs the operators to match, as in @{decorator}(aten("mm"))')
    return list(map(as_operator, given))


def view(x: Value, shape: Sequence[Any]) -> Value:
    """`aten.view`, with the type stated: inferring it could write equal sizes differently."""
    type = x.type.replace(shape=shape)
    return x if type == x.type else aten("view").emit([x, type.shape], [type]).values[0]


def zeros(type: TensorType) -> Value:
    operator = aten("zeros")
    arguments = operator.bind([type.shape], {"dtype": type.dtype, "device": type.device})
    return operator.emit(arguments, [type.replace(grad=False)]).values[0]


def map_arguments(convert: Callable[[Any], Any], argument: Any) -> Any:
    """Convert each leaf of nested lists."""
    if isinstance(argument, tuple | list):
        return [map_arguments(convert, item) for item in argument]
    return convert(argument)


def signature_of(arguments: Sequence[Any]) -> Any:
    """All that the result types can depend on, as a hashable key."""

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        return leaf.type if leaf.is_tensor else (leaf.ssa.type, expression_of(leaf))

    return literal_key(map_arguments(describe, arguments))


def _viewed(x: Any, shape: Any) -> TensorType | None:
    """The usual case of `view`, whose shape function is slow and assumes more than it needs."""
    if not is_tensor(x) or not isinstance(shape, tuple | list):
        return None
    if not all(sizes.is_symbolic(n) or (type(n) is int and n >= 0) for n in shape):
        return None
    known = all(shape_env().at_most(0, size) for size in shape)
    fits = known and shape_env().equal(x.numel, sizes.product(shape))
    return x.type.replace(shape=shape) if fits else None


def _mentions_symbols(arguments: Sequence[Any]) -> bool:
    def is_symbolic(leaf: Any) -> bool:
        if not isinstance(leaf, Value):
            return sizes.is_symbolic(leaf)
        return not leaf.is_tensor or any(map(sizes.is_symbolic, leaf.shape))

    return any(map(is_symbolic, flatten(arguments)))


def _infer(operator: Aten, arguments: Sequence[Any]) -> Sequence[Attribute]:
    if operator.overload is _ops.view.default and (viewed := _viewed(*arguments)):
        return (viewed,)
    if _RESAMPLING_GRADIENT.fullmatch(operator.name) and _mentions_symbols(arguments):
        return (arguments[0].type.replace(shape=arguments[2]),)  # PyTorch's rule takes no symbols.
    module, key = current_builder().module, (operator, signature_of(arguments))
    if _mentions_symbols(arguments) or operator.overload.namespace != "aten":
        inferred = fakes_of(module).inferred
    else:
        inferred = _static_inferences(torch.get_default_dtype())
    if (types := inferred.get(key)) is None:
        if len(inferred) >= _MAX_REMEMBERED:
            inferred.clear()
        types = inferred[key] = _run_on_fakes(operator, arguments, fakes_of(module))
    return types


@functools.cache
def _static_inferences(default_dtype: torch.dtype) -> dict[Any, Sequence[Attribute]]:
    """Without symbols nothing is assumed, so all modules can share what was inferred."""
    return {}


def _run_on_fakes(operator: Aten, arguments: Sequence[Any], fakes: Fakes) -> Sequence[Attribute]:
    def as_fake(leaf: Any) -> Any:
        if isinstance(leaf, Value) and leaf.is_tensor:
            return fakes.tensor(leaf.type)
        if isinstance(leaf, Value) and (leaf.dtype != torch.int64 or expression_of(leaf) is None):
            return scalars.example_of(leaf)
        leaf = expression_of(leaf)
        return fakes.number(leaf) if sizes.is_symbolic(leaf) else leaf

    try:
        with internals.without_dispatch_modes(), internals.autograd_available(), fakes.active():
            results = operator.run(*map_arguments(as_fake, arguments))
    except Unsupported:
        raise
    except Exception as error:  # PyTorch's shape functions raise classes of every kind.
        given = ", ".join(str(leaf) for leaf in flatten(arguments) if isinstance(leaf, Value))
        raise InvalidIR(f"refuses {given}: {str(error).splitlines()[0]}") from error
    return tuple(NoneType() if r is None else fakes.type(r, r.requires_grad) for r in results)
