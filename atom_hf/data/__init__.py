"""Files, hub data sets and rows in memory, to token ids with a loss mask."""
