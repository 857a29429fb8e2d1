"""Any Python model as an engine."""
