"""Finds the layers of a model, and the iterations of a loop, so that they are compiled once."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from fulgurite.dialects.torch.library import is_costly
from fulgurite.ir import functions
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.autodiff.inner import has_inner_gradients, reached_outputs
from fulgurite.passes.autodiff.steps import step_gradients
from fulgurite.passes.cse import merge_equal_ops
from fulgurite.passes.inlining import nested_op
from fulgurite.passes.repeats.periods import stretches
from fulgurite.passes.repeats.sharing import SharedBody
from fulgurite.passes.repeats.steps import Steps


@dataclass(frozen=True)
class OutlineRepeats(ModulePass):
    """Make one function of each stretch of @main that comes at least `times` times.

    Such are equal layers, and the iterations of a Python loop. Later passes work on the function
    once, and host code calls it. A stretch ends where it parts no kernel, as after a matmul, so it
    may reach from the middle of one layer to the middle of the next. Run it before `autodiff`.
    """

    name = "outline-repeats"

    times: int = 5

    def __post_init__(self) -> None:
        if self.times < 3:
            raise ValueError(f"outline-repeats needs times of at least 3, got {self.times}")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.functions(op):
            if func.sym_name.data == "main" and self._may_repeat(op, func):
                self._outline(op, func)

    def _may_repeat(self, module: ModuleOp, main: FuncOp) -> bool:
        ops = (op for op in functions.body(main) if is_costly(op.operator))
        counts = Counter((op.operator, *op.operand_types) for op in ops)
        has_enough = max(counts.values(), default=0) >= self.times
        is_flat = has_enough and not nested_op(module)
        return is_flat and not has_inner_gradients(module, step_gradients(main))

    def _outline(self, module: ModuleOp, main: FuncOp) -> None:
        # What each layer computes alike, such as a mask, then stands before the others.
        merge_equal_ops(block := main.body.block)
        bodies = self._bodies(module, main)
        if (first := next(bodies, None)) is None:
            return
        if first.repeats_work:  # It has grad, as a mask does that holds a learned bias.
            merge_equal_ops(block, reached_outputs(block))
        for body in self._bodies(module, main) if first.repeats_work else chain([first], bodies):
            if not body.repeats_work:
                body.call_from(module)
        functions.erase_dead_ops(block)

    def _bodies(self, module: ModuleOp, main: FuncOp) -> Iterator[SharedBody]:
        """Each is made only when it is asked for, so that it sees the calls of earlier ones."""
        steps = Steps(main)
        equal: defaultdict[Hashable, list[Sequence[Op]]] = defaultdict(list)
        for stretch in stretches(steps, self.times, ShapeEnv(module)):
            equal[steps.signature(stretch)].append(stretch)
        return (SharedBody(steps, group) for group in equal.values() if len(group) >= self.times)
