"""What an autograd node stands for, as a function that can be transformed."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite.dialects import fusion
from fulgurite.ir import functions
from fulgurite.ir.op import Op
from fulgurite.passes.autodiff.reference import alone, node_module
from fulgurite.pipelines.derivable import Derivable, Origin, compiling
from fulgurite.runtime.artifact import Listener
from fulgurite.runtime.transforms import Split, Symbols


class NodeFunction:
    """A `runtime.replay.NodeFunction`, for a `torch.attach` of the module."""

    def __init__(self, node: Op, module: ModuleOp, listener: Listener) -> None:
        with compiling():
            part = node_module(node, module)
        self.function = Derivable(part, _origin(module, listener))

    def residuals(self, symbols: Symbols, split: Split) -> Derivable | str:
        forward = split.forward
        assert isinstance(forward, Derivable)

        def make(module: ModuleOp) -> Derivable:
            main = functions.lookup(module, "main")
            values = (*main.args, *functions.returned(main))
            functions.set_returned(main, [values[index] for index in split.residuals])
            functions.erase_dead_ops(main.body.block)
            return forward.like(module, {})

        return forward.derived("residuals", symbols, make)


def joint_function(vjp: FuncOp, module: ModuleOp, listener: Listener) -> Derivable:
    return Derivable(alone(vjp.clone(), module), _origin(module, listener))


def _origin(module: ModuleOp, listener: Listener) -> Origin:
    names = {kernel.target for kernel in fusion.kernels(module)}
    return Origin(str(names.pop()) if len(names) == 1 else "auto", listener)
