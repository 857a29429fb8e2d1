"""LiteRT: a .tflite, alone or in a bundle, on the CPU or the GPU accelerator."""
