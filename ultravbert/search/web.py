"""The demo page and its JSON API."""

import io
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Header, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from PIL import Image

from ultravbert.checkpoints.loading import find_checkpoint, load_model, load_processor
from ultravbert.documents.pages import Page
from ultravbert.modeling_ultravbert import UltraVBertForMaskedLM
from ultravbert.retrieval.embedding import printable
from ultravbert.retrieval.mask_filling import fill_masks, masked_prompt
from ultravbert.retrieval.similarity_maps import PageVectors, SimilarityMaps, match, page_vectors
from ultravbert.tiling import Tiling

from .index import MAX_QUERY_LETTERS, Index
from .ranking import Mode
from .server import guard
from .store import file_id
from .uploads import Upload, Uploads

type Text = Annotated[str, Query(max_length=MAX_QUERY_LETTERS)]


def create_app(
    index: Index,
    fill_model: str,
    upload_folder: Path | None = None,
    max_upload_bytes: int = 10**8,
    password: str | None = None,
) -> FastAPI:
    # FastAPI's own documentation pages load from a CDN. /openapi.json stays.
    app = FastAPI(title="UltraVBERT", docs_url=None, redoc_url=None)
    app.middleware("http")(guard)
    for fault, code in ((ValueError, 400), (FileNotFoundError, 404), (OSError, 503)):
        app.add_exception_handler(
            fault, lambda _, error, code=code: JSONResponse({"detail": printable(str(error))}, code)
        )
    own_folder = index.store.folder and index.store.folder / "uploads"
    uploads = Uploads(index, upload_folder or own_folder, max_upload_bytes, password)

    @lru_cache(16)
    def encoded(page: Page, modified: int) -> PageVectors:
        return page_vectors(index.retriever, page, password)

    def maps_of(file: str, number: int, query: str) -> SimilarityMaps:
        if index.settings.kind != "col":
            raise ValueError("Heat maps need an index of a Col model.")
        page = index.page_by_id(file, number)
        return match(index.retriever, query, encoded(page, page.path.stat().st_mtime_ns))

    @cache
    def filler() -> tuple[UltraVBertForMaskedLM, Any]:
        folder = find_checkpoint(fill_model)
        return load_model(UltraVBertForMaskedLM, folder, str(index.retriever.pipeline.device)), load_processor(folder)

    @app.get("/api/status")
    def status() -> dict[str, Any]:
        """The index's size and model, and the largest upload in bytes."""
        settings = index.settings
        return {"pages": len(index), "model": settings.model, "kind": settings.kind, "max_upload": uploads.max_bytes}

    @app.get("/api/files")
    def files() -> list[dict[str, Any]]:
        """Every indexed file."""
        return [{"id": file_id(file.path), "file": printable(file.path), "pages": file.pages} for file in index.files()]

    @app.get("/api/search")
    def search(q: Text, top: int = 10, mode: Mode = "hybrid") -> list[dict[str, Any]]:
        """The best pages, each with the id of its file."""
        return [
            hit._asdict() | {"id": file_id(hit.file), "file": printable(hit.file)} for hit in index.search(q, top, mode)
        ]

    @app.get("/api/files/{file}/pages/{number}/image")
    def image(file: str, number: int, size: Annotated[int, Query(ge=16, le=3072)] = 1536) -> Response:
        """A JPEG whose longest edge is at most ``size``."""
        return _jpeg(index.page_by_id(file, number).render(Tiling(size, split=False), password), size)

    @app.get("/api/files/{file}/pages/{number}/maps")
    def maps(file: str, number: int, q: Text) -> dict[str, Any]:
        """For each word of the query, rows of cosines that cover the page evenly."""
        found = maps_of(file, number, q)
        return {"words": found.words, "maps": found.by_word.astype(float).round(3).tolist()}

    @app.get("/api/files/{file}/pages/{number}/heatmap")
    def heatmap(file: str, number: int, q: Text, word: Annotated[int | None, Query(ge=0)] = None) -> Response:
        """The page as a JPEG, highlighted for the query or for one word of it, counted from 0."""
        if word is not None and word >= len(q.split()):
            raise ValueError(f"The query has no word {word}.")
        return _jpeg(maps_of(file, number, q).picture(word), 2048)

    @app.post("/api/files/{file}/pages/{number}/fill")
    def fill(
        file: str, number: int, text: Annotated[str, Body(embed=True, max_length=MAX_QUERY_LETTERS)]
    ) -> list[list[dict[str, Any]]]:
        """Five candidates for each mask in the text."""
        page, (model, processor) = index.page_by_id(file, number), filler()
        prompt = masked_prompt(processor, text)
        return fill_masks(model, processor, page.render(processor.image_processor.tiling(), password), prompt, 5)

    @app.post("/api/uploads", status_code=202)
    async def upload(name: str, request: Request, content_length: Annotated[int, Header()] = 0) -> Upload:
        """Store the request's body as a file, and queue it for indexing."""
        return await uploads.receive(name, content_length, request.stream())

    @app.get("/api/uploads")
    def progress() -> list[Upload]:
        """Every upload since the server started, with its pages done."""
        return uploads.all

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _jpeg(image: Image.Image, size: int) -> Response:
    image.thumbnail((size, size), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=88)
    return Response(file.getvalue(), media_type="image/jpeg")
