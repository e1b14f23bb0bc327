"""The ``ultravbert`` command. Its modules import the library lazily, so that ``--help`` answers at once."""

import os
import sys
import warnings

import typer

from .assemble import assemble
from .convert import convert
from .embed import embed
from .evaluate import evaluate
from .fill import fill
from .finetune import finetune
from .index import index
from .search import search
from .serve import serve
from .train import train

app = typer.Typer(
    help="UltraVBERT, a vision-language encoder for documents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (index, search, serve, fill, embed, train, finetune, evaluate, convert, assemble):
    app.command()(command)
_EXTRAS = {"train": "train", "finetune": "train", "evaluate": "retrieval"} | dict.fromkeys(
    ("index", "search", "serve"), "search"
)


def main() -> None:
    # Pillow warns of large images well below our own limit, and of oddities in files that it reads correctly.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # We report a faulty checkpoint ourselves, in one line.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(int(not sys.stderr.isatty())))
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", str(int(not sys.stderr.isatty())))
    os.environ.setdefault("LANCEDB_LOG", "error")
    try:
        app()
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get(sys.argv[1])) is None:
            raise
        sys.exit(f'error: {sys.argv[1]} needs {error.name}; in the clone, run: pip install ".[{extra}]"')
    except (OSError, ValueError) as error:
        is_about_file = isinstance(error, OSError) and error.filename is not None
        message = f"{error.filename}: {error.strerror}." if is_about_file else str(error)  # type: ignore[union-attr]
        sys.exit("error: " + " ".join(message.splitlines()))
