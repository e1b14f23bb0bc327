from pathlib import Path
from typing import Annotated

import typer

lazy from ultravbert.checkpoints.assemble import assemble_from_encoders, assemble_from_smolvlm

ULTRABERT = "dmis-lab/UltraBERT-150M"
SIGLIP2 = "google/siglip2-base-patch16-512"


def assemble(
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    text: Annotated[str, typer.Option(help="The UltraBERT parent.")] = ULTRABERT,
    vision: Annotated[str, typer.Option(help="The SigLIP or SigLIP2 parent.")] = SIGLIP2,
    smolvlm: Annotated[
        str | None, typer.Option(help="One parent in place of both, such as HuggingFaceTB/SmolVLM-256M-Instruct.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the connector and the added tokens.")] = 0,
) -> None:
    """Build a checkpoint from pretrained parents, each a Hub name or a folder."""
    if smolvlm is None:
        assemble_from_encoders(text, vision, out, seed=seed)
    elif (text, vision) == (ULTRABERT, SIGLIP2):
        assemble_from_smolvlm(smolvlm, out)
    else:
        raise ValueError("--smolvlm supplies both encoders, so leave out --text and --vision.")
    typer.echo(f"Wrote {out}")
