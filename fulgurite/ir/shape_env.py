"""What a module knows about its symbols: example values, and the assumptions made on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from xdsl.dialects.builtin import (
    DictionaryAttr,
    FloatAttr,
    IntegerAttr,
    ModuleOp,
    UnitAttr,
    f64,
    i64,
)

from fulgurite.ir import proofs, sizes
from fulgurite.ir.errors import Undecided
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType

_HINTS, _ASSUMPTIONS, _PART = "torch.hints", "torch.assumptions", "torch.part"
_GUARDS = "torch.guards"
_DEFAULT_HINT = 16


@attrs.frozen
class ShapeEnv:
    """A view of the attributes `torch.hints` and `torch.assumptions` of a module.

    `equal`, `at_most` and `is_empty` always decide, and guard their answer by an assumption.
    `proves_equal` and `proves_at_most` change nothing, and say False where they cannot tell.

    No guard can ask about a symbol that depends on data. `equal` and `at_most` then need a proof
    either way, or raise `Undecided`. The hint of such a symbol is only a guess.
    """

    module: ModuleOp

    def __getitem__(self, name: str) -> int | float:
        """The example value of a symbol."""
        if not sizes.SYMBOL_NAME.fullmatch(name):
            raise KeyError(name)
        hints = self.module.attributes.get(_HINTS)
        hint: Any = hints.data.get(name) if isinstance(hints, DictionaryAttr) else None
        if hint is not None:
            # A count that was 0 or 1 in one call says little about the next.
            return max(hint.value.data, 2) if name[0] == "d" else hint.value.data
        return float(_DEFAULT_HINT) if sizes.is_float(name) else _DEFAULT_HINT

    def set_hints(self, hints: Mapping[str, int | float]) -> None:
        if hints:
            self.module.attributes[_HINTS] = DictionaryAttr(
                {
                    name: FloatAttr(hint, f64)
                    if isinstance(hint, float)
                    else IntegerAttr(hint, i64)
                    for name, hint in hints.items()
                }
            )

    def set_hint(self, name: str, hint: int | float) -> None:
        others = getattr(self.module.attributes.get(_HINTS), "data", ())
        self.set_hints({other: self[other] for other in others} | {name: hint})

    @property
    def has_symbols(self) -> bool:
        return _HINTS in self.module.attributes

    @property
    def is_part_of_a_call(self) -> bool:
        """Whether a graph break comes before or after the module."""
        return _PART in self.module.attributes

    def mark_as_part_of_a_call(self) -> None:
        self.module.attributes[_PART] = UnitAttr()

    def hint(self, size: Size) -> Any:
        return size if type(size) is int else sizes.evaluate(size, self)  # pyright: ignore[reportArgumentType]

    def bytes_of(self, type: object) -> int:
        return self.hint(type.numel) * type.dtype.itemsize if isinstance(type, TensorType) else 0

    @property
    def assumptions(self) -> tuple[Size, ...]:
        """Conditions on the symbols that must hold whenever the module runs."""
        stated = self.module.attributes.get(_ASSUMPTIONS)
        return stated.data.value if isinstance(stated, LiteralAttr) else ()

    @property
    def guards(self) -> tuple[Size, ...]:
        """Conditions that the model's Python has branched on. Dynamo checks them."""
        stated = self.module.attributes.get(_GUARDS)
        return stated.data.value if isinstance(stated, LiteralAttr) else ()

    def set_guards(self, conditions: Sequence[Size]) -> None:
        if conditions:
            self.module.attributes[_GUARDS] = LiteralAttr.of(tuple(conditions))

    def assume(self, condition: Size) -> None:
        if sizes.is_symbolic(condition) and condition.func.__name__ == "and_":
            for part in condition.args:  # A proof looks at one assumption at a time.
                self.assume(part)
        elif sizes.is_symbolic(condition) and condition not in self.assumptions:
            if sizes.depends_on_data(condition):
                raise _undecided(condition)
            self._state(condition)

    def _state(self, condition: Size) -> None:
        self.module.attributes[_ASSUMPTIONS] = LiteralAttr.of((*self.assumptions, condition))

    def check_at_run_time(self, condition: Size) -> None:
        """Assume something of the data, which `torch.define` checks. Only where eager raises."""
        if not sizes.depends_on_data(condition):
            self.assume(condition)
        elif condition.func.__name__ == "and_":
            for part in condition.args:
                self.check_at_run_time(part)
        elif condition not in self.assumptions:
            self._state(condition)
            if not self.hint(condition):
                self._guess_anew(condition)

    def _guess_anew(self, condition: Size) -> None:
        """Give its symbols one hint at which both sides are about equal, as for equal parts."""
        if condition.func.__name__ in sizes.PREDICATES:
            names, (a, b) = sizes.data_symbols_in(condition), condition.args
            others = {name: self[name] for name in sizes.symbols_in(condition)}
            gap = sizes.normalize(a - b)
            if proofs.is_polynomial(gap) and not any(map(sizes.is_float, others)):
                low, high = (sizes.evaluate(gap, others | dict.fromkeys(names, x)) for x in (0, 1))
                for name in names if low != high else ():
                    self.set_hint(name, max(low // (low - high), 1))

    def proves_equal(self, a: Size, b: Size) -> bool:
        return a == b or proofs.is_zero(sizes.normalize(a - b), self.assumptions)

    def proves_at_most(self, a: Size, b: Size) -> bool:
        return proofs.is_nonnegative(sizes.normalize(b - a), self.assumptions)

    def equal(self, a: Size, b: Size) -> bool:
        """Whether `a == b` in the example. The module then assumes that it stays so."""
        if a == b or sizes.normalize(a - b) == 0:
            return True
        if sizes.provably_le(a + 1, b) or sizes.provably_le(b + 1, a):
            return False
        return self._decide("eq", "ne", a, b)

    def at_most(self, a: Size, b: Size) -> bool:
        """Whether `a <= b` in the example. The module then assumes that it stays so."""
        if sizes.provably_le(a, b):
            return True
        return not sizes.provably_le(b + 1, a) and self._decide("le", "gt", a, b)

    def is_empty(self, type: TensorType) -> bool:
        """Whether a tensor has no elements in the example. The module assumes that it stays so.

        A size that depends on data does not count, so the tensor may yet be empty in some calls.
        """
        return not all(sizes.depends_on_data(size) or self.at_most(1, size) for size in type.shape)

    def _decide(self, relation: str, opposite: str, a: Size, b: Size) -> bool:
        if sizes.depends_on_data((a, b)):
            if (self.proves_equal if relation == "eq" else self.proves_at_most)(a, b):
                return True
            if self.proves_at_most(b + 1, a) or self.proves_at_most(a + 1, b):
                return False
            raise _undecided(sizes.call(relation, a, b))
        holds = bool(self.hint(sizes.call(relation, a, b)))
        found = relation if holds else opposite
        if relation != "eq" or sizes.call(found, b, a) not in self.assumptions:
            self.assume(sizes.call(found, a, b))
        return holds


def _undecided(condition: Size) -> Undecided:
    return Undecided(
        f"whether {sizes.format_size(condition)} holds depends on the data in a tensor"
    )


@attrs.frozen
class Prover(ShapeEnv):
    """Answers True only with a proof, and never guards. The verifier gives it to type rules."""

    # What was asked and is true in the example, but does not follow from the assumptions.
    unproved: list[Size] = attrs.Factory(list)

    def _decide(self, relation: str, opposite: str, a: Size, b: Size) -> bool:
        if (self.proves_equal if relation == "eq" else self.proves_at_most)(a, b):
            return True
        if self.hint(condition := sizes.call(relation, a, b)):
            self.unproved.append(condition)
        return False
