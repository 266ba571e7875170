"""The HTTP server. One front process holds the port and never loads the model, so /ping answers whatever the model is
doing. Each replica is a spawned process with one detector, on its own NeuronCores or GPU.

A request goes app → handler → requests → service → replicas → (another process) replica_worker, and its events come
back to be shaped by replies or openai_chat. The front and a replica exchange pickled messages over a socket pair.

A replica sends a heartbeat four times a second. If it dies, falls silent or stays too long in one pass, the front fails
its requests and starts another. Only replicas open PDFs, as a damaged one can crash the library that reads it.
"""
