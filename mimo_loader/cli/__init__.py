"""The `mimo-loader` command. Each subcommand is a module with `add_flags(parser)` and `run(args)`."""
