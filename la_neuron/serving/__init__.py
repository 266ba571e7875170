"""The HTTP server. One front process holds the port and never loads the model; each replica is a process of its own.

A request goes app → exchange → bodies → admission → pool → replica → (another process) worker, and back by replies.
"""
