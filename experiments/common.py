"""What the scripts share."""

import os
from pathlib import Path

MODEL = "FacebookAI/roberta-base"
SMALL_MODEL = "distilbert/distilroberta-base"


def data_folder() -> Path:
    folder = os.environ.get("JAXPROMPT_DATA")
    if not folder or not Path(folder).is_dir():
        raise SystemExit("Skipped: JAXPROMPT_DATA does not name the folder of real data sets.")
    return Path(folder)
