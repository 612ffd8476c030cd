"""The code that travels with every checkpoint. It needs only torch and transformers."""
