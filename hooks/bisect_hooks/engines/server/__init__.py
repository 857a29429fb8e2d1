"""A running server, by its address. It is asked from the command's own process, and has no worker."""
