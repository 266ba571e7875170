"""Reads a model in the layout of the release: config, tokenizer and weights. No remote code runs."""
