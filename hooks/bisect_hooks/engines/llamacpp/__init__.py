"""A GGUF on the user's own build of llama.cpp, read through its evaluation callback."""
