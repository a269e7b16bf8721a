"""The standard few-shot tasks and their splits."""
