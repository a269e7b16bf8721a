"""Scores for predictions, and the reports that `evaluate` returns. Nothing here imports JAX."""
