"""Reads true boxes, and pairs their images with results. See docs/reference/scoring-and-review.md."""
