"""What an autograd node stands for, as a function that can be transformed."""

from typing import Any

import torch.nn.functional as F
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fulgurite.capture.emitting import emit
from fulgurite.dialects import fusion
from fulgurite.dialects.torch.head_loss import linear_cross_entropy
from fulgurite.ir import functions
from fulgurite.ir.op import Op
from fulgurite.ir.rewrite import apply_patterns
from fulgurite.passes.autodiff.reference import alone, node_module
from fulgurite.pipelines.derivable import Derivable, Origin, compiling
from fulgurite.runtime.artifact import Listener
from fulgurite.runtime.transforms import Split, Symbols


class NodeFunction:
    """A `runtime.replay.NodeFunction`, for a `torch.attach` of the module."""

    def __init__(self, node: Op, module: ModuleOp, listener: Listener) -> None:
        with compiling():
            apply_patterns(part := node_module(node, module), {linear_cross_entropy: [_whole_loss]})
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


def _whole_loss(op: Op, *arguments: Any) -> Any:
    x, weight, bias, target, reduction, ignored = arguments[:6]
    options = {"reduction": ("none", "mean", "sum")[reduction], "ignore_index": ignored}
    logits = emit(lambda *layer: F.linear(*layer).to(op.values[0].dtype), x, weight, bias)
    return emit(F.cross_entropy, logits, target, **options), *[None] * len(op.results[1:])


def joint_function(vjp: FuncOp, module: ModuleOp, listener: Listener) -> Derivable:
    return Derivable(alone(vjp.clone(), module), _origin(module, listener))


def _origin(module: ModuleOp, listener: Listener) -> Origin:
    names = {kernel.target for kernel in fusion.kernels(module)}
    return Origin(str(names.pop()) if len(names) == 1 else "auto", listener)
