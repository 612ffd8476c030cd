"""Checkpoints in layouts other than the standard folder."""
