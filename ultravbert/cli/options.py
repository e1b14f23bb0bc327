"""Options that several commands share."""

from typing import Annotated, Literal

import typer

RELEASED = "athrael-soju/UltraVBERT"
RELEASED_COL = "athrael-soju/ColUltraVBERT"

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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Data = Annotated[
    str, typer.Argument(help="A table of query, file and page; a folder of PDFs; or a data set, here or on the Hub.")
]
Split = Annotated[str | None, typer.Option(help="Of a data set with several.")]
Seed = Annotated[int, typer.Option(min=0)]
IndexLocation = Annotated[str, typer.Option("--index", help="A folder, or an address such as s3://bucket/name.")]
IndexModel = Annotated[
    str | None, typer.Option(help="A Hub name, a folder, 'starter' or 'starter-bi'. The default is the index's own.")
]
