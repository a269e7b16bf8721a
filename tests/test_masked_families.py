"""ModernBERT and MPNet beside PyTorch."""

import json

import pytest
from conftest import FIXTURES, LABELS, QUICK, TEXTS, WORDS
from numpy.testing import assert_allclose

from jaxprompt import PromptClassifier
from jaxprompt.methods.core.sentence_encoder import embed_sentences

REFERENCES = json.loads((FIXTURES / "families/masked-references.json").read_text())
REAL = [pytest.mark.real, pytest.mark.thorough]


@pytest.mark.parametrize("name", ["modernbert", "mpnet", pytest.param("answerdotai/ModernBERT-base", marks=REAL)])
def test_label_words_match_pytorch(name, family):
    classifier = PromptClassifier(
        name if "/" in name else family(name), "{text} It was {mask}", WORDS, precision="float32"
    )
    logits = classifier._predictor(["text"]).logits([{"text": text} for text in REFERENCES["texts"]])
    assert_allclose(logits, REFERENCES[name], atol=1e-3 if "/" in name else 1e-4)


@pytest.mark.real
@pytest.mark.thorough
def test_mpnets_sentence_embeddings_match_pytorch():
    name = "sentence-transformers/paraphrase-mpnet-base-v2"
    assert_allclose(embed_sentences(name, None, REFERENCES["texts"])[:, :16], REFERENCES[name], atol=1e-4)


def test_modernbert_learns_and_is_saved(family, tmp_path):
    fitted = PromptClassifier(**QUICK | {"model": family("modernbert")}, words=WORDS, train_layers=2).fit(TEXTS, LABELS)
    fitted.save(tmp_path)
    assert PromptClassifier.load(tmp_path).score(TEXTS, LABELS) == 1
