"""Runs one question over many files, writes each result as it comes, and resumes. docs/datasets.md is the manual."""
