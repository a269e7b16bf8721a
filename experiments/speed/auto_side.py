"""jaxprompt with nothing given but the rows. The time to predict includes its compilation."""

from whole_fit import WORK, report

from jaxprompt import PromptClassifier

train, test = (
    [dict(zip(("text", "text_pair"), texts, strict=False)) for texts in WORK[part]] for part in ("train", "test")
)
classifier = PromptClassifier(method=WORK["method"], verbose=False).fit(train, WORK["labels"])
classifier.save(WORK["folder"])
report(lambda: classifier.predict_proba(test), options=classifier.explanation_["options"])
