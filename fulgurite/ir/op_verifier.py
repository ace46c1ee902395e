"""The rules for one op: its form, its type rule and its strides."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fulgurite.ir import layouts, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.definitions import gives_a_size
from fulgurite.ir.errors import InvalidIR, Unsupported, require
from fulgurite.ir.literals import OPERAND, LiteralAttr, literal_key
from fulgurite.ir.op import Op, location_of
from fulgurite.ir.operator import Operator
from fulgurite.ir.proofs import is_polynomial
from fulgurite.ir.shape_env import Prover, ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import (
    ScalarType,
    TensorType,
    has_grad,
    is_extent,
    is_static,
    without_grad,
)
from fulgurite.runtime.functions import flatten

Check = Callable[[Op, ModuleOp], None]
_CHECKS: dict[str, Check] = {}
# Bounds the expression that a chain of `torch.scalar` ops stands for, and so its value.
MAX_SCALAR_STEPS = 10_000
# What a rule raises on an argument of the wrong kind, such as a number in place of a list.
MISFITS = (TypeError, AttributeError, LookupError, ValueError, ArithmeticError, RecursionError)


def verifier(operator: Operator) -> Callable[[Check], Check]:
    """Register what must hold for an operator's ops, beyond its type rule."""
    return lambda check: _CHECKS.setdefault(operator.name, check)


def format_types(types: Sequence[Attribute]) -> str:
    return ", ".join(map(str, types)) or "nothing"


def require_types(subject: str, types: Sequence[Attribute], others: Sequence[Attribute]) -> None:
    """Unless the two are equal, raise "<subject> <types>, not <others>"."""
    if tuple(types) != tuple(others):
        raise InvalidIR(f"{subject} {format_types(types)}, not {format_types(others)}")


def type_mismatch(
    actual: Sequence[Attribute], wanted: Sequence[Attribute], shape_env: ShapeEnv
) -> str | None:
    """How types differ, if in more than how equal sizes are written."""
    return None if _agree(actual, wanted, shape_env.equal) else _difference(actual, wanted)


def _difference(actual: Sequence[Attribute], wanted: Sequence[Attribute]) -> str:
    difference = f"{format_types(actual)}, not {format_types(wanted)}"
    if list(map(without_grad, actual)) != list(map(without_grad, wanted)):
        return difference
    return f"{difference}; `grad` follows from the operands, and only aten.detach drops it"


def _agree(
    actual: Sequence[Attribute], wanted: Sequence[Attribute], equal: Callable[[Size, Size], bool]
) -> bool:
    if tuple(actual) == tuple(wanted):
        return True

    def is_same(a: Attribute, b: Attribute) -> bool:
        if a == b or not (isinstance(a, TensorType) and isinstance(b, TensorType)):
            return a == b
        is_alike = len(a.shape) == len(b.shape) and a.replace(shape=b.shape) == b
        return is_alike and all(map(equal, a.shape, b.shape))

    return len(actual) == len(wanted) and all(map(is_same, actual, wanted))


def _reads_grad(op: Operation) -> bool:
    return any(has_grad(type) for inner in op.walk() for type in inner.operand_types)


def _signature(op: Op) -> object | None:
    """All that the rule for an op's types can see, if that is no more than the op itself."""
    if op.regions or op.attributes:
        return None
    parts: list[object] = [type(op), literal_key(op.literals), *map(id, op.result_types)]
    for operand in op.operands:
        if isinstance(operand.type, TensorType):
            parts.append(id(operand.type))
        elif is_static(operand.type) and isinstance(operand.owner, Op):
            parts.append(literal_key(operand.owner.literals))
        else:
            return None
    return tuple(parts)


