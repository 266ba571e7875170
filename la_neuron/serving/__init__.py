"""The HTTP server. One front process holds the port and never loads the model; each replica is a process of its own.

A request goes app → invocation → requests → service → replicas → (another process) worker, and back the same way.
"""
