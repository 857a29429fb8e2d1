"""Types, traces, taps and the worker: the standard library and numpy only."""
