"""Pages, queries, and which pages answer which query: what is evaluated and fine-tuned on."""

from dataclasses import dataclass, field

from .inputs import PageSource


@dataclass
class Collection:
    pages: list[PageSource] = field(default_factory=list)
    answers: dict[str, dict[int, int]] = field(default_factory=dict)
    """For each query, its relevant pages by their place in ``pages``, each with a grade from 1."""

    def add(self, query: str, page: int, grade: int = 1) -> None:
        self.answers.setdefault(" ".join(query.split()), {})[page] = grade
