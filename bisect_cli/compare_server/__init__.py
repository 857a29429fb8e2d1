"""A comparison with a server. It cannot be forced, so it leads, and the trusted side follows its tokens."""
