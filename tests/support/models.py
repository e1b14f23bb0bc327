"""Small models and tokenizers in the released layout, and the built-in port with the same weights."""

import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import ultravbert

HEADS = ["Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"]
TILE = 32
PROSE = (
    "The table reports revenue in thousands of euros. Total 50,000\n\n"
    "User: Describe the image.\nAssistant: the harvest began in September and lasted six weeks."
)
ADDED = [
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<end_of_utterance>", "<fake_token_around_image>", "<image>"),
]


def word_tokenizer(words=384):
    """UltraBERT's kind of tokenizer, with ``words`` entries: id 0 is BOS, EOS and pad; 15 and 16 are sep and mask."""
    specials = ["<|endoftext|>", *(f"<|unused{index}|>" for index in range(1, 15)), "<|sep|>"]
    mask = AddedToken("<|mask|>", lstrip=True, special=True)
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=384, special_tokens=[*specials, mask], initial_alphabet=splitter.alphabet(), show_progress=False
    )
    trained.train_from_iterator([PROSE, "\n\n"], trainer)
    bpe = json.loads(trained.to_str())["model"]
    vocabulary = bpe["vocab"] | {f"filler{index}": index for index in range(len(bpe["vocab"]), words)}

    backend = Tokenizer(models.BPE(vocabulary, [tuple(merge) for merge in bpe["merges"]]))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    backend.add_special_tokens([*specials, mask])
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        mask_token=mask,
        sep_token="<|sep|>",
        model_input_names=["input_ids", "attention_mask"],
        **dict.fromkeys(["bos_token", "eos_token", "pad_token"], "<|endoftext|>"),
    )


def tokenizer(words=384):
    result = word_tokenizer(words)
    result.add_tokens(ADDED, special_tokens=True)
    return result


def tiny_processor():
    return ultravbert.UltraVBertProcessor(
        ultravbert.UltraVBertImageProcessor(size=3 * TILE, max_image_size=TILE), tokenizer(), image_seq_len=4
    )


def tiny_config(text=None, vision=None, **kwargs):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    text_sizes = {"num_hidden_layers": 3, "vocab_size": 448, "sliding_window": 8, "prediction_head_size": 24}
    return ultravbert.UltraVBertConfig(
        text_config=sizes | text_sizes | (text or {}),
        vision_config=sizes | {"num_hidden_layers": 2, "image_size": TILE, "patch_size": 4} | (vision or {}),
        **{"image_token_id": 423, "num_labels": 3} | kwargs,
    )


def randomize(model, seed=0):
    """Weights large enough for attention to be far from uniform, with no norm at 1 and no bias at 0."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise if "embed_tokens" in name else noise * parameter[0].numel() ** -0.5)
            else:
                parameter.copy_(0.1 * noise + name.endswith("weight"))
    return model.eval()


def tiny_model(head="Model", seed=0, **kwargs):
    return randomize(getattr(ultravbert, f"UltraVBert{head}")(tiny_config(**kwargs)), seed)


def built_in(folder, head="Model", **kwargs):
    """The port in transformers, which must find every tensor."""
    model, report = getattr(transformers, f"UltraVBert{head}").from_pretrained(
        folder, output_loading_info=True, **kwargs
    )
    assert type(model).__module__.startswith("transformers.models")
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def for_built_in(inputs):
    """Our processor's batch as the port wants it: float, channels first, zero tiles as padding."""
    inputs = dict(inputs)
    if "pixel_values" in inputs:
        pixels = inputs["pixel_values"].permute(0, 1, 4, 2, 3) / 127.5 - 1
        real = torch.arange(pixels.shape[1]) < inputs.pop("tile_counts")[:, None]
        inputs["pixel_values"] = (pixels * real[..., None, None, None]).contiguous()
    return inputs


def write_released_layout(folder, tensors, config, words=384, tile=TILE, tokens_per_tile=4):
    """A repo as the model's authors publish it: per-layer config fields, and code of their own that must not run."""
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    fields = json.loads(config.to_json_string())
    text = fields["text_config"]
    kinds, window, rope = text.pop("layer_types"), text.pop("sliding_window"), text.pop("rope_parameters")
    text["attention_windows"] = [window if kind == "sliding_attention" else 0 for kind in kinds]
    text["rope_theta"] = [rope[kind]["rope_theta"] for kind in kinds]
    del fields["vision_config"]["vision_use_head"]
    fields |= {"connector_norm": True, "auto_map": {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"}}
    files = {
        "config.json": fields,
        "processor_config.json": {"image_seq_len": tokens_per_tile, "auto_map": {"AutoProcessor": "theirs.Processor"}},
        "preprocessor_config.json": {
            "auto_map": {"AutoImageProcessor": "theirs.ImageProcessor"},
            "size": {"longest_edge": 6 * tile},
            "max_image_size": {"longest_edge": tile},
            "max_image_tiles": 27,
            "rescale_factor": 0.00392156862745098,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "theirs.py").write_text("raise SystemExit('their code ran')")
    tokenizer(words).save_pretrained(folder)
    return folder


def page(width=85, height=110, seed=0):
    """Lines of text over a coloured block."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle([0, 0, width // 3, height // 4], fill=tuple(rng.integers(0, 255, 3).tolist()))
    size = max(8, max(width, height) // 40)
    for top in range(0, height, 2 * size):
        draw.text((int(rng.integers(size)), top), PROSE[rng.integers(20) :].replace("\n", " "), "black", font_size=size)
    return image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def assert_close(actual, expected, bound=1e-4):
    """The largest difference, relative to the scale of what is expected."""
    assert actual.shape == expected.shape
    difference = (actual.float() - expected.float()).abs().max()
    assert difference <= bound * expected.float().abs().max(), f"{difference} on a scale of {expected.abs().max()}"
