"""Draws a finished report. A view reads the report and nothing else."""
