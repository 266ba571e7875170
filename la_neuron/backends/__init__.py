"""Where the graphs run. Each back end implements `protocol.Backend`."""
