"""The ops of the `torch` dialect that hold a part of the program as a region."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block

from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Effect, Op, Parameter
from fulgurite.ir.op_verifier import require_types, verifier
from fulgurite.ir.operator import Operator, operator
from fulgurite.ir.value import Value

# A call of `torch.utils.checkpoint`. Its block takes the operands and yields the results. Backward
# runs its ops again, so that forward saves nothing of them but those marked `torch.kept`.
checkpoint = Operator("torch.checkpoint", (Parameter("inputs"),), None, variadic=True, regions=1)

# In a joint function, the backward of one autograd node. Its block takes cotangents and yields
# gradients, and uses the values of forward directly. Partitioning makes a function of it.
pullback = Operator("torch.pullback", (), None, effect=Effect.OBSERVABLE, regions=1, isolated=False)


@operator("torch.yield", variadic=True, is_terminator=True)
def yield_(*values: Value) -> Sequence[Attribute]:
    """Ends a region of an op of the `torch` dialect."""
    return ()


def require_yield(op: Op, block: Block) -> None:
    if not isinstance(last := block.last_op, Op) or last.operator is not yield_:
        raise InvalidIR(f"{op.name} must end in torch.yield")


@verifier(pullback)
def _(op: Op, module: ModuleOp) -> None:
    require_yield(op, op.regions[0].block)


@verifier(checkpoint)
def _(op: Op, module: ModuleOp) -> None:
    require_yield(op, block := op.regions[0].block)
    assert block.last_op is not None
    owner = "the block of torch.checkpoint"
    require_types(f"{owner} takes", block.arg_types, op.operand_types)
    require_types(f"{owner} yields", block.last_op.operand_types, op.result_types)
