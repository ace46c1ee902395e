"""What an autograd node stands for, as a function that can be transformed."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from fulgurite.dialects import fusion
from fulgurite.ir import functions
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.nodes import copy_block
from fulgurite.ir.op import Effect, Op, module_of
from fulgurite.ir.types import without_grad
from fulgurite.passes.autodiff.recovery import STAND_IN
from fulgurite.passes.autodiff.reference import alone, node_module
from fulgurite.passes.autodiff.slicing import extract, move_into
from fulgurite.pipelines.derivable import Derivable, Origin, without_gradients
from fulgurite.runtime.artifact import Listener
from fulgurite.runtime.transforms import Split, Symbols


class NodeFunction:
    """A `runtime.replay.NodeFunction`, for a `torch.attach` of the module."""

    def __init__(self, node: Op, module: ModuleOp, listener: Listener) -> None:
        self._node = node
        self.function = Derivable(node_module(node, module), _origin(module, listener))

    def recovery(self, symbols: Symbols, split: Split) -> Derivable | str:
        forward = split.forward
        assert isinstance(forward, Derivable)

        def make(module: ModuleOp) -> Derivable:
            main = functions.lookup(module, "main")
            values, results = (*main.args, *functions.returned(main)), functions.returned(main)
            wanted = [values[index] for index in split.residuals]
            first, positions = len(self._node.results), self._node.argument("residuals")
            functions.set_returned(main, [*wanted, *results[first:][: len(positions or ())]])
            main = without_gradients(module)
            if positions is not None:
                functions.replace_main(module, self._from_saved(main, len(wanted)))
            return forward.like(module, {})

        return forward.derived("recovery", symbols, make)

    def _from_saved(self, main: FuncOp, count: int) -> Block:
        """@main returns what is wanted, and after the first `count` the node's own residuals."""
        returned = functions.returned(main)
        block = Block(arg_types=[without_grad(x.ssa.type) for x in self._node.argument("saved")])
        residuals: Sequence[SSAValue] = block.args
        if (name := self._node.argument("recovery")) is not None:
            body = copy_block(functions.lookup(module_of(self._node), name.name).body.block)
            residuals = move_into(block, body, block.args)
        known = dict(zip(returned[count:], residuals, strict=True))
        part, taken = extract(main.body.block, returned[:count], known.__contains__)
        for x, arg in zip(taken, part.args, strict=True):
            is_stand_in = x in known and STAND_IN in getattr(known[x].owner, "attributes", ())
            if x not in known or (is_stand_in and any(map(_computes, functions.users(arg)))):
                raise Unsupported(f"its second derivative reads a {x.type} that is not saved")
        if any(op.effect is not Effect.NONE for op in functions.ops_of(part)):
            raise Unsupported("its second derivative would repeat a random op")
        block.add_op(ReturnOp(*move_into(block, part, [known[x] for x in taken])))
        functions.erase_dead_ops(block)
        return block


def _computes(op: Operation) -> bool:
    return not isinstance(op, ReturnOp)


def joint_function(vjp: FuncOp, module: ModuleOp, listener: Listener) -> Derivable:
    return Derivable(alone(vjp.clone(), module), _origin(module, listener))


def _origin(module: ModuleOp, listener: Listener) -> Origin:
    names = {kernel.target for kernel in fusion.kernels(module)}
    return Origin(str(names.pop()) if len(names) == 1 else "auto", listener)
