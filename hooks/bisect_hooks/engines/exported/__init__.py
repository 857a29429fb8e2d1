"""What `onnx` and `openvino` share: reading a graph, finding its layers and weights, and driving it."""
