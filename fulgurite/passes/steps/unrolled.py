"""The rewrites of a Python loop, which is captured step by step."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.library import MATMULS
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.remarks import remark
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.inner import reached_outputs
from fulgurite.passes.expansion import runs_scans
from fulgurite.passes.steps.batching import (
    MIN_STEPS,
    LinearStep,
    has_sizes,
    is_marked,
    linear_steps,
    share_a_checkpoint,
)
from fulgurite.passes.steps.columns import Columns, Slice, permuted, takes_too_much

_STACK, _ADD, _MUL, _ADDCMUL = map(aten, ("stack", "add.Tensor", "mul.Tensor", "addcmul"))


class Unrolled:
    def __init__(self, block: Block, target: str) -> None:
        self._block, self._target = block, target
        # The states of each scan, and the first of them as it was computed before the scan.
        self._scans: set[SSAValue] = set()
        self._firsts: dict[SSAValue, Slice] = {}

    @functools.cached_property
    def _histories(self) -> dict[Op, int]:
        """A step without a gradient must not get one of zeros, which an infinity makes NaN."""
        return reached_outputs(self._block, by_gradients=True)

    def run(self) -> None:
        for find, rewrite in (
            (self._shared_layers, self._batch_layer),
            (self._chains, self._scan),
            (self._stacks, self._batch_stack),
        ):
            found: list[Any] = list(find())
            for each in found:
                rewrite(each)
            if found:
                functions.erase_dead_ops(self._block)
                vars(self).pop("_histories", None)

    def _is_replaceable(self, ops: Sequence[Op]) -> bool:
        histories = {self._histories.get(op) for op in ops if op.values[0].grad}
        return len(histories) <= 1 and None not in histories and share_a_checkpoint(ops)

    def _shared_layers(self) -> Iterator[list[Op]]:
        by_weight: defaultdict[Hashable, list[Op]] = defaultdict(list)
        for op in functions.ops_of(self._block):
            if op.operator in MATMULS:
                weight = op.operands[MATMULS[op.operator][1]]
                by_weight[op.operator, functions.storage_root(weight), op.operand_types].append(op)
        return (row for row in by_weight.values() if len(row) >= MIN_STEPS)

    def _batch_layer(self, row: Sequence[Op]) -> None:
        for ordered in (row, row[::-1]):
            columns = Columns(len(row), row[0], self._histories, {})
            with Builder.before(row[0]):
                whole = columns.of(tuple(op.results[0] for op in ordered))
            if whole and ordered[0] in columns.matmuls:
                remark(row[0], f"the matmuls of {len(row)} steps become one")
                return _replace_by_slices(whole, dict(enumerate(ordered)))

    def _chains(self) -> Iterator[list[tuple[Op, LinearStep | None]]]:
        """Ops that each give `factor * previous + term`, with `previous` from the op before."""
        by_end: dict[SSAValue, list[tuple[Op, LinearStep | None]]] = {}
        for op in filter(_adds_a_product, functions.ops_of(self._block)):
            if steps := [step for step in linear_steps(op.results[0]) if step.factor]:
                step = next((step for step in steps if step.previous in by_end), None)
                chain = by_end[op.results[0]] = by_end.pop(step.previous) if step else []
                chain.append((op, step))
        for chain in (chain for chain in by_end.values() if len(chain) >= MIN_STEPS):
            # The caller may see the last state, and a hook on that has to see all its uses.
            yield chain if self._is_replaceable([op for op, _ in chain[1:]]) else chain[:-1]

    def _scan(self, chain: Sequence[tuple[Op, Any]]) -> None:
        first, ops = chain[0][0].values[0], [op for op, _ in chain[1:]]
        # A tree multiplies the factors together, which may overflow where the loop does not.
        if not runs_scans(self._target, first.device) or not self._is_replaceable(ops):
            return
        for reverse in (False, True):
            steps = [step for _, step in chain[1:]][:: -1 if reverse else 1]
            columns = Columns(len(steps), ops[0], self._histories, {})
            with Builder.before(ops[0]):
                factors = columns.of(tuple(step.factor for step in steps), depth=1)
                terms = factors and columns.of(tuple(step.term for step in steps), depth=1)
                if terms is None:
                    continue
                states = columns.states(first, factors, terms, reverse=reverse)
                if takes_too_much(states) or any(op.values[0].grad != states.grad for op in ops):
                    return
            remark(ops[0], f"{len(chain)} steps become a linear scan")
            self._scans.add(states.ssa)
            if first.grad == states.grad:
                self._firsts[first.ssa] = Slice(states.ssa, 0, len(ops) if reverse else 0)
            return _replace_by_slices(
                states, dict(enumerate(ops[::-1]) if reverse else enumerate(ops, 1))
            )

    def _stacks(self) -> Iterator[Op]:
        stacks = (op for op in functions.ops_of(self._block) if op.operator is _STACK)
        return (op for op in stacks if len(op.operands) >= MIN_STEPS and not is_marked(op))

    def _batch_stack(self, op: Op) -> None:
        """The first or the last step may be unlike the others."""
        (parts, dim), (out,) = op.arguments, op.values
        if (
            not isinstance(dim, int)
            or not has_sizes(op)
            or any(part.dtype != out.dtype for part in parts)
        ):
            return
        dim %= out.ndim
        for start, stop in ((0, len(parts)), (0, len(parts) - 1), (1, len(parts))):
            columns = Columns(stop - start, op, self._histories, self._firsts)
            with Builder.before(op):
                whole = columns.of(tuple(x.ssa for x in parts[start:stop]), is_only_reader=True)
                reads_a_scan = columns.sources & self._scans and not columns.has_stacked
                if whole is None or whole not in columns.batch:
                    continue
                if not (columns.matmuls or reads_a_scan):
                    continue
                before, after = (
                    [aten("unsqueeze")(x, dim) for x in xs] for xs in (parts[:start], parts[stop:])
                )
                whole = permuted(whole, [*range(1, dim + 1), 0, *range(dim + 1, out.ndim)])
                # In memory of its own, as a stack is: the caller may overwrite it.
                if before or after:
                    new = aten("cat").emit([[*before, whole, *after], dim], [out.type])
                else:
                    new = aten("clone").emit([whole, torch.contiguous_format], [out.type])
            remark(op, f"what {stop - start} steps give to it is computed at once")
            return functions.replace_op(op, new.results)


def _adds_a_product(op: Op) -> bool:
    if op.operator is _ADD:
        return any(isinstance(x.owner, _MUL.op_class) for x in op.operands)
    return op.operator is _ADDCMUL


def _replace_by_slices(whole: Value, ops: dict[int, Op]) -> None:
    for index, op in ops.items():
        with Builder.before(op):
            part = aten("select.int").emit([whole, 0, index], op.result_types)
        op.results[0].replace_all_uses_with(part.results[0])
