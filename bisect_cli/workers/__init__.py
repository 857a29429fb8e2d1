"""Processes, environments and the store of traces."""
