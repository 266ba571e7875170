"""A module for each subcommand, with its `add_arguments` and its `run`."""
