"""Gather the starter's pages from the PDFs in Debian 12's documentation packages. Needs apt-get, but not root."""

import gzip
import random
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pypdfium2 as pdfium
import typer

from ultravbert.documents.text_layer import clean_text

# Split by package, so that no document's style is on both sides.
PACKAGES = {
    "train": """
        ada-reference-manual-2012 altos bash-doc c++-annotations-pdf debian-history debian-policy
        geotranz-doc glpk-doc gnu-standards groff jmeter-help krb5-doc lammps-doc libdwarf-dev liblcms2-dev
        libsystemc-doc nut-doc packaging-tutorial parallel r-cran-hsaur3 r-cran-metafor r-cran-rcpp r-cran-survival
        r-cran-vegan r-doc-pdf rtklib-doc sdcc-doc simbody-doc simh weka-doc why3-doc-pdf""",
    "validation": "debian-faq libswe-doc r-cran-survey sasview-doc",
    "distractors": """
        cafeobj clips-doc dynare-doc fstrcmp-doc gnucash-docs libexplain-doc r-cran-epi r-cran-qtl smlnj-doc""",
}
PAGES_PER_PACKAGE = {"train": 10, "validation": 8, "distractors": 14}
_COMMON_WORDS = {"the", "of", "and", "to", "is", "that", "with"}


def main(out: Path) -> None:
    """Write OUT/SPLIT/PACKAGE.pdf, and OUT/licences/PACKAGE_VERSION.txt with each package's copyright file."""
    for split, packages in PACKAGES.items():
        for package in packages.split():
            if not (target := out / split / f"{package}.pdf").exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory() as scratch:
                    _unpack(package, Path(scratch), out / "licences")
                    count = _sample(Path(scratch), target, PAGES_PER_PACKAGE[split])
                print(f"{split}: {count} pages of {package}", flush=True)


def _unpack(package: str, folder: Path, licences: Path) -> None:
    subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True, stderr=subprocess.DEVNULL)
    [archive] = folder.glob("*.deb")
    subprocess.run(["dpkg-deb", "-x", archive, folder], check=True)
    licences.mkdir(exist_ok=True)
    notices = b"".join(file.read_bytes() for file in folder.glob("usr/share/doc/*/copyright"))
    (licences / f"{archive.stem}.txt").write_bytes(notices)


def _sample(folder: Path, target: Path, count: int) -> int:
    rng = random.Random(target.stem)
    files = sorted(file for file in folder.rglob("*.pdf*", case_sensitive=False) if file.is_file())
    pages = [page for file in files if not file.is_symlink() for page in _english_pages(file, count, rng)]
    sample = pdfium.PdfDocument.new()
    chosen = rng.sample(pages, min(count, len(pages)))
    # One call for each document, or its fonts would be copied with every page.
    for source in dict.fromkeys(pdf for pdf, _ in chosen):
        sample.import_pages(source, [index for pdf, index in chosen if pdf is source])
    if len(sample):
        sample.save(target)
    return len(sample)


def _english_pages(file: Path, count: int, rng: random.Random) -> Iterator[tuple[pdfium.PdfDocument, int]]:
    try:
        pdf = pdfium.PdfDocument(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())
    except pdfium.PdfiumError:
        # Some packages give the suffix to other files.
        return
    for index in rng.sample(range(len(pdf)), min(3 * count, len(pdf))):
        words = clean_text(pdf[index].get_textpage().get_text_bounded()).lower().split()
        if len(words) >= 80 and sum(word in _COMMON_WORDS for word in words) >= 0.08 * len(words):
            yield pdf, index


if __name__ == "__main__":
    typer.run(main)
