"""Scores a model on labelled images, as the official evaluation does. docs/evaluation.md defines each figure."""
