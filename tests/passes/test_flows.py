import itertools
import math
import random

import pytest

from fulgurite.passes.rematerialize.flows import side_of_sink


@pytest.mark.parametrize("seed", range(4))
def test_the_cut_is_the_smallest_of_the_cheapest(seed):
    draw = random.Random(seed)
    for _ in range(25):
        edges = draw.sample(list(itertools.permutations(range(8), 2)), 20)
        capacities = {x: draw.choice([0, 1, 2, 3, 1 << 70, None if x[0] else 5]) for x in edges}

        def cost(side, capacities=capacities):
            cut = [x for (tail, head), x in capacities.items() if tail not in side and head in side]
            return math.inf if None in cut else sum(cut)

        sides = ({1, *x} for size in range(7) for x in itertools.combinations(range(2, 8), size))
        assert side_of_sink(capacities, 0, 1) == min(sides, key=cost)
