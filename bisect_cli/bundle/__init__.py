"""A bug report as one zip file: writing one that is safe to share, and opening a stranger's."""
