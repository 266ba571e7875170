"""The `inf2`, `trn1` and `trn2` targets. No other part of the package imports the Neuron SDK."""
