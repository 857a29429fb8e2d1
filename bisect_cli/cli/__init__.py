"""Thin typer commands on `bisect_cli.api`."""
