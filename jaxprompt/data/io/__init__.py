"""Readers for each file format, and atomic writing."""
