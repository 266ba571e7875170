"""Runs many requests on one back end: slots, shared prefixes and continuous batching."""
