"""Constrained decoding: answers that are one of some choices, or JSON that fits a schema."""
