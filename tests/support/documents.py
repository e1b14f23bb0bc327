"""Small PDFs with a text layer."""

import random

from reportlab.pdfgen.canvas import Canvas

from ultravbert.training.sources import WORDS


def write_pdf(path, pages, size=(300, 400), font_size=11):
    """One page for each text, with one line for each of its lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    canvas = Canvas(str(path), size, invariant=True)
    for text in pages:
        canvas.setFont("Helvetica", font_size)
        for number, line in enumerate(text.splitlines()):
            canvas.drawString(20, size[1] - 30 - 1.5 * font_size * number, line)
        canvas.showPage()
    canvas.save()
    return path


def prose(seed, lines=6):
    """Made-up words that no other seed gives in the same order."""
    rng = random.Random(seed)
    return "\n".join(" ".join(rng.choice(WORDS) + rng.choice(WORDS) for _ in range(5)) for _ in range(lines))
