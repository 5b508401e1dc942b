"""Groups of subcommands. Each module has a `register(app)`, and imports heavy code only when it runs."""
