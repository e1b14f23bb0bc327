"""The ``ultravbert`` command. Its modules import the library lazily, so that ``--help`` answers at once."""

import os
import sys
import warnings

import typer

from .assemble import assemble
from .convert import convert
from .embed import embed
from .fill import fill

app = typer.Typer(
    help="UltraVBERT, a vision-language encoder for documents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (embed, fill, convert, assemble):
    app.command()(command)


def main() -> None:
    # Pillow warns of large images well below our own limit, and of oddities in files that it reads correctly.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # We report a faulty checkpoint ourselves, in one line.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(int(not sys.stderr.isatty())))
    try:
        app()
    except (OSError, ValueError) as error:
        is_about_file = isinstance(error, OSError) and error.filename is not None
        message = f"{error.filename}: {error.strerror}." if is_about_file else str(error)  # type: ignore[union-attr]
        sys.exit("error: " + " ".join(message.splitlines()))
