import pytest
import torch

from dualcast.model.backbone import twin
from dualcast.ops.linear_int8 import in_int8


@pytest.mark.parametrize("tokens", [1, 67])
def test_states_and_gradients_are_near_those_of_float32_and_the_model_is_left_as_it_was(
    make_backbone, tokens
):
    model = make_backbone().base_model
    inputs = torch.randn(3, tokens, 64, requires_grad=True)
    direction = torch.randn_like(inputs)

    def run(model=model):
        states = model(inputs_embeds=inputs).last_hidden_state
        return torch.stack([states.detach(), *torch.autograd.grad(states, inputs, direction)]).flatten(1)

    exact = run()
    errors = (run(in_int8(twin(model))) - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.min() > 1e-4 and errors.max() < 0.08
    assert torch.equal(run(), exact)
