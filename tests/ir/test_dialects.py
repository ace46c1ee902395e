"""What a dialect of one's own can add: types, and ops with regions."""

import pytest
from xdsl.ir import ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition

from fulgurite.dialects.text import format_module, parse_module
from fulgurite.ir import functions
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Effect
from fulgurite.ir.operator import Operator
from fulgurite.ir.registry import register_attribute


@register_attribute
@irdl_attr_definition
class IndexType(ParametrizedAttribute, TypeAttribute):
    name = "test.index"


Operator("test.loop", (), None, regions=1, isolated=False)
Operator("test.either", (), None, regions=2)

TEXT = """
!t = !torch.tensor<[4], f32, "cpu">
!i = !test.index
func.func @noise(%x: !t) -> !t {
  %0 = torch.aten.rand_like.default(%x) : !t
  func.return %0 : !t
}
func.func @main(%x: !t) {
  BODY
  func.return
}
"""
EXP = "%y = prim.exp(%x) : !t"


def parse(body):
    return parse_module(TEXT.replace("BODY", body))


def test_a_loop_sees_the_values_around_it_and_round_trips():
    text = format_module(parse(f"test.loop() {{ ^bb0(%i: !i): test.loop() {{ {EXP} }} }}"))
    assert "!test.index" in text and format_module(parse_module(text)) == text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"test.either() {{ {EXP} }} {{ {EXP} }}", "uses a value that is not defined before it"),
        ("test.loop() { test.loop() { %y = prim.exp(%x) : !i } }", "prim.exp gives"),
        ("test.loop() { func.return %x : !t }", "func.return can end only a function"),
        ("test.loop() { }", "exactly one block"),
    ],
)
def test_nested_regions_are_verified(body, message):
    with pytest.raises(InvalidIR, match=message):
        parse(body)


@pytest.mark.parametrize(
    ("inner", "effect"),
    [
        (EXP, Effect.NONE),
        ("%y = func.call @noise(%x) : (!t) -> !t", Effect.RANDOM),
        ("test.loop() { torch.evaluate(%x) }", Effect.OBSERVABLE),
    ],
)
def test_an_op_has_the_effect_of_its_regions(inner, effect):
    (loop,) = functions.body(functions.lookup(parse(f"test.loop() {{ {inner} }}"), "main"))
    assert loop.effect is effect
