"""The `inf2` and `trn1` targets. No other part of the package imports the Neuron SDK."""
