"""The subcommands that are written in Python."""
