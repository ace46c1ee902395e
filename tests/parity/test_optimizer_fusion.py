"""A stock optimizer's step, which Dynamo spells in ops of its own."""

import torch

import fulgurite


def test_adamw_leaves_no_arithmetic_to_aten():
    def train(wrap):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 12))
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        step = wrap(optimizer.step)
        for _ in range(2):
            weight.grad = weight.detach().cos()
            step()
        return weight, step

    weight, step = train(lambda step: fulgurite.lower(step).run_passes("default"))
    torch.testing.assert_close(weight, train(lambda step: step)[0])
    explanation = step.explain()
    assert explanation.compilations and not explanation.fallbacks
