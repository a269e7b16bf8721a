"""The texts that stand for each class: its label words, its name and its description."""

from collections.abc import Sequence

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.prompts.class_names import words_from_names
from jaxprompt.strategies.training_data import TrainingData

ClassTexts = Sequence[Sequence[str]]


def label_words(data: TrainingData) -> ClassTexts | None:
    """Return each class's answers to a prompt: the user's words, or else its name, or else its description."""
    if data.words:
        return list(data.words.values())
    names = words_from_names(data.classes)
    if not names and data.descriptions:
        if bare := [label for label, description in data.descriptions.items() if not description]:
            raise JaxpromptError(f"The class names {listing(bare)} do not say what they mean. Describe each class.")
        names = list(data.descriptions.values())
    return [(name,) for name in names] if names else None


def class_texts(data: TrainingData) -> ClassTexts | None:
    """Return the texts that are read as examples of each class, which are its label words and its description."""
    words = label_words(data)
    if not (words and data.descriptions):
        return words
    both = zip(words, data.descriptions.values(), strict=True)
    return [tuple(dict.fromkeys(filter(None, [*choices, description]))) for choices, description in both]
