"""The `la-neuron` command."""
