"""Any transformers causal language model, unedited, through its own `generate`."""
