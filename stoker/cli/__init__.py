"""The `stoker` command, one module per subcommand."""
