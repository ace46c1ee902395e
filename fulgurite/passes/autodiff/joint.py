"""The joint function: forward's ops, and then a `torch.pullback` for each autograd node."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue

from fulgurite.dialects.torch import control
from fulgurite.dialects.torch.outlining import isolate
from fulgurite.ir import functions
from fulgurite.ir.op import module_of


class Parts(NamedTuple):
    """The blocks of the functions into which a joint function falls."""

    # It returns the joint function's results, and then what only backward needs.
    forward: Block
    backwards: Sequence[Block]
    # For each backward, the positions among forward's results of its first arguments.
    saved: Sequence[Sequence[int]]


@attrs.frozen
class Joint:
    func: FuncOp
    pullbacks: Sequence[Block]

    @classmethod
    def of(cls, module: ModuleOp, forward: Block, pullbacks: Sequence[Block]) -> Self:
        """Add it to the module. Each of `pullbacks` may use any value of `forward`."""
        for block in pullbacks:
            op = control.pullback.create([], ())
            op.add_region(Region(block))
            forward.insert_op_before(op, functions.terminator(forward))
        return cls(functions.add_function(module, "joint", forward), pullbacks)

    @property
    def forward(self) -> Block:
        return self.func.body.block

    @property
    def blocks(self) -> list[Block]:
        return [self.forward, *self.pullbacks]

    @property
    def end_of_forward(self) -> Operation:
        first = self.pullbacks[0].parent_op() if self.pullbacks else None
        return first or functions.terminator(self.forward)

    def partition(self, also: Mapping[Block, Sequence[SSAValue]] | None = None) -> Parts:
        """Take it apart. Forward saves what a pullback uses of it, and what `also` lists."""
        saved: list[list[SSAValue]] = []
        for block in self.pullbacks:
            functions.erase_dead_ops(block)
            _end_in_return(block, functions.terminator(block).operands)
            saved.append(isolate(block, (also or {}).get(block, ())))
            op = block.parent_op()
            assert op is not None
            op.regions[0].detach_block(block)
            self.forward.erase_op(op)
        results = list(functions.returned(self.func))
        shown = set(results)
        results += dict.fromkeys(x for xs in saved for x in xs if x not in shown)
        forward = self.func.body.detach_block(0)
        module_of(self.func).body.block.erase_op(self.func)
        _end_in_return(forward, results)
        functions.erase_dead_ops(forward)
        positions = {value: index for index, value in enumerate(results)}
        return Parts(forward, self.pullbacks, [[positions[x] for x in xs] for xs in saved])


def _end_in_return(block: Block, values: Sequence[SSAValue]) -> None:
    end = ReturnOp(*values)
    block.erase_op(functions.terminator(block))
    block.add_op(end)
