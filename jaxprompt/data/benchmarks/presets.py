"""The fifteen tasks of LM-BFF (Gao, Fisch and Chen 2021) that the SupCon paper reports, with their manual prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jaxprompt.errors import JaxpromptError, suggest


@dataclass(frozen=True)
class Tfds:
    """The name and layout of a preset task in TensorFlow Datasets."""

    name: str
    columns: tuple[str, ...]
    """The names of the text columns, followed by the name of the label column."""
    classes: tuple[str, ...]
    """The TFDS names of the classes, in the preset's order. TFDS numbers the classes differently."""
    test_split: str = "validation"


@dataclass(frozen=True)
class Preset:
    """A benchmark task: its files, its manual template and label words, and its metric."""

    folder: str
    """The name of the task's folder in `JAXPROMPT_DATA`."""
    template: str
    words: Mapping[str, str]
    columns: tuple[str | int, ...] = (2, 1)
    """The text columns and then the label column, by name or position. The files have a header if any is a name."""
    tfds: Tfds | None = None
    metric: str = "accuracy"
    dev_metric: str | None = None
    """The metric that selects checkpoints and hyperparameters, or None to use `metric`."""
    max_length: int = 128
    max_length_with_demonstrations: int = 128
    dev_name: str = "dev"
    test_name: str = "test"
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """The substitute for each official training or test file that may be missing. Reports say when one was used."""

    @property
    def fields(self) -> tuple[str, ...]:
        return ("text", "text_pair")[: len(self.columns) - 1]

    @property
    def suffix(self) -> str:
        return "csv" if self.columns == (2, 1) else "tsv"


def _numbered(*words: str) -> dict[str, str]:
    return {str(label): word for label, word in enumerate(words)}


_REVIEW = Preset("", "{text} It was {mask}.", _numbered("terrible", "great"), max_length_with_demonstrations=256)
_INFERENCE = "{text|drop_last}? {mask}, {text_pair|lower_first}"
_PARAPHRASE = "{text} {mask}, {text_pair|lower_first}"
_ENTAILED = {"entailment": "Yes", "not_entailment": "No"}
_THREE_WAYS = {"contradiction": "No", "entailment": "Yes", "neutral": "Maybe"}
_PREMISES = ("premise", "hypothesis", "label")
_SAMPLED = {"train": "train_sample"}
_SNLI = Preset(
    "SNLI",
    _INFERENCE,
    _THREE_WAYS,
    ("sentence1", "sentence2", -1),
    Tfds("snli", _PREMISES, tuple(_THREE_WAYS)),
    max_length=256,
    max_length_with_demonstrations=256,
    stand_ins=_SAMPLED,
)
_MNLI = replace(_SNLI, folder="MNLI", dev_name="dev_matched")

PRESETS: dict[str, Preset] = {
    "sst2": replace(
        _REVIEW,
        folder="SST-2",
        columns=("sentence", "label"),
        tfds=Tfds("glue/sst2", ("sentence", "label"), ("negative", "positive")),
        max_length_with_demonstrations=128,
    ),
    "sst5": replace(_REVIEW, folder="sst-5", words=_numbered("terrible", "bad", "okay", "good", "great")),
    "mr": replace(_REVIEW, folder="mr"),
    "cr": replace(_REVIEW, folder="cr"),
    "mpqa": replace(_REVIEW, folder="mpqa"),
    "subj": replace(
        _REVIEW, folder="subj", template="{text} This is {mask}.", words=_numbered("subjective", "objective")
    ),
    "trec": Preset(
        "trec",
        "{mask}: {text}",
        _numbered("Description", "Entity", "Expression", "Human", "Location", "Number"),
        tfds=Tfds("trec", ("text", "label-coarse"), ("DESC", "ENTY", "ABBR", "HUM", "LOC", "NUM"), "test"),
        max_length_with_demonstrations=256,
    ),
    "cola": Preset(
        "CoLA",
        "{text} This is {mask}.",
        _numbered("incorrect", "correct"),
        (4, 2),
        Tfds("glue/cola", ("sentence", "label"), ("unacceptable", "acceptable")),
        metric="matthews",
    ),
    "mnli": replace(
        _MNLI, tfds=Tfds("glue/mnli", _PREMISES, tuple(_THREE_WAYS), "validation_matched"), test_name="test_matched"
    ),
    "mnli-mm": replace(
        _MNLI,
        tfds=Tfds("glue/mnli", _PREMISES, tuple(_THREE_WAYS), "validation_mismatched"),
        test_name="test_mismatched",
        stand_ins=_SAMPLED | {"test_mismatched": "test_mismatched_sample"},
    ),
    "snli": _SNLI,
    "qnli": Preset(
        "QNLI",
        _INFERENCE,
        _ENTAILED,
        ("question", "sentence", "label"),
        Tfds("glue/qnli", ("question", "sentence", "label"), tuple(_ENTAILED)),
        stand_ins=_SAMPLED,
    ),
    "rte": Preset(
        "RTE",
        _INFERENCE.replace("{text|", "{text|tokens:240|"),
        _ENTAILED,
        ("sentence1", "sentence2", "label"),
        Tfds("glue/rte", ("sentence1", "sentence2", "label"), tuple(_ENTAILED)),
        max_length=256,
        max_length_with_demonstrations=256,
    ),
    "mrpc": Preset(
        "MRPC",
        _PARAPHRASE,
        _numbered("No", "Yes"),
        ("#1 String", "#2 String", "Quality"),
        Tfds("glue/mrpc", ("sentence1", "sentence2", "label"), ("not_equivalent", "equivalent")),
        metric="f1",
    ),
    "qqp": Preset(
        "QQP",
        _PARAPHRASE,
        _numbered("No", "Yes"),
        ("question1", "question2", "is_duplicate"),
        Tfds("glue/qqp", ("question1", "question2", "label"), ("not_duplicate", "duplicate")),
        dev_metric="f1",
        stand_ins=_SAMPLED | {"test": "eval_from_train"},
    ),
}


def find_preset(name: str) -> Preset:
    """Return the preset with this name. Letter case, hyphens and underscores are ignored, so `SST-2` is `sst2`."""
    by_plain = {key.replace("-", ""): preset for key, preset in PRESETS.items()}
    if (preset := by_plain.get(name.casefold().replace("-", "").replace("_", ""))) is None:
        raise JaxpromptError(f"Unknown task {name!r}. {suggest(name, PRESETS)}")
    return preset
