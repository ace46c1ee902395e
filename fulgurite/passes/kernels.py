"""The steps of `lower` after `outline-kernels`, each of which can be run by its name."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.dialects import fusion
from fulgurite.ir.errors import PassFailed
from fulgurite.ir.op import location_of
from fulgurite.ir.remarks import remark


@dataclass(frozen=True)
class KernelStep(ModulePass):
    """Runs on each kernel the pass of its target that has this one's name."""

    requires = ("decompose", "fuse", "outline-kernels")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in fusion.kernels(op):
            remaining = targets.remaining_passes(kernel)
            if self.name not in (names := [step.name for step in remaining]):
                remark(kernel.op, f"the {kernel.target} target has no such pass left to run")
                continue
            *earlier, own = remaining[: names.index(self.name) + 1]
            if missing := " and ".join(f"'{step.name}'" for step in earlier if step.required):
                message = f"run {missing} first: the {kernel.target} target needs that"
                raise PassFailed(message, location_of(kernel.op))
            targets.run_passes(kernel, [own])


class ConvertToLoops(KernelStep):
    """For C and Triton: choose what is stored and which loops fuse, and write `loop` nests."""

    name = "convert-to-loops"


class ConvertToNvFuser(KernelStep):
    """Cut each kernel of nvFuser into definitions, with an op for each call that builds one."""

    name = "convert-to-nvfuser"


class Distribute(KernelStep):
    """Make each `loop.nest` a `loop.spawn`: of CPU threads, or of GPU programs on tiles."""

    name = "distribute"


class SplitReductions(KernelStep):
    """Give each thread or program a partial result of a `loop.accumulate`, and combine those.

    For C, also share each `loop.scatter` among the threads in a way that needs no atomics.
    """

    name = "split-reductions"


class Tile(KernelStep):
    """For C, cut transposing loops into squares. For Triton, choose tiles, programs and warps."""

    name = "tile"


class Prefetch(KernelStep):
    """For C: while a loop works on a row that is in cache, fetch the next row."""

    name = "prefetch"


class Hoist(KernelStep):
    """For C: move each op out of the loops that it does not depend on."""

    name = "hoist"


class LoopCSE(KernelStep):
    """For Triton: merge equal ops, and replace a load by the value that is still in registers."""

    name = "loop-cse"


class LoopDCE(KernelStep):
    """For Triton: erase stores to temporaries that nothing loads, and ops that go unused."""

    name = "loop-dce"


class InsertBarriers(KernelStep):
    """For Triton: make a program's threads wait before they load what others have stored."""

    name = "insert-barriers"
