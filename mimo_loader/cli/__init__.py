"""The `mimo-loader` command. `main` lists the subcommands, and `flags` makes their shared flags from the configs."""
