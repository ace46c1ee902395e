"""Defines the Python function by which a target launches one kernel."""

from collections.abc import Iterable, Mapping
from typing import Any

from fulgurite.ir import sizes


def define_launcher(
    name: str,
    parameters: Iterable[str],
    symbols: Iterable[str],
    body: Iterable[str],
    scope: Mapping[str, Any],
) -> Any:
    """`run(symbols, *parameters)`. Its body sees `scope`, and a variable for each of `symbols`."""
    head = f"def run({', '.join(('symbols', *parameters))}):"
    unpacked = [f"{symbol} = symbols[{symbol!r}]" for symbol in sorted(symbols)]
    source = "\n    ".join((head, *unpacked, *body))
    namespace = {**sizes.NAMESPACE, **scope}
    exec(compile(source, f"<fulgurite {name}>", "exec"), namespace)
    return namespace["run"]
