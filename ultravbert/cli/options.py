"""Options that several commands share."""

from typing import Annotated, Literal

import typer

RELEASED = "athrael-soju/UltraVBERT"

Model = Annotated[str, typer.Option(help="A Hub name, a folder, or 'starter'.")]
LongestEdge = Annotated[
    int | None, typer.Option(min=1, help="Scale pages to this many pixels. The default is the checkpoint's.")
]
Password = Annotated[str | None, typer.Option(envvar="ULTRAVBERT_PDF_PASSWORD", help="For locked PDFs.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps. 'auto' takes a GPU if there is one.")]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16", "float16", "int8"],
    typer.Option(help="'auto' takes bfloat16 where it is fast. 'int8' is faster on x86 CPUs, and not exact."),
]
