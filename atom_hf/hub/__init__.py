"""Model cards, and uploading to the Hugging Face hub."""
