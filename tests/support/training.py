"""Small data sets in the card's layouts, and recipes over them."""

import io
import json
import random

import datasets
import yaml

from ultravbert import UltraVBertProcessor, load_recipe
from ultravbert.training.mixing import Data
from ultravbert.training.rows import RowEncoder
from ultravbert.training.sources import WORDS, open_sources

from . import models


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def conversation(number, words=8, images=1):
    """Its question is its number, which masking leaves alone."""
    rng = random.Random(number)
    answer = " ".join(rng.choices(WORDS, k=rng.randint(1, 2 * words)))
    pages = [png(models.page(seed=number + index)) for index in range(images)]
    return {"images": pages, "texts": [{"user": f"<image>#{number}#", "assistant": answer}]}


def write_parquet(folder, rows, files=1):
    turn = {"user": datasets.Value("string"), "assistant": datasets.Value("string")}
    features = datasets.Features({"images": datasets.List(datasets.Image()), "texts": datasets.List(turn)})
    for index in range(files):
        datasets.Dataset.from_list(rows[index::files], features).to_parquet(folder / f"{index}.parquet", batch_size=50)
    return folder


def write_jsonl(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def mix(*sources, **shares):
    return {f"category{index}": {"share": 1, "sources": [source]} for index, source in enumerate(sources)} | shares


def write_recipe(path, checkpoint, **settings):
    defaults = {
        "model": str(checkpoint),
        "steps": 6,
        "tokens_per_step": 200,
        "precision": "float32",
        "adapters": {"rank": 2},
        "rates": {"adapters": 1e-2, "connector": 1e-2, "embeddings": 1e-2},
        "pages": {"edge": 32, "decay_edge": 96},
        "held_out_rows": 0,
    }
    path.write_text(yaml.safe_dump(defaults | settings))
    return path


def small_recipe(folder, checkpoint, **settings):
    return load_recipe(write_recipe(folder / "recipe.yaml", checkpoint, **settings))[0]


def data_for(recipe):
    return Data(recipe, open_sources(recipe), RowEncoder(UltraVBertProcessor.from_pretrained(recipe.model), recipe))
