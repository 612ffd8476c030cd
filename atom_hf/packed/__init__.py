"""The forward pass and loss over packed sequences, for training and for evaluation."""
