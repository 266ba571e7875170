"""Saved results: the file and the folder that hold them, and the images behind them."""
