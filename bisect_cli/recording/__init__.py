"""Runs the sides: their requests, what each pass watches, and which rows get a closer look."""
