"""Arrays in, findings out. The judge knows no engine by name."""
