import pytest
import torch
import transformers

from tests.support.models import tiny_config
from ultravbert import UltraVBertConfig, UltraVBertForMaskedLM, UltraVBertTextConfig


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_default_is_the_model_on_the_card():
    with torch.device("meta"):
        model = UltraVBertForMaskedLM(UltraVBertConfig())
        headless = UltraVBertForMaskedLM(UltraVBertConfig(vision_config={"vision_use_head": False}))
    encoder = model.model
    parts = [encoder.text_model, encoder.vision_model, encoder.connector, model.head]
    assert list(map(count, parts)) == [151_130_880, 93_520_128, 9_437_952, 39_026_688]
    assert (model.num_parameters(), count(encoder)) == (293_115_648, 254_088_960)
    assert (count(headless), count(headless.model)) == (286_028_544, 247_001_856)


def test_both_spellings_mean_the_same():
    released = UltraVBertTextConfig(attention_windows=[128, 128, 0] * 8, rope_theta=[1e4, 1e4, 2.56e6] * 8)
    assert released.to_dict() == UltraVBertTextConfig().to_dict()
    other = UltraVBertTextConfig(num_hidden_layers=2, attention_windows=[None, 7], rope_theta=[5.0, 6.0])
    assert (other.layer_types, other.sliding_window) == (["full_attention", "sliding_attention"], 7)
    assert other.rope_parameters["sliding_attention"]["rope_theta"] == 6


def test_the_built_in_port_reads_our_defaults_and_not_its_own(tmp_path):
    UltraVBertConfig().save_pretrained(tmp_path)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    assert type(theirs) is transformers.UltraVBertConfig
    with torch.device("meta"):
        assert count(transformers.UltraVBertForMaskedLM(theirs)) == 293_115_648


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": {"attention_windows": [4, 8, 0]}}, "agree on attention_windows"),
        ({"text": {"rope_theta": [1.0, 2.0, 3.0]}}, "agree on rope_theta"),
        ({"text": {"layer_types": ["full_attention"]}}, "needs 3 entries"),
        ({"text": {"rope_parameters": {"rope_type": "yarn"}}}, "rope_parameters"),
        ({"classifier_pooling": "max"}, "'cls' or 'mean'"),
        ({"connector_norm": False}, "connector_norm"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_config(**arguments)
