"""One operator for each overload in `torch.ops`, made from its schema when first named.

All of them work on values. A view takes operands of any layout. An op that writes to an
argument writes to a copy instead, and gives the copies as its last results.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import attrs
import torch
from xdsl.dialects.builtin import NoneType
from xdsl.ir import Attribute

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch import scalars
from fulgurite.dialects.torch.fakes import Fakes, expression_of, fakes_of
from fulgurite.ir import sizes
from fulgurite.ir.builder import current_builder, shape_env
from fulgurite.ir.errors import InvalidIR, Undecided, Unsupported
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import REQUIRED, Effect, Op, Parameter
from fulgurite.ir.operator import Operator
from fulgurite.ir.renaming import derived_once
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import OPERATORS, Value, is_tensor
from fulgurite.runtime.aten import Overload, find_overload, is_written
from fulgurite.runtime.functions import flatten
from fulgurite.runtime.functions import map_arguments as map_arguments
from fulgurite.torch_internals import OpOverload

_NAME = re.compile(r"torch\.(\w+)\.(\w+)\.(\w+)", re.ASCII)
_RESAMPLING_GRADIENT = re.compile(r"torch\.aten\._?upsample_\w+_backward\.default")
_ops: Any = torch.ops.aten
_MAX_REMEMBERED = 1 << 15


# These alias their operand without saying so in their schema.
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
# Their schemas call it an int.
_ENUM_DEFAULTS: dict[str, dict[int, Any]] = {
    "ScalarType": {4: torch.int64},
    "Layout": {0: torch.strided},
    "MemoryFormat": {0: torch.contiguous_format},
}


@attrs.frozen(eq=False, slots=False, repr=False)
class Aten(Operator, Overload):
    overload: OpOverload = attrs.field(kw_only=True)
    has_autograd_formula: ClassVar[bool] = True

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("torch.aten.").removesuffix(".default")

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self.overload.tags

    def effect_of(self, op: Op) -> Effect:
        # Attention is tagged as random whether or not it drops anything.
        index = self.positions.get("dropout_p")
        return Effect.NONE if index is not None and op.literals[index] == 0 else self.effect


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
    call = Overload(overload)
    aliases = any(d.alias_info is not None and not is_written(d) for d in schema.returns)
    operator: Aten = Aten(
        f"torch.{overload}",
        tuple(map(_parameter, schema.arguments)),
        lambda *arguments: _infer(operator, arguments),
        call.run,
        _effect(overload, bool(call.written)),
        is_view=aliases or overload.overloadpacket.__name__ in _UNDECLARED_VIEWS,
        infers_slowly=True,
        overload=overload,
    )
    return operator


def find(name: str) -> Operator | None:
    """The operator of any dialect that has this name in the text."""
    if name in OPERATORS or not (match := _NAME.fullmatch(name)):
        return OPERATORS.get(name)
    found = find_overload(".".join(match.groups()))
    return operator_of(found) if found else None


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
    if _counts_in_nothing(operator, arguments):
        with (fakes := Fakes(module)).counting(_needs_data):
            return _run_on_fakes(operator, arguments, fakes)
    if _mentions_symbols(arguments) or operator.overload.namespace != "aten":
        inferred = fakes_of(module).inferred
    else:
        inferred = _static_inferences(torch.get_default_dtype())
    if (types := inferred.get(key)) is None:
        if len(inferred) >= _MAX_REMEMBERED:
            inferred.clear()
        run = functools.partial(_run_on_fakes, operator, arguments, fakes_of(module))
        types = inferred[key] = derived_once(inferred, key, current_builder().facts, run)
    return types


def _counts_in_nothing(operator: Aten, arguments: Sequence[Any]) -> bool:
    """An op such as `nonzero` has a size without any data, if its operand is empty."""
    is_counting = torch.Tag.dynamic_output_shape in operator.overload.tags
    return is_counting and is_tensor(arguments[0]) and 0 in arguments[0].shape


def _needs_data() -> NoReturn:
    raise Unsupported("a size depends on the data in a tensor")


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
        reason = f"refuses {given}: {str(error).splitlines()[0]}"
        shapes = [x.shape if is_tensor(x) else expression_of(x) for x in flatten(arguments)]
        if sizes.depends_on_data(shapes):  # It may only be unable to tell.
            raise Undecided(f"{operator.name} {reason}") from error
        raise InvalidIR(reason) from error
    return tuple(NoneType() if r is None else fakes.type(r, r.requires_grad) for r in results)
