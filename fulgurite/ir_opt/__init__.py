"""The `ir-opt` command: read a module, run passes on it, and print the result."""

import atexit
import gc
import sys
from collections.abc import Sequence

from fulgurite.ir_opt.options import parse_options
from fulgurite.runtime.garbage import collecting_rarely, without_collection
from fulgurite.runtime.stack import with_deep_stack


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_options(argv)
    # Imported late, so that `--help` does not wait for torch.
    is_first = "torch" not in sys.modules
    with without_collection():
        from fulgurite.torch_internals.deferring import defer_dynamo

        if is_first and not options.load:  # A file of the user's may trace.
            defer_dynamo()
        from fulgurite.ir_opt.driver import run

        if is_first:  # Looking for garbage among all that was imported takes half a second.
            gc.freeze()
            # Triton would print a list of its objects that were never freed.
            atexit.register(lambda: "triton" in sys.modules and gc.unfreeze())
    with collecting_rarely():
        return with_deep_stack(lambda: run(options))
