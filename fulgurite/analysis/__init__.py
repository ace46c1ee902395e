"""Questions about a module at any stage: what it costs, what shares memory, and for how long.

None of them changes the module. Passes and `explain()` ask through these same functions.
"""

from fulgurite.analysis.aliasing import may_alias, memory_of
from fulgurite.analysis.costs import Cost, Work, cost_by_module, cost_of, work_in
from fulgurite.analysis.flops import matmul_flops
from fulgurite.analysis.liveness import Liveness, LiveRange, liveness_of, saved_values

__all__ = [
    "Cost", "LiveRange", "Liveness", "Work", "cost_by_module", "cost_of", "liveness_of",
    "matmul_flops", "may_alias", "memory_of", "saved_values", "work_in",
]  # fmt: skip
