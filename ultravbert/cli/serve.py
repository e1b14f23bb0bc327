from pathlib import Path
from typing import Annotated

import typer

lazy from ultravbert.search.index import Index
lazy from ultravbert.search.server import listen, run
lazy from ultravbert.search.web import create_app

from .options import RELEASED, Device, IndexLocation, IndexModel, Password, Precision


def serve(
    location: IndexLocation,
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8000,
    model: IndexModel = None,
    fill_model: Annotated[str | None, typer.Option(help="For the tab that fills masks.")] = None,
    uploads: Annotated[Path | None, typer.Option(help="Where dropped files go. The default is in the index.")] = None,
    max_upload_mb: Annotated[int, typer.Option(min=0, help="0 turns uploads off.")] = 100,
    password: Password = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Search an index in the browser. Only this machine can connect."""
    with listen(port) as socket:
        index = Index(location, model, device=device, precision=precision)
        index.load(create=model is not None)
        fill_model = fill_model or ("starter" if index.settings.model.startswith("starter") else RELEASED)
        app = create_app(index, fill_model, uploads, max_upload_mb * 10**6, password)
        typer.echo(f"Open http://127.0.0.1:{socket.getsockname()[1]}")
        run(app, socket)
