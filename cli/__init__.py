"""The command line. Modules here import lazily, so that each command starts quickly."""
