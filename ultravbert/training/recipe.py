"""What a recipe can say. The defaults are the model card's."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import model_validator as validator

type Fraction = Annotated[float, Field(ge=0, le=1)]
type Part = Literal["tower", "text", "head"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class Parents(Section):
    text: str = "dmis-lab/UltraBERT-150M"
    vision: str = "google/siglip2-base-patch16-512"


class Adapters(Section):
    method: Literal["dora", "lora", "full"] = "dora"
    parts: list[Part] = ["tower", "text", "head"]
    rank: PositiveInt = 64
    alpha: PositiveFloat = 16
    dropout: Fraction = 0.1


class Rates(Section):
    """Peak learning rates. A part whose rate is 0 is frozen."""

    adapters: NonNegativeFloat = 1e-4
    connector: NonNegativeFloat = 1e-3
    embeddings: NonNegativeFloat = 1e-4


class Optimizer(Section):
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.1
    clip: PositiveFloat = 1.0


class Schedule(Section):
    warmup: Fraction = 0.05
    decay: Fraction = 0.2

    @validator(mode="after")
    def _fits(self) -> Self:
        if self.warmup + self.decay > 1:
            raise ValueError("warmup and decay add up to more than all the steps")
        return self


class Pages(Section):
    edge: PositiveInt | None = 1024
    """The longest edge until the decay begins. ``None`` is the checkpoint's."""
    decay_edge: PositiveInt | None = 3072
    """During the decay, each row's edge is drawn between the two. ``None`` keeps ``edge``."""


class Masking(Section):
    rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    mask: Fraction = 0.8
    random: Fraction = 0.1

    @validator(mode="after")
    def _fits(self) -> Self:
        if self.mask + self.random > 1:
            raise ValueError("mask and random add up to more than 1")
        return self


class Source(Section):
    kind: Literal["conversations", "passages", "pdfs", "words", "copying"] = "conversations"
    path: str = ""
    """A Hub data set, or a local file, folder or pattern."""
    subsets: list[str] = []
    split: str = "train"
    weight: PositiveFloat | None = None
    """Rows drawn, relative to the category's other sources. By default their sizes, where all are known."""
    fonts: Path | None = None
    """A folder of TrueType fonts for ``passages``, beside the built-in ones."""

    @validator(mode="after")
    def _has_path(self) -> Self:
        if not self.path and self.kind not in ("words", "copying"):
            raise ValueError(f"a source of {self.kind} needs a path")
        return self


class Category(Section):
    share: PositiveFloat
    """Of the text tokens, relative to the other categories."""
    sources: Annotated[list[Source], Field(min_length=1)]


class Operation(Section):
    """Settings that leave the result as it is, and so may change when a run resumes."""

    pack_tokens: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    activation_checkpointing: bool = False
    log_every: PositiveInt = 10
    evaluate_every: PositiveInt = 500
    save_every: PositiveInt = 200
    feature_cache: Path | None = None
    feature_cache_gb: NonNegativeFloat = 20


class Recipe(Section):
    """One stage of training."""

    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "stage"
    model: str | None = None
    parents: Parents | None = None
    scratch: dict[str, Any] | None = None
    """The ``UltraVBertConfig`` of a new, random model."""
    steps: PositiveInt
    tokens_per_step: PositiveInt
    mix: dict[str, Category] = {}
    pdfs: str | None = None
    """A folder of PDFs to train on, in place of ``mix``."""
    adapters: Adapters = Adapters()
    extra_tokens: list[str] = []
    """Tokens whose embeddings are trained beside the 40 added ones."""
    rates: Rates = Rates()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    pages: Pages = Pages()
    masking: Masking = Masking()
    max_row_tokens: PositiveInt = 7000
    max_row_images: PositiveInt = 3
    held_out_rows: NonNegativeInt = 128
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    save_dtype: Literal["float32", "bfloat16"] = "float32"
    seed: NonNegativeInt = 0
    lanes: PositiveInt | None = None
    """How many independent streams the data is split into. By default one for each loader worker."""
    run: Operation = Operation()

    @validator(mode="after")
    def _is_complete(self) -> Self:
        if self.model is None and self.parents is None and self.scratch is None:
            raise ValueError("there is no model to start from; add model=NAME")
        if not self.mix and self.pdfs is None:
            raise ValueError("there is no data; add pdfs=FOLDER, or a mix")
        if self.pages.edge and self.pages.decay_edge and self.pages.decay_edge < self.pages.edge:
            raise ValueError("pages.decay_edge is below pages.edge")
        return self

    def outcome_settings(self) -> dict[str, Any]:
        """What a resumed run must share with the one that was stopped."""
        return self.model_dump(mode="json", exclude={"run", "lanes", "save_dtype"}) | {"shares": list(self.shares)}

    @property
    def categories(self) -> dict[str, Category]:
        if self.pdfs is None:
            return self.mix
        return {"pdfs": Category(share=1, sources=[Source(kind="pdfs", path=self.pdfs)])}

    @property
    def shares(self) -> dict[str, float]:
        total = sum(category.share for category in self.categories.values())
        return {name: category.share / total for name, category in self.categories.items()}

    @property
    def warmup_steps(self) -> int:
        return round(self.steps * self.schedule.warmup)

    @property
    def decay_start(self) -> int:
        """The first step of the decay, counted from 0."""
        return max(self.warmup_steps, self.steps - round(self.steps * self.schedule.decay))
