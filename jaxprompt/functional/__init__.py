"""Pure array functions. They need JAX alone, and work under `jit`, `grad`, `vmap`, `pmap` and `shard_map`."""

from jaxprompt.functional.contrastive import supcon_loss
from jaxprompt.functional.ensembling import average_log_probs
from jaxprompt.functional.knn import knn_interpolate, knn_log_probs, knn_search
from jaxprompt.functional.verbalizing import class_mean_weights, verbalizer_loss

__all__ = [
    "average_log_probs",
    "class_mean_weights",
    "knn_interpolate",
    "knn_log_probs",
    "knn_search",
    "supcon_loss",
    "verbalizer_loss",
]
