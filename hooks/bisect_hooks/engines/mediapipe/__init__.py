"""MediaPipe's older .bin: its weights and tokenizer, on the built-in decoder."""
