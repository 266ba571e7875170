"""Scores a model on labelled images, as the official evaluation does. See docs/reference/official.md."""
