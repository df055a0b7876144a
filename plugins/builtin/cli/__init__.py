"""The `olane` command. `olane.plugins.cli.support` helps to write a sub-command."""
