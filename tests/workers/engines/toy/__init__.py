"""An engine that needs only numpy, so that tests of processes start quickly."""
