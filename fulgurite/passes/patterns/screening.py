"""Narrows down the combinations of candidates, of which a pattern can have thousands.

It traces at the example sizes, which is many times quicker than with symbols. An error rules out
all the combinations that share the arguments which had been read by then.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from fulgurite.capture.emitting import expression_in_region
from fulgurite.dialects.torch.scalars import example_of
from fulgurite.ir import functions
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.patterns.aligning import is_glue
from fulgurite.passes.patterns.pattern import Pattern, Refusal, with_values
from fulgurite.runtime.functions import flatten


class Screen:
    def __init__(self, pattern: Pattern, module: ModuleOp) -> None:
        self._pattern, self._facts = pattern, ShapeEnv(module)
        self._static: dict[TensorType, TensorType] = {}
        self._present = set(map(self._signature, functions.bodies(module)))
        # By the positions that were read, the arguments there on which the pattern fails.
        self._refused: defaultdict[tuple[int, ...], set[Hashable]] = defaultdict(set)
        self._results: dict[Hashable, Sequence[Any] | None] = {}
        self._viable: dict[Hashable, list[tuple[tuple[int, ...], Sequence[Any]]]] = {}

    def viable(
        self, candidates: Sequence[Sequence[Any]], results: Sequence[Sequence[Value]]
    ) -> Iterator[tuple[Sequence[Any], Sequence[Value]]]:
        """The choices of a candidate for each parameter and each result that may fit, in order."""
        examples = [list(map(self._example, each)) for each in candidates]
        if (key := literal_key(examples)) not in self._viable:
            choices = itertools.product(*(range(len(each)) for each in candidates))
            found = ((choice, self._gives(_chosen(examples, choice))) for choice in choices)
            self._viable[key] = [(choice, types) for choice, types in found if types]
        for choice, types in self._viable[key]:
            pairs = zip(results, types, strict=False)
            fitting = ([y for y in each if self._example(y) == type] for each, type in pairs)
            yield from ((_chosen(candidates, choice), ys) for ys in itertools.product(*fitting))

    def _gives(self, examples: Sequence[Any]) -> Sequence[Any] | None:
        """The result types. None if it fails, or has an op of which the module has no like."""

        def at(positions: Sequence[int]) -> Hashable:
            return literal_key([examples[position] for position in positions])

        if any(at(positions) in refused for positions, refused in self._refused.items()):
            return None
        if (key := literal_key(examples)) not in self._results:
            block = Block(arg_types=[x for x in examples if isinstance(x, TensorType)])
            traced = self._pattern.trace(with_values(examples, block), ModuleOp([]))
            if isinstance(traced, Refusal):
                self._refused[traced.read].add(at(traced.read))
                return None
            ops = (op for op in functions.ops_of(traced.block) if not is_glue(op))
            computing = (op for op in ops if any(y.is_tensor for y in op.values))
            is_present = self._present.issuperset(map(self._signature, computing))
            types = list(map(self._example, flatten(traced.returned)))
            self._results[key] = types if is_present else None
        return self._results[key]

    def _signature(self, op: Op) -> Hashable:
        tensors = filter(is_tensor, map(Value, (*op.operands, *op.results)))
        return op.operator, frozenset(map(self._example, tensors))

    def _example(self, given: Any) -> Any:
        """A type without symbols, or a number."""
        if is_tensor(given):
            if given.type not in self._static:
                shape = map(self._facts.hint, given.shape)
                self._static[given.type] = given.type.replace(shape=shape)
            return self._static[given.type]
        if isinstance(given, Value) and expression_in_region(given) is None:
            return example_of(given)
        return self._facts.hint(expression_in_region(given) if isinstance(given, Value) else given)


def _chosen(candidates: Sequence[Sequence[Any]], choice: Sequence[int]) -> list[Any]:
    return [each[index] for each, index in zip(candidates, choice, strict=True)]
