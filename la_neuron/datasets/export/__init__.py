"""Filters, corrects and tracks saved results, and hands them to a writer of `formats/`."""
