"""Where a model made of modules makes its tensors and keeps its state, whichever library runs it."""
