"""SetFit with its defaults, but for the most steps that it may take. A pair of texts is joined by the separator."""

import math
import time
from collections import Counter

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments
from whole_fit import WORK, report

model = SetFitModel.from_pretrained("sentence-transformers/paraphrase-mpnet-base-v2")
separator = f" {model.model_body.tokenizer.sep_token} "
train, test = ([separator.join(texts) for texts in WORK[part]] for part in ("train", "test"))

# By default it makes one pass over all pairs, with the rarer kind repeated to match the other.
alike = sum(count * (count + 1) // 2 for count in Counter(WORK["labels"]).values())
pairs = 2 * max(alike, len(train) * (len(train) + 1) // 2 - alike)
default_steps = math.ceil(pairs / TrainingArguments.batch_size[0])
steps = min(default_steps, WORK["most_steps"] or default_steps)

arguments = TrainingArguments(
    output_dir=f"{WORK['folder']}-checkpoints",
    save_strategy="no",
    report_to="none",
    max_steps=steps if steps < default_steps else -1,
)
trainer = Trainer(
    model=model, args=arguments, train_dataset=Dataset.from_dict({"text": train, "label": WORK["labels"]})
)
began = time.perf_counter()
trainer.train_embeddings(train, WORK["labels"], args=arguments)
step_seconds = (time.perf_counter() - began) / steps
trainer.train_classifier(train, WORK["labels"], args=arguments)
model.save_pretrained(WORK["folder"])
report(
    lambda: model.predict_proba(test, as_numpy=True),
    steps=steps,
    default_steps=default_steps,
    step_seconds=step_seconds,
)
