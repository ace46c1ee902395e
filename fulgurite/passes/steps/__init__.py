"""Takes out of a loop over time steps what need not run step by step."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.dialects import prim
from fulgurite.ir import functions
from fulgurite.passes.steps.filling import stack_filled_tensors
from fulgurite.passes.steps.readouts import write_out_readouts
from fulgurite.passes.steps.regions import rewrite_regions
from fulgurite.passes.steps.unrolled import Unrolled


@dataclass(frozen=True)
class BatchSteps(ModulePass):
    """Do for all steps of a loop at once what does not depend on its carry, or only linearly.

    A shared layer that each step applies to its slice of a tensor, or to what is then stacked,
    becomes one matmul. `h = a[t] * h + b[t]` becomes `prim.linear_scan`: in a loop or a
    `torch.scan` if `target` runs that in order, and in a `torch.associative_scan` for any target.
    Run it before `autodiff`.
    """

    name = "batch-steps"

    target: str = "auto"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.functions(op):
            if func.sym_name.data == "main":
                stack_filled_tensors(block := func.body.block)
                rewrite_regions(block, self.target)
                Unrolled(block, self.target).run()
                if scans := [x for x in functions.body(func) if x.operator is prim.linear_scan]:
                    for scan in scans:
                        write_out_readouts(scan)
                    functions.erase_dead_ops(block)
