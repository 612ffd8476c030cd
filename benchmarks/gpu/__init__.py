"""Checks a GPU against the CPU, and times it beside the stock tools."""
