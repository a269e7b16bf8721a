"""SetFit with its defaults: `download`, `fit TRAIN.tsv FOLDER` or `evaluate TEST.tsv FOLDER`."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

ENCODER = "sentence-transformers/paraphrase-mpnet-base-v2"

if sys.argv[1] == "download":
    SetFitModel.from_pretrained(ENCODER)
    sys.exit()

command, file, folder = sys.argv[1:]
rows = [line.split("\t") for line in Path(file).read_text().splitlines()[1:]]
texts, labels = [text for text, _ in rows], [int(label) for _, label in rows]
if command == "fit":
    model = SetFitModel.from_pretrained(ENCODER)
    arguments = TrainingArguments(output_dir=f"{folder}-checkpoints", save_strategy="no", report_to="none")
    Trainer(model=model, args=arguments, train_dataset=Dataset.from_dict({"text": texts, "label": labels})).train()
    model.save_pretrained(folder)
else:
    predicted = SetFitModel.from_pretrained(folder).predict(texts, as_numpy=True)
    print(json.dumps({"accuracy": float((predicted == labels).mean())}))
