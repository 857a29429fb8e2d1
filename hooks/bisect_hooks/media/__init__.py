"""Images and sounds, read in the same way for the command and for every engine."""
