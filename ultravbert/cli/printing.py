"""Users' text on a terminal."""


def one_line(text: object) -> str:
    """With line breaks, escape codes and undecodable bytes spelt out, so that a file's name cannot act."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))
