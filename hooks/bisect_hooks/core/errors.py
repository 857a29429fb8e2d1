"""The one exception that a user is meant to read."""


class Refusal(Exception):
    """Something cannot be done as asked. The message names the cause and the way out, in a sentence or two."""
