"""The arithmetic of one training step: forward pass, loss and optimizer."""
