"""Turns saved results into other formats, with no model. docs/datasets.md is the manual."""
