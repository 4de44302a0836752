"""What a model shows of itself to other tools: its tokens, and its adapter for peft."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from dualcast import DualCast
from dualcast.errors import InputError
from dualcast.model.adapter import with_lora
from dualcast.model.backbone import load_backbone
from dualcast.model.checkpoint import PEFT_FILES


@pytest.mark.parametrize("saved", ["tiny_checkpoint", "patch_checkpoint", "one_pass_checkpoint"])
def test_tokens_are_each_series_own_and_a_shorter_horizon_begins_a_longer(saved, request, walks):
    model = DualCast.from_pretrained(request.getfixturevalue(saved), precision="full")
    table = model.tokens(walks, horizon=40, origin="2017-01-05")
    assert list(table) == ["item_id", "patch", "type", "token", "probability"]
    assert len(table) == 12 * 3 * 4 and table["type"][:4].tolist() == ["S", "L0", "L1", "L2"]
    assert table["probability"].between(1 / 32, 1).all()  # The likeliest of 32 has at least an even share.
    past = walks[(walks["item_id"] == "walk07") & (walks["timestamp"] <= "2017-01-05")]
    alone, among = model.tokens(past, 16), table.query("item_id == 'walk07' and patch == 1")
    assert alone["token"].tolist() == among["token"].tolist()
    np.testing.assert_allclose(alone["probability"], among["probability"], rtol=1e-4)
    with pytest.raises(InputError, match="walk00"):
        model.tokens(walks.drop(range(695)))


def test_tokens_spell_the_greedy_forecast_with_the_probabilities_of_training(tiny_checkpoint, walks):
    from dualcast.train.fast.network import Batch, FastNetwork

    model = DualCast.from_pretrained(tiny_checkpoint, precision="full")
    close, tokenizer = walks.query("item_id == 'walk06'")["close"].to_numpy(), model.checkpoint.tokenizer
    table = model.tokens(close, 32)
    tokens = table["token"].to_numpy().reshape(2, 4)
    greedy = model.forecast(close, 32, decode="greedy").median[0]
    np.testing.assert_allclose(np.log(greedy / close[-1]), tokenizer.decode(tokens).cumsum(), atol=1e-5)

    past = tokenizer.encode(np.diff(np.log(close[-65:])).reshape(4, 16))
    body = load_backbone(model.config, torch.device("cpu"), torch.float32)
    whole = torch.from_numpy(np.r_[past, tokens])[None].long()
    nats = FastNetwork(body, model.checkpoint.vocabulary, model.backbone.start)(Batch(whole, whole))
    np.testing.assert_allclose(table["probability"], (-nats[0, -2:]).exp().flatten(), rtol=1e-3)


def test_peft_loads_a_writers_last_adapter_from_its_folder(slow_checkpoint, tiny_checkpoint, tmp_path):
    model = DualCast.from_pretrained(slow_checkpoint)
    adapter = model.checkpoint.adapters["grpo"].adapter
    for weights in adapter.up.values():
        weights.mul_(32)
    model.save_pretrained(tmp_path)
    ids, base = torch.arange(20)[None], AutoModelForCausalLM.from_pretrained(model.config.backbone)
    plain = base.model(ids).last_hidden_state
    theirs = PeftModel.from_pretrained(base, tmp_path).get_base_model().model(ids).last_hidden_state
    ours = with_lora(load_backbone(model.config, torch.device("cpu"), torch.float32), adapter)
    torch.testing.assert_close(theirs, ours(ids).last_hidden_state)
    assert not torch.allclose(theirs, plain, atol=0.01)

    DualCast.from_pretrained(tiny_checkpoint).save_pretrained(tmp_path, overwrite=True)
    assert not any((tmp_path / name).exists() for name in PEFT_FILES)
