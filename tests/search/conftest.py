import pytest

from tests.support.documents import prose, write_pdf
from ultravbert import Index


@pytest.fixture
def docs(tmp_path):
    write_pdf(tmp_path / "docs" / "a.pdf", [prose(1), f"{prose(2)}\nThe harvests began", prose(3)])
    write_pdf(tmp_path / "docs" / "deep" / "b.PDF", [f"Revenue table\n{prose(4)}", ""])
    return tmp_path / "docs"


@pytest.fixture
def index(tmp_path, retrievers, docs):
    index = Index(tmp_path / "index", retrievers["col"], precision="float32")
    index.update(docs)
    return index
