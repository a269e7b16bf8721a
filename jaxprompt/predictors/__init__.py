"""Predictors take rows and return scores. Each kind can save and restore itself."""
