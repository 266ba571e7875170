"""Where the graphs run. Each back end implements `base.Backend`."""
