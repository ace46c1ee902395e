"""Why an op runs outside of generated kernels."""

from collections.abc import Hashable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import STORED
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.dialects.torch.library import is_custom, is_library_call
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import ScalarType, TensorType, has_grad
from fulgurite.passes import Decompose, Fuse
from fulgurite.passes.fusion.grouping import is_free
from fulgurite.pipelines import run_pipeline

BY_DESIGN = "it is a library call by design"


class Reasons:
    """Asks about the ops of one module, which `passes` made. It leaves the module as it is."""

    def __init__(self, module: ModuleOp, passes: Sequence[ModulePass]) -> None:
        self._module, self._shape_env = module, ShapeEnv(module)
        self._decompose = next((p for p in reversed(passes) if isinstance(p, Decompose)), None)
        self._fuses = any(isinstance(each, Fuse) for each in passes)
        self._tried: dict[Hashable, str] = {}

    def __call__(self, op: Op) -> str:
        if is_library_call(op):
            return BY_DESIGN
        return self._of_prim(op) if prim.kind_of(op) else self._of_aten(op)

    def _of_prim(self, op: Op) -> str:
        if not self._fuses:
            return "the pipeline has no fuse pass"
        if any(type.grad for type in _tensor_types(op)):
            return "a kernel has no gradient: run autodiff before fuse"
        if any(map(self._is_empty, _tensor_types(op))):
            return "it works on an empty tensor"
        if is_free(op):
            return "it only fills a tensor that is needed in memory"
        return "a pass made it after fuse had run"

    def _of_aten(self, op: Op) -> str:
        if op.name not in DECOMPOSITIONS:
            kind = "custom op" if is_custom(op) else "op"
            return f"there is no decomposition for this {kind}"
        if self._decompose is None:
            return "the pipeline has no decompose pass"
        rule, tensors = DECOMPOSITIONS[op.name], _tensor_types(op)
        dtypes = [t.dtype for t in tensors if t.dtype not in STORED]
        dtypes += (
            t.dtype for t in op.operand_types if isinstance(t, ScalarType) and t.dtype.is_complex
        )
        if dtypes:
            return f"kernels do not compute with {dtypes[0]}"
        if len(devices := sorted({str(type.device) for type in tensors})) > 1:
            return f"it mixes devices: {' and '.join(devices)}"
        if any(self._is_empty(t) and not (rule.takes_empty and 0 in t.shape) for t in tensors):
            return "it works on an empty tensor"
        if any(map(has_grad, op.result_types)) and not rule.exact_gradient:
            return "its decomposition would change its gradient: run autodiff before decompose"
        wanted = self._decompose.target
        target = targets.choose(wanted, tensors[0].device) if wanted and tensors else None
        if isinstance(target, str):
            return f"there is no target for {tensors[0].device.type}: {target}"
        stated = (source and source.properties["args"] for source in map(_stating, op.operands))
        key = op.name, op.properties["args"], *op.operand_types, *stated
        if key not in self._tried:
            self._tried[key] = self._try_rule(op, target)
        return self._tried[key]

    def _try_rule(self, op: Op, target: targets.Target | None) -> str:
        """Only running a rule shows whether it declines, and which ops the target would get."""
        module, block = self._isolate(op)
        run_pipeline(module, Decompose())
        made = functions.ops_of(block)
        if any(each.name == op.name for each in made):
            return "its decomposition leaves these arguments to ATen"
        if target is not None:
            refusals = map(target.refusal, filter(prim.kind_of, made))
            if refusal := next(filter(None, refusals), None):
                return f"the {target.name} target refuses it: {refusal}"
        return "it could not be decomposed when decompose ran, or a later pass made it"

    def _isolate(self, op: Op) -> tuple[ModuleOp, Block]:
        module, block = ModuleOp([], dict(self._module.attributes)), Block()
        mapping: dict[SSAValue, SSAValue] = {}
        for operand in dict.fromkeys(op.operands):
            if source := _stating(operand):
                block.add_op(source.clone(mapping))
            else:
                mapping[operand] = block.insert_arg(operand.type, len(block.args))
        block.add_op(copy := op.clone(mapping))
        # A rule may leave out a result that nothing reads.
        pairs = zip(copy.results, op.results, strict=True)
        block.add_op(ReturnOp(*(new for new, old in pairs if old.first_use is not None)))
        functions.add_function(module, "isolated", block)
        return module, block

    def _is_empty(self, type: TensorType) -> bool:
        # `ShapeEnv.is_empty` would add assumptions to the module.
        return self._shape_env.hint(type.numel) == 0


def _tensor_types(op: Op) -> list[TensorType]:
    return [type for type in (*op.operand_types, *op.result_types) if isinstance(type, TensorType)]


def _stating(value: SSAValue) -> Op | None:
    """The op that states a scalar as a constant or a size, which a rule can then see."""
    op = producer(value)
    return op if op and isinstance(value.type, ScalarType) and not op.operands else None
