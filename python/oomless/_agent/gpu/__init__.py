"""What is recorded to explain a GPU's death: where tensors were put, and each refused request."""
