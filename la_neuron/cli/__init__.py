"""The `la-neuron` command. `main.COMMANDS` says which module holds each subcommand."""
