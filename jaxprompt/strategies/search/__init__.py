"""Searches for templates, label words and trigger words."""
