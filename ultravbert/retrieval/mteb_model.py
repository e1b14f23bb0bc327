"""A retriever as a search model for ``mteb.evaluate``."""

from dataclasses import dataclass
from typing import Any

from mteb.models import ModelMeta
from PIL import Image

from ultravbert.images import to_rgb
from ultravbert.tiling import Tiling

from .evaluation import score_stream
from .progress import progress_bar
from .retriever import Retriever


@dataclass(frozen=True)
class _CorpusPage:
    corpus: Any
    index: int

    def render(self, tiling: Tiling, password: str | None = None) -> Image.Image:
        return to_rgb(self.corpus[self.index]["image"])

    def text(self, password: str | None = None) -> str:
        return ""


class MtebModel:
    """``name`` is ``organisation/model``. mteb keeps results under it and the ``revision``, and reuses them."""

    def __init__(self, retriever: Retriever, name: str, revision: str | None = None) -> None:
        self.retriever = retriever
        fields = {"name": name, "revision": revision, "embed_dim": retriever.width, "modalities": ["image", "text"]}
        self.mteb_model_meta = ModelMeta.create_empty(fields)

    def index(self, corpus: Any, *, task_metadata: Any, **_: Any) -> None:
        self.ids = list(corpus["id"])
        self.documents: list[Any]
        if "image" in corpus.column_names:
            self.documents = [_CorpusPage(corpus, index) for index in range(len(corpus))]
        else:
            self.documents = [f"{row.get('title') or ''} {row['text']}".strip() for row in corpus]

    def search(
        self, queries: Any, *, top_k: int, top_ranked: dict[str, list[str]] | None = None, **_: Any
    ) -> dict[str, dict[str, float]]:
        if "text" not in queries.column_names:
            raise ValueError("UltraVBERT retrievers take text queries.")
        asked = list(self.retriever.vectors(list(queries["text"]), "query"))
        with progress_bar() as bar:
            pages = bar.track(self.retriever.vectors(self.documents), len(self.ids), description="Pages")
            scores = score_stream(asked, pages, self.retriever.pipeline.device)
        places, results = {key: place for place, key in enumerate(self.ids)}, {}
        for query, row in zip(queries["id"], scores, strict=True):
            if top_ranked is None:
                chosen = row.topk(min(top_k, len(row))).indices.tolist()
            else:
                chosen = [places[key] for key in top_ranked.get(query, [])]
            results[query] = {self.ids[place]: float(row[place]) for place in chosen}
        return results
