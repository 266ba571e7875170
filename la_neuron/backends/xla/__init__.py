"""The `cpu` target: graphs traced and run by torch-xla, the tracer that Neuron uses too."""
