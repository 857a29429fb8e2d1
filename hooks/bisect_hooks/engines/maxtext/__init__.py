"""MaxText, through its own `MaxEngine`."""
