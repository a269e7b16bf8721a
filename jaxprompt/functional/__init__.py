"""Pure array functions. They need JAX alone, and work under `jit`, `grad`, `vmap`, `pmap` and `shard_map`."""

from jaxprompt.functional.calibration import calibrate, content_free_prior, label_model_logits, label_model_start
from jaxprompt.functional.contrastive import supcon_features, supcon_loss
from jaxprompt.functional.ensembling import (
    accuracy_weights,
    average_log_probs,
    distillation_loss,
    ensemble_loss,
    input_weights,
    learn_weights,
    mix_log_probs,
    top_k_weights,
    vote_log_probs,
)
from jaxprompt.functional.extraction import ptr_loss, ptr_scores, structured_loss
from jaxprompt.functional.knn import knn_interpolate, knn_log_probs, knn_search
from jaxprompt.functional.knowledge import kpt_logits, sharpened_targets, word_relevance
from jaxprompt.functional.prompt_encoders import lstm_prompt, mlp_prefixes
from jaxprompt.functional.retrieval import knn_guided_loss, knn_search_by_class, neural_demonstrations
from jaxprompt.functional.searching import global_entropy, hotflip_scores, local_entropy, token_log_probs, word_set_loss
from jaxprompt.functional.selection import cut_statistic, select_confident
from jaxprompt.functional.verbalizing import class_mean_weights, fluency_loss, soft_verbalizer_logits, verbalizer_loss

__all__ = [
    "accuracy_weights",
    "average_log_probs",
    "calibrate",
    "class_mean_weights",
    "content_free_prior",
    "cut_statistic",
    "distillation_loss",
    "ensemble_loss",
    "fluency_loss",
    "global_entropy",
    "hotflip_scores",
    "input_weights",
    "knn_guided_loss",
    "knn_interpolate",
    "knn_log_probs",
    "knn_search",
    "knn_search_by_class",
    "kpt_logits",
    "label_model_logits",
    "label_model_start",
    "learn_weights",
    "local_entropy",
    "lstm_prompt",
    "mix_log_probs",
    "mlp_prefixes",
    "neural_demonstrations",
    "ptr_loss",
    "ptr_scores",
    "select_confident",
    "sharpened_targets",
    "soft_verbalizer_logits",
    "structured_loss",
    "supcon_features",
    "supcon_loss",
    "token_log_probs",
    "top_k_weights",
    "verbalizer_loss",
    "vote_log_probs",
    "word_relevance",
    "word_set_loss",
]
