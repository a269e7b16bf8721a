"""Estimators that classify the relation between two entities, or the type of one entity."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxprompt.data import Dataset, Table
from jaxprompt.data.names import without_positions
from jaxprompt.data.schema import mentions
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.schema.mentions import SENTENCE, Mentions
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.estimators.base import PathLike
from jaxprompt.estimators.classifier import PromptClassifier
from jaxprompt.methods.core.component import WORDS_SLOT
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.knowprompt import KnowPrompt, VirtualWords
from jaxprompt.methods.ptr import Ptr
from jaxprompt.options import Options
from jaxprompt.strategies import prompting

_SUBJECT, _OBJECT = "{subject|keep:all}", "{object|keep:all}"
_PLAIN = {
    "relation": f"{{text}}{{sep}}{_SUBJECT} {{mask}} {_OBJECT}.",
    "typing": "{text} {entity|keep:all} is a {mask}.",
}
_PROMPTLESS = {"relation": "{text}", "typing": "{text}{sep}{entity|keep:all}"}
_TYPED = f"{{text}}{{sep}}{{soft}} {_SUBJECT} {{soft}} {{mask}} {{soft}} {_OBJECT} {{soft}}."
_COMPOSED = f"{{text}} the {{mask}} {_SUBJECT} {{mask}} {{mask}} {{mask}} the {{mask}} {_OBJECT}"


def options_for(kind: str, options: Options) -> Options:
    """Return `options` with the default method and template for `kind`, which is "relation" or "typing".

    `{text}` in a template is expanded into the fields that the sentence is split into around its entities.
    """
    method = compose(options.method or ("knowprompt" if kind == "relation" else "cloze"))
    words_from = method.filling(WORDS_SLOT)
    for part in method.parts:
        suits = part is not method.algorithm and (kind == "relation" or part.name not in (Ptr.name, KnowPrompt.name))
        part.require(suits, f"the kind {kind!r} is not supported")
    if method.framing.uses_mask and not (words_from or options.words):
        method = compose([*method.parts, VirtualWords()])
    usual = (_PLAIN if method.framing.uses_mask else _PROMPTLESS)[kind]
    if method.find(Ptr):
        usual = _COMPOSED
    elif (knowprompt := method.find(KnowPrompt)) and knowprompt.type_words:
        usual = _TYPED

    def spelled_out(template: Any) -> Any:
        if not isinstance(template, str):
            return list(map(spelled_out, template)) if isinstance(template, list | tuple) else template
        return re.sub(r"\{\{|\}\}|(\{text\})", lambda match: SENTENCE[kind] if match[1] else match[0], template)

    given = options.template if method.framing.uses_mask else None
    options = replace(options, method=list(method.parts), template=spelled_out(given or usual))
    if unknown := set(prompting.given_fields(options) or ()) - set(mentions.field_names(kind)):
        known = ["text", *mentions.ROLES[kind]]
        raise JaxpromptError(f"This kind of template has the fields {listing(known)}, and not {listing(unknown)}.")
    return options


class _MentionClassifier(PromptClassifier):
    _annotated = True

    def evaluate(self, X: Any, y: Any = None, **settings: Any) -> dict[str, Any]:
        """Evaluate the classifier on labelled rows, adding the micro-averaged F1.

        Args:
            X: the sentences and their entities.
            y: the true label of each row. By default, the labels are read from a column of `X`.
            **settings: `columns`, `mistakes`, `plot` and `target_accuracy`, as for `PromptClassifier.evaluate`.

        Returns:
            The dictionary of `PromptClassifier.evaluate`, with the micro-averaged F1 as `f1`. For relations, that score
            leaves out the class that means "no relation".

        Example:
            `extractor.evaluate("test.jsonl")["f1"]`
        """
        report = super().evaluate(X, y, **settings)
        return report | {"f1": report["micro_f1"]}

    def export(self, folder: PathLike) -> None:
        """Raise an error, because only a text classifier can be exported."""
        raise JaxpromptError("Only a text classifier can be exported.")

    def expected_names(self, columns: Columns | None = None) -> list[str]:
        return [*mentions.column_names(), *without_positions((columns or {}).values())]

    def _options(self, **changes: Any) -> Options:
        return options_for(self._kind, super()._options(**changes))

    def _dataset(
        self, table: Table, fields: Sequence[str] | None, labelled: bool, given: dict[str, Any], **sets: Any
    ) -> Dataset:
        return Mentions(self._kind, table, fields, labelled=labelled, **given)


class RelationExtractor(_MentionClassifier):
    """A `PromptClassifier` for the relation between two entities in a sentence.

    docs/entities.md describes the data formats.

    Args:
        **options: the parameters of `PromptClassifier`. The default method is "knowprompt", and a template can use
            `{text}`, `{subject}` and `{object}`.

    Returns:
        An unfitted relation extractor.

    Example:
        `RelationExtractor().fit("train.jsonl").predict("test.jsonl")`
    """

    _kind = "relation"


class EntityTyper(_MentionClassifier):
    """A `PromptClassifier` for the type of one entity in a sentence.

    docs/entities.md describes the data formats.

    Args:
        **options: the parameters of `PromptClassifier`. The default method is "cloze", and a template can use `{text}`
            and `{entity}`.

    Returns:
        An unfitted entity typer.

    Example:
        `EntityTyper().fit("train.jsonl").predict("test.jsonl")`
    """

    _kind = "typing"
