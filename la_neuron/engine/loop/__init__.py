"""Runs many requests on one back end, by continuous batching. Each step is: schedule, run, record."""
