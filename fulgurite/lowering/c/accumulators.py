"""A reduction held in a local variable, in the form that `omp simd` can vectorize."""

import attrs
import torch

from fulgurite.dialects.loop import COMBINERS
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.lowering.c import expressions
from fulgurite.lowering.loops.emitter import identity

_KEY_DTYPES = {torch.float32: torch.int32, torch.float64: torch.int64}
_CLAUSES = {"sum": "+", "amax": "max", "amin": "min"}


@attrs.frozen
class Accumulator:
    name: str
    reduction: str
    dtype: torch.dtype

    @property
    def _running_dtype(self) -> torch.dtype:
        """The extremum of floats is found among their integer sort keys."""
        return self.dtype if self.reduction == "sum" else _KEY_DTYPES.get(self.dtype, self.dtype)

    @property
    def declaration(self) -> str:
        start = expressions.constant(identity(self.reduction, self._running_dtype))
        return f"{expressions.TYPES[self._running_dtype]} {self.name} = {start};"

    @property
    def clause(self) -> str:
        return f"reduction({_CLAUSES[self.reduction]}:{self.name})"

    @property
    def value(self) -> str:
        is_key = self._running_dtype != self.dtype
        return f"{ENUM_NAMES[self.dtype]}_of_key({self.name})" if is_key else self.name

    def add(self, term: str) -> str:
        running = self._running_dtype
        if running != self.dtype:
            opposite = "amin" if self.reduction == "amax" else "amax"
            winner = expressions.constant(identity(opposite, running))
            term = f"key_of_{ENUM_NAMES[self.dtype]}({term}, {winner})"
        combined = expressions.apply(COMBINERS[self.reduction], running, self.name, "term")
        return f"{{ const {expressions.TYPES[running]} term = {term}; {self.name} = {combined}; }}"
