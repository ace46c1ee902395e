"""What the conversion to loops has to know about a target."""

import attrs

from fulgurite.lowering.loops.loop_fusion import LoopFusion


@attrs.frozen
class TargetDescription:
    """The defaults suit a CPU. Costs are in simple instructions for each element."""

    loop_fusion: type[LoopFusion] = LoopFusion
    # From this cost on, loading a value beats computing it in two loops.
    stored_if_shared: int = 10
    # From this cost on, loading a value beats computing it for each element it is broadcast to.
    stored_if_repeated: int = 1
    # On a CPU, loops are nested to save divisions and cut to save tests, sums are in double
    # precision, and a zero divisor is an error. On a GPU, a nest has two levels, for tiling.
    is_gpu: bool = False


CPU = TargetDescription()
