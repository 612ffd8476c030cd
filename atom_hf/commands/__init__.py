"""The commands, a module for each group. Each adds its own parsers."""
