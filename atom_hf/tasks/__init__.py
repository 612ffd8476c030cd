"""Using a model as it was trained: chat, classification, and a file of rows."""
