"""Runs one query over many files, writes each result as it comes, and resumes. See docs/reference/datasets.md."""
