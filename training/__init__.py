"""One harness on the Hugging Face `Trainer`: pre-training, continued pre-training and SFT."""
