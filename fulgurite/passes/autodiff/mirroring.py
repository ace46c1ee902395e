"""Makes a pass that changes values after `autodiff` hold under `create_graph=True` too.

The gradient's value then always comes from the rewritten backward. Its history comes from a joint
function of each node, on which the pass runs as well. Where that function could not show the pass
the same ops, the node gets none, and differentiating its gradient raises.
"""

from collections.abc import Callable, Iterable
from typing import Any

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.dialects.func import FuncOp

from fulgurite.dialects.text import format_module
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.outlining import erase_unused_functions
from fulgurite.ir import foreign, functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Diagnostic, Unsupported
from fulgurite.ir.literals import FunctionRef
from fulgurite.ir.op import Op
from fulgurite.ir.remarks import remark
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.verifier import verify
from fulgurite.passes.autodiff.partition import Partitioned
from fulgurite.passes.autodiff.reference import node_function
from fulgurite.passes.autodiff.vjp import vjp


def apply_to_both(apply: Callable[[ModuleOp], None], module: ModuleOp) -> None:
    """Apply a pass to the module, and if it changes that, to the functions of second order."""
    if not _nodes(module):
        return apply(module)
    before = module.clone()
    touched = _names_touched(apply, module)
    if format_module(module) == format_module(before):
        return
    mirror = _mirror(before, apply, touched)
    is_mirrored = isinstance(mirror, ModuleOp) and len(_nodes(module)) == len(_nodes(before))
    for index, node in enumerate(_nodes(module)):
        name = None
        if isinstance(mirror, ModuleOp) and is_mirrored:
            block = functions.lookup(mirror, f"node{index}").body.detach_block(0)
            joint = functions.add_function(module, "reference_vjp", block, reference=True)
            name = FunctionRef(joint.sym_name.data)
        elif index == 0:
            remark(node, f"gradients cannot be differentiated again: {mirror}")
        _set(node, vjp=name, residuals=None, recovery=None)
    for tape in [op for op in functions.bodies(module) if op.operator is autograd.tape]:
        _set(tape, outdated=True)
    if isinstance(mirror, ModuleOp):
        for condition in ShapeEnv(mirror).assumptions:  # Formulas may have added some.
            ShapeEnv(module).assume(condition)
    erase_unused_functions(module)


def _names_touched(apply: Callable[[ModuleOp], None], module: ModuleOp) -> set[str]:
    """Apply the pass, and name the ops that it has erased, changed or put something in place of."""
    ops = [op for func in functions.functions(module) for op in functions.walk(func.body.block)]
    states = {op: (tuple(op.operands), dict(op.properties)) for op in ops}
    apply(module)
    foreign.unwrap_all(module)
    touched: set[str] = set()
    for op, (operands, properties) in states.items():
        if op.parent is None or op.properties != properties:
            touched.add(op.name)
        else:
            touched |= {getattr(x.owner, "name", "") for x in operands if x not in op.operands}
    return touched


def _mirror(
    module: ModuleOp, apply: Callable[[ModuleOp], None], touched: set[str]
) -> ModuleOp | str:
    """A module with a rewritten joint function for each node, or why there can be none."""
    foreign.wrap_all(module)
    try:
        joints = [_joint_of(node, module) for node in _nodes(module)]
    except (Diagnostic, Unsupported) as error:
        return str(error)
    compiled, mirrored = _names_behind_gradients(module), _names_in(joints)
    if unseen := touched & (compiled - mirrored):
        return f"it changes {min(unseen)}, which arises in decompose or has no derivative"
    for index, joint in enumerate(joints):
        joint.detach()
        joint.sym_name = StringAttr(f"node{index}")
        del joint.attributes[functions.REFERENCE]
    mirror = ModuleOp(joints, dict(module.attributes))
    foreign.unwrap_all(mirror)
    text = format_module(mirror)
    try:
        extra = _names_touched(apply, mirror) & (mirrored - compiled)
        verify(mirror, thorough=True)
    except Exception as error:  # noqa: BLE001  It may look for @backward, and raise anything.
        return f"the pass fails on a joint function with {type(error).__name__}: {error}"
    if extra:
        return f"it would also change {min(extra)}, which only second derivatives use"
    is_missed = touched & compiled and format_module(mirror) == text
    return "the pass changes no joint function" if is_missed else mirror


def _joint_of(node: Op, module: ModuleOp) -> FuncOp:
    if (name := node.argument("vjp")) is not None:
        return functions.lookup(module, name.name)
    if node.argument("tape").ssa.owner.argument("outdated"):
        raise Unsupported("an earlier pass has changed forward or backward")
    func, results = node_function(node, module), len(node.results)
    functions.set_returned(func, functions.returned(func)[:results])
    joint = vjp(module, func, range(len(func.args))[-len(node.argument("inputs")) :])
    joint.attributes[functions.REFERENCE] = UnitAttr()
    return joint


def _nodes(module: ModuleOp) -> list[Op]:
    nodes = (op for op in functions.bodies(module) if op.operator is autograd.attach)
    return [node for node in nodes if node.argument("tape") and node.argument("inputs")]


def _names_in(funcs: Iterable[FuncOp]) -> set[str]:
    return {op.name for func in funcs for op in functions.body(func)}


def _names_behind_gradients(module: ModuleOp) -> set[str]:
    """The ops of backward, and those of forward that it depends on. It changes the module."""
    if (partitioned := Partitioned.of(module)) is None:
        return _names_in(functions.functions(module))
    saved = [value for backward in partitioned.nodes for value in partitioned.saved_for(backward)]
    functions.set_returned(partitioned.forward, saved)
    functions.erase_dead_ops(partitioned.forward.body.block)
    return _names_in((partitioned.forward, *partitioned.nodes))


def _set(op: Op, **changes: Any) -> None:
    arguments = op.arguments
    for name, value in changes.items():
        arguments[op.operator.positions[name]] = value
    with Builder.before(op):
        functions.replace_op(op, op.operator.emit(arguments, op.result_types).results)
