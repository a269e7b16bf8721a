"""Saving a model to a folder, loading it again, and exporting it for PyTorch."""
