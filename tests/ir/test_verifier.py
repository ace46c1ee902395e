"""The verifier proves and never guards, and misses no change when it runs again."""

import pytest
import torch

import fulgurite
from fulgurite import InvalidIR, format_module, parse_module
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import call, symbol

S0, S1, S2 = map(symbol, ("s0", "s1", "s2"))


def module_of(body, assumptions=""):
    return parse_module(f"""
        !a = !torch.tensor<[s0], f32, "cpu">
        !b = !torch.tensor<[s1], f32, "cpu">
        !c = !torch.tensor<[s2], f32, "cpu">
        !i = !torch.tensor<[s0], i64, "cpu">
        builtin.module attributes {{torch.assumptions = #torch.literal<[{assumptions}]>}} {{
          func.func @main(%a: !a, %b: !b, %c: !c, %i: !i) {{ {body} func.return }}
        }}""")


@pytest.mark.parametrize(
    ("body", "enough"),
    [
        ("prim.exp(%a) : !b", "eq(s1, s0)"),
        ("prim.reshape(%a, [s1]) : !b", "eq(s0, s2), eq(s1, s2)"),
        ('prim.slice(%a, 0, 0, 5) : !torch.tensor<[5], f32, "cpu">', "gt(s0, 6)"),
        ("torch.aten.exp.default(%a) : !b", "eq(s0, s1)"),
        ("torch.aten.view.default(%a, [s1]) : !b", "eq(2*s0, 2*s1)"),
        ("torch.aten.add.Tensor(%a, %b) : !a", "eq(s0, s1)"),
    ],
)
def test_a_fact_about_sizes_has_to_be_stated(body, enough):
    with pytest.raises(InvalidIR, match=r"always holds, add it to torch\.assumptions"):
        module_of(f"%0 = {body}")
    module = module_of(f"%0 = {body}", enough)
    text = format_module(module)
    module.verify()
    fulgurite.run_pipeline(module, fulgurite.module_pass(lambda module: None))
    assert format_module(module) == text


def test_proving_is_apart_from_guarding():
    facts = ShapeEnv(module_of("", "eq(s0*s1, s2*s2), lt(s0, s1), lt(k0, 1)"))
    assert facts.proves_equal(3 * S2 * S2, 3 * S0 * S1) and facts.proves_at_most(S0 + 1, S1)
    assert not facts.proves_at_most(S0 + 2, S1) and not facts.proves_at_most(symbol("k0"), 0)
    assert not facts.proves_equal(S0, S2) and len(facts.assumptions) == 3
    assert facts.equal(S0, S2) and facts.equal(S2, S0) and facts.proves_equal(S2, S0)
    assert facts.assumptions[3:] == (call("eq", S0, S2),)


def another_operand(module, constant, add, exp):
    exp.operands[0] = add.operands[0]


def another_constant(module, constant, add, exp):
    constant.properties["args"] = LiteralAttr.of((0.5,))


def other_strides(module, constant, add, exp):
    exp.attributes["torch.strides"] = LiteralAttr.of(((1, 1),))


def an_unbound_symbol(module, constant, add, exp):
    exp.attributes["torch.strides"] = LiteralAttr.of(((symbol("s7"),),))


def no_assumptions(module, constant, add, exp):
    del module.attributes["torch.assumptions"]


def another_order(module, constant, add, exp):
    constant.detach()
    add.parent.insert_op_after(constant, add)


@pytest.mark.parametrize(
    "change",
    [
        another_operand,
        another_constant,
        other_strides,
        an_unbound_symbol,
        no_assumptions,
        another_order,
    ],
)
def test_a_change_in_place_is_noticed(change):
    body = "%0 = torch.constant(1) : !torch.scalar<i64, static> %1 = prim.add(%i, %0) : !i"
    module = module_of(f"{body} %2 = prim.exp(%a) : !b", "eq(s0, s1)")

    def idle(module):
        pass

    def breaks(module):
        change(module, *fulgurite.ops(module))

    with pytest.raises(InvalidIR, match="after pass 'breaks'"):
        fulgurite.run_pipeline(module, map(fulgurite.module_pass, (idle, breaks)))


@pytest.mark.parametrize("fault", ["operand", "order", "type"])
def test_a_change_inside_of_a_kernel_that_has_passed_is_verified(fault):
    @fulgurite.module_pass
    def spoil(module):
        named = {op.name: op for op in module.walk()}
        load, sine, store = (named[f"loop.{name}"] for name in ("load", "sin", "store"))
        if fault == "operand":
            store.operands[0] = load.operands[0]
        elif fault == "order":
            load.detach()
            sine.parent.insert_op_after(load, sine)
        else:
            sine.operands[0] = load.operands[1]

    module = fulgurite.lower(torch.sin, (torch.ones(300),)).ir
    with pytest.raises(fulgurite.InvalidIR, match=r"loop\.(store|sin)[\s\S]*after pass 'spoil'"):
        fulgurite.run_pipeline(module, ["decompose,fuse,lower", spoil])
