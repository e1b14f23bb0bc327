import peft
import pytest
import torch

from tests.support.models import assert_close, tiny_model
from ultravbert.training import fused_lora
from ultravbert.training.parameters import add_adapters
from ultravbert.training.recipe import Adapters


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize(("autocast", "bound"), [(False, 1e-4), (True, 0.15)])
def test_it_gives_the_states_and_gradients_of_pefts_own_layer(avx512, autocast, bound, batch, monkeypatch):
    monkeypatch.setattr(fused_lora, "cpu_has_avx512", lambda: avx512)
    ours, theirs = tiny_model(), tiny_model()
    add_adapters(ours, [ours.vision_model.encoder, ours.text_model], Adapters(method="lora", rank=4, alpha=12))
    names = [name for name, layer in ours.named_modules() if isinstance(layer, fused_lora.FusedLora)]
    peft.get_peft_model(theirs, peft.LoraConfig(r=4, lora_alpha=12, target_modules=names, init_lora_weights=False))
    ours.load_state_dict(theirs.state_dict())
    direction = torch.randn(*batch["input_ids"].shape, 32)

    def results(model, narrow):
        with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
            states = model.eval()(**batch)[0]
        gradients = torch.autograd.grad(states, [p for p in model.parameters() if p.requires_grad], direction)
        return states, torch.cat([each.flatten() for each in gradients])

    for actual, expected in zip(results(ours, autocast), results(theirs, False), strict=True):
        assert_close(actual, expected, bound)