class OpVerifier:
    """Asked again, it spares the type rule of an op that is as it was."""

    def __init__(self, module: ModuleOp) -> None:
        self._module, self._thorough, self._shape_env = module, True, Prover(module)
        # The op being verified, which an error points to.
        self._op: Operation = module
        self._seen_types: dict[int, Attribute] = {}
        self._scalar_steps: dict[SSAValue, int] = {}
        # Each op that has passed, with all that its type rule and its strides were checked on.
        self._passed: dict[Operation, tuple[object, ...]] = {}
        self._self_contained: set[Operation] = set()
        # The same for symbols, with all that is inside of them.
        self._passed_whole: dict[Operation, object] = {}
        # What the types of ops have been found right for. A model repeats a few hundred.
        self._typed: dict[object, object] = {}
        self._hints: Attribute | None = None
        self._assumptions: Sequence[Size] = ()
        # At least the symbols that the module mentions, and the attributes that they came from.
        self._symbols: set[str] = set()
        self._scanned: dict[int, Attribute] = {}

    def run_on(self, op: Op) -> None:
        self._op = op
        with self._proving():
            self._verify_op(op)

    @contextmanager
    def _proving(self) -> Iterator[None]:
        builder = Builder(self._module, Block())
        builder.facts = self._shape_env
        # PyTorch's shape functions cannot but guard, so they get a module of their own to change.
        self._trial = ShapeEnv(ModuleOp([], dict(self._module.attributes)))
        try:
            with builder:
                yield
        except InvalidIR as error:
            if self._shape_env.unproved:
                condition = sizes.format_size(self._shape_env.unproved[-1])
                error.message += f"; if {condition} always holds, add it to torch.assumptions"
            raise error.at(location_of(self._op)) from None
        except (Unsupported, *MISFITS) as error:
            if not self._thorough:
                raise
            message = f"{self._op.name} cannot take what it is given: {error}"
            raise InvalidIR(message, location_of(self._op)) from error

    def _forget_if_less_is_known(self) -> None:
        hints, assumptions = self._module.attributes.get("torch.hints"), self._shape_env.assumptions
        if hints != self._hints or not set(self._assumptions) <= set(assumptions):
            for known in (self._passed, self._passed_whole, self._typed, self._seen_types):
                known.clear()
        self._hints, self._assumptions = hints, assumptions

    def _is_settled(self, op: Operation) -> bool:
        """Whether it has passed as it is, and no rule for it looks at anything else."""
        is_same = self._passed.get(op) == (op.operands, op.results, op.properties, op.attributes)
        return is_same and op in self._self_contained and not op.regions

    def _verify_op(self, op: Op) -> None:
        if op.operator.is_terminator and op.next_op is not None:
            raise InvalidIR(f"{op.name} must be the last op of its block")
        # A value never changes its type, and an attribute never changes at all.
        before = self._passed.get(op)
        is_new = op.regions or before != (op.operands, op.results, op.properties, op.attributes)
        if is_new:
            if before and any(isinstance(y.type, ScalarType) for y in op.results):
                self._passed.clear()  # Type rules read through a scalar to what defines it.
            self._verify_form(op)
        if check := _CHECKS.get(op.name):  # These may look beyond the op.
            check(op, self._module)
        if is_new:
            key = None if self._thorough or check else _signature(op)
            if key is None or key not in self._typed:
                self._verify_types(op, grad_is_checked=check is not None)
                self._typed[key] = op.operand_types, op.result_types  # Their ids stay taken.
            self._passed[op] = op.operands, op.results, op.properties.copy(), op.attributes.copy()
            if not check and not op.operator.is_terminator:
                self._self_contained.add(op)
        if self._shape_env.unproved:
            self._shape_env.unproved.clear()

    def _verify_form(self, op: Op) -> None:
        operator = op.operator
        if self._thorough:
            literals = layouts.stated(op.properties.get("args"))
            is_whole = isinstance(literals, tuple) and len(literals) == len(operator.parameters)
            if not is_whole or len(op.properties) != 1 or op.successors:
                raise InvalidIR(f"{op.name} needs `args`, with an entry for each of its parameters")
            if (slots := sum(x is OPERAND for x in flatten(literals))) != len(op.operands):
                raise InvalidIR(f"{op.name} has {len(op.operands)} operands for {slots} places")
        if any(map(is_static, op.result_types)) and op.name != "torch.constant":
            raise InvalidIR(f"only torch.constant makes a static scalar, not {op.name}")
        if (op.regions or operator.regions) and (
            [len(region.blocks) for region in op.regions] != [1] * operator.regions
        ):
            raise InvalidIR(f"{op.name} needs exactly one block in each of its regions")
        if self._thorough:
            self._verify_results(op)

    def _verify_types(self, op: Op, grad_is_checked: bool) -> None:
        operator, types = op.operator, op.result_types
        if not grad_is_checked and any(map(has_grad, types)) and not _reads_grad(op):
            raise InvalidIR(
                f"{op.name} has a result with grad, but no operand has grad; remove `grad` from "
                f"{format_types(types)}"
            )
        if operator.infers_slowly and self._thorough:
            # No rule knows such a size. A kernel checks the type of what such an op gives it.
            if not gives_a_size(op):
                self._verify_by_shape_function(op)
        elif operator.infer is not None and not operator.infers_slowly:
            inferred = operator.result_types(op.arguments)
            if difference := type_mismatch(inferred, types, self._shape_env):
                raise InvalidIR(f"{op.name} gives {difference}")
        if op.attributes:
            self._verify_layouts(op.operands, layouts.operand_strides(op))
            self._verify_layouts(op.results, layouts.result_strides(op))
        self._scan((*types, *op.properties.values(), *op.attributes.values()))

    def _verify_by_shape_function(self, op: Op) -> None:
        """PyTorch knows more about `floordiv` and the like than we can prove, and asks about
        ranges that only choose a layout. But two polynomials that it equates need a proof."""
        known = len(self._trial.assumptions)
        with Builder(self._trial.module, Block()):
            inferred = op.operator.result_types(op.arguments)
        for condition in self._trial.assumptions[known:]:
            sides = condition.args if condition.func.__name__ == "eq" else ()
            if sides and all(x.free_symbols and is_polynomial(x) for x in sides):
                require(self._shape_env.equal(*sides), f"{op.name} needs sizes that are equal")

        def equal(a: Size, b: Size) -> bool:
            is_provable = is_polynomial(a) and is_polynomial(b)
            return (self._shape_env if is_provable else self._trial).equal(a, b)

        if not _agree(inferred, op.result_types, equal):
            raise InvalidIR(f"{op.name} gives {_difference(inferred, op.result_types)}")

    def _verify_results(self, op: Op) -> None:
        for result in op.results:
            if isinstance(result.type, TensorType):
                self._verify_type(result.type)
            elif isinstance(result.type, ScalarType):
                steps = 1 + sum(self._scalar_steps.get(x, 0) for x in op.operands)
                self._scalar_steps[result] = steps
                if steps > MAX_SCALAR_STEPS:
                    raise InvalidIR(f"a scalar stands for at most {MAX_SCALAR_STEPS} steps")

    def _verify_layouts(self, values: Sequence[SSAValue], stated: object) -> None:
        if not isinstance(stated, tuple | list) or len(values) != len(stated):
            raise InvalidIR(f"{self._op.name} needs one list of strides a value")
        for value, strides in zip(values, stated, strict=True):
            self._verify_strides(value, strides)

    def _verify_strides(self, value: SSAValue, strides: object) -> None:
        if strides is None:
            return
        rank = len(value.type.shape) if isinstance(value.type, TensorType) else None
        if not isinstance(strides, tuple) or len(strides) != rank:
            raise InvalidIR(f"the strides {strides} do not fit {value.type}")
        for stride in strides:
            self._verify_extent("stride", stride)

    def _verify_type(self, type: Attribute) -> None:
        if id(type) in self._seen_types:
            return
        self._seen_types[id(type)] = type
        self._scan([type])
        for size in type.shape if isinstance(type, TensorType) else ():
            self._verify_extent("size", size)

    def _verify_extent(self, what: str, size: Any) -> None:
        example = self._shape_env.hint(size)
        if not is_extent(abs(example) if sizes.depends_on_data(size) else example):
            got = f"{sizes.format_size(size)} = " if sizes.is_symbolic(size) else ""
            raise InvalidIR(f"a {what} is a whole number of at least 0, got {got}{example!r}")

    def _scan(self, attributes: Iterable[Attribute]) -> None:
        for found in attributes:
            if isinstance(found, (TensorType, LiteralAttr)) and id(found) not in self._scanned:
                self._scanned[id(found)] = found
                stated = found.shape if isinstance(found, TensorType) else found.data.value
                self._symbols |= sizes.symbols_in(stated)
