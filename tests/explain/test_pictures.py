"""Graphviz text, and the layout of the SVG."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fulgurite
from fulgurite.analysis.roles import Role
from fulgurite.explain import picture
from fulgurite.explain.dot import to_dot
from fulgurite.explain.flow import Node


def edges(dot):
    titles = dict(re.findall(r'(\w+) \[label="([^"\\]*)', dot))
    return {(titles[a], titles[b]) for a, b in re.findall(r"(\w+) -> (\w+);", dot)}


@pytest.mark.parametrize(
    ("pipeline", "edge"),
    [
        ([], ("aten.mm.default", "aten.tanh.default")),
        ("autodiff", ("call", "attach")),
        ("autodiff,decompose", ("aten.mm.default", "prim.tanh")),
        ("default", ("aten.mm.default", "fused_tanh")),
    ],
)
def test_dot_draws_any_stage(pipeline, edge):
    module = fulgurite.lower(lambda x: (x @ x).tanh(), (torch.ones(2, 2, requires_grad=True),)).ir
    fulgurite.run_pipeline(module, pipeline)
    dot = to_dot(module)
    assert edge in edges(dot)
    assert ('label="@backward"' in dot) == bool(pipeline)


def test_dot_keeps_a_file_name_inside_its_label():
    type = '!torch.tensor<[4], f32, "cpu">'
    text = f"func.func @main(%x: {type}) {{\n%0 = prim.neg(%x) : {type}\nfunc.return\n}}"
    dot = to_dot(fulgurite.parse_module(text, 'a\\"];\nevil -> &quot;.mlir'))
    assert "evil" in dot and "evil" not in re.sub(r'"(?:[^"\\\n]|\\.)*"', "", dot)


@given(st.lists(st.sets(st.integers(0, 30), max_size=3), min_size=1, max_size=30))
def test_boxes_stay_apart_and_edges_point_down(reads):
    nodes = []
    for wanted in reads:
        sources = tuple(nodes[at] for at in sorted(wanted) if at < len(nodes))
        nodes.append(Node(Role.KERNEL, "kernel", sources=sources))
    drawn = picture.lay_out(nodes)
    boxes = {box.node: box for box in drawn.boxes}
    assert set(boxes) == set(nodes)
    assert len(drawn.arrows) == sum(len(node.sources) for node in nodes)
    for node, x, y in drawn.boxes:
        assert 0 <= x <= drawn.width - picture.WIDTH and 0 <= y <= drawn.height - picture.HEIGHT
        assert all(boxes[source].y + picture.HEIGHT < y for source in node.sources)
    for a, b in itertools.combinations(drawn.boxes, 2):
        assert abs(a.x - b.x) >= picture.WIDTH or abs(a.y - b.y) >= picture.HEIGHT
