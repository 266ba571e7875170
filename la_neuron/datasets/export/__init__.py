"""Turns saved results into other formats, with no model. docs/reference/datasets.md is the manual."""
