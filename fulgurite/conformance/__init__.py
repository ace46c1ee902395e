"""The cases that a target has to pass: `python -m fulgurite.conformance NAME` runs them."""

import functools
import itertools
from collections.abc import Callable

from fulgurite.conformance.cases import Case, Input, case
from fulgurite.conformance.checks import Skipped, check_case, check_failure, check_program
from fulgurite.conformance.edges import EDGES, FAILURES
from fulgurite.conformance.generated import generated_case
from fulgurite.conformance.ops import OPS
from fulgurite.conformance.programs import PROGRAMS, VARIANTS
from fulgurite.conformance.scans import SCANS
from fulgurite.conformance.scatters import SCATTERS
from fulgurite.conformance.structures import STRUCTURES
from fulgurite.conformance.tilings import TILINGS
from fulgurite.targets import Target

__all__ = ["CASES", "CHECKS", "Case", "Input", "Skipped", "case", "check_case"]

CASES: dict[str, Case] = {
    **OPS,
    **STRUCTURES,
    **EDGES,
    **TILINGS,
    **SCATTERS,
    **SCANS,
    **{f"generated-{seed}": generated_case(seed) for seed in range(12)},
}
# Each takes a target and a device. It raises `Skipped` if the target takes no part of it.
CHECKS: dict[str, Callable[[Target, str], None]] = {
    **{name: functools.partial(check_case, each) for name, each in CASES.items()},
    **{name: functools.partial(check_failure, each) for name, each in FAILURES.items()},
    **{
        f"program-{name}-{variant}": functools.partial(
            check_program, PROGRAMS[name], *VARIANTS[variant]
        )
        for name, variant in itertools.product(PROGRAMS, VARIANTS)
    },
}
