"""The settings of the method `auto`."""

from dataclasses import dataclass

from jaxprompt.strategies.base import Strategy

NO_ENCODERS = "none"


@dataclass(frozen=True)
class AutoSettings(Strategy):
    """The settings that follow `auto:` in a method's name."""

    fast: bool = False
    """Whether to use only one small model, for speed."""
    encoders: str = ""
    """The names or folders of the sentence encoders, separated by commas, or "none". By default `auto` chooses."""
    prompt: bool | None = None
    """Whether to also use the features of a prompted language model. By default `auto` chooses."""
    multi_label: bool | None = None
    """Whether a row may have several labels. By default the labels decide."""
    ngrams: bool | None = None
    """Whether to also use hashed character n-grams. By default they are used for languages other than English."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.prompt is not False or self.encoders != NO_ENCODERS,
            "prompt=false and encoders=none leave no model to read the texts. Remove one of them",
        )

    @property
    def encoder_names(self) -> list[str]:
        return [name for name in map(str.strip, self.encoders.split(",")) if name and name != NO_ENCODERS]
