"""After a fault is found: its causes, its names, and further runs that confirm it."""
