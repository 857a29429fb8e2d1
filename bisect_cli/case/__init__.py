"""Sides, settings and requests: what the user asked for, checked, before any engine starts."""
