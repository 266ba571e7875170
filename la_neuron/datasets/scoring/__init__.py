"""Scores boxes against the truth: class by class, or as the official evaluation does. Both rest on `matching`."""
