"""Every private PyTorch name that Fulgurite uses, so that a new release breaks in one place.

Those that steer Dynamo are in `dynamo`.
"""

from fulgurite.torch_internals import version
from fulgurite.torch_internals.checkpoints import (
    checkpoint_contexts,
    checkpoint_policy,
    is_selective,
)
from fulgurite.torch_internals.dispatcher import fast_call, schema
from fulgurite.torch_internals.distributed import wait_for
from fulgurite.torch_internals.indexing import with_positions_selected
from fulgurite.torch_internals.modes import (
    ENTER_AUTOCAST,
    ENTER_INFERENCE_MODE,
    EXIT_AUTOCAST,
    EXIT_INFERENCE_MODE,
    GET_DATA,
    SET_GRAD_ENABLED,
    any_autocast_enabled,
    apart_from_the_caller,
    autograd_available,
    backward_keeps_graph,
    dispatch_modes_active,
    has_global_module_hooks,
    in_transform,
    is_profiling,
    modes_restored,
    on_real_tensors,
    openmp_functions,
    profiled_as,
    watching_saved_tensors,
    without_autocast,
)
from fulgurite.torch_internals.modules import calls_redirected, written_forward
from fulgurite.torch_internals.rewrites import with_eagers_kernels
from fulgurite.torch_internals.symbols import NEEDS_REAL_DATA, expression_of, hint_of, new_symbol
from fulgurite.torch_internals.tensors import (
    copy_each,
    empty_on_cpu,
    has_plain_storage,
    has_python_backward,
    holders,
    plain_apply,
    shares_storage,
    tensor_on,
    version_of,
    view_base,
)
from fulgurite.torch_internals.tracing import (
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    ShapeEnv,
    TorchDispatchMode,
    enable_python_dispatcher,
    without_dispatch_modes,
)

__all__ = [
    "ENTER_AUTOCAST",
    "ENTER_INFERENCE_MODE",
    "EXIT_AUTOCAST",
    "EXIT_INFERENCE_MODE",
    "GET_DATA",
    "NEEDS_REAL_DATA",
    "SET_GRAD_ENABLED",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "ShapeEnv",
    "TorchDispatchMode",
    "any_autocast_enabled",
    "apart_from_the_caller",
    "autograd_available",
    "backward_keeps_graph",
    "calls_redirected",
    "checkpoint_contexts",
    "checkpoint_policy",
    "copy_each",
    "dispatch_modes_active",
    "empty_on_cpu",
    "enable_python_dispatcher",
    "expression_of",
    "fast_call",
    "has_global_module_hooks",
    "has_plain_storage",
    "has_python_backward",
    "hint_of",
    "holders",
    "in_transform",
    "is_profiling",
    "is_selective",
    "modes_restored",
    "new_symbol",
    "on_real_tensors",
    "openmp_functions",
    "plain_apply",
    "profiled_as",
    "schema",
    "shares_storage",
    "tensor_on",
    "version",
    "version_of",
    "view_base",
    "wait_for",
    "watching_saved_tensors",
    "with_eagers_kernels",
    "with_positions_selected",
    "without_autocast",
    "without_dispatch_modes",
    "written_forward",
]  # fmt: skip
