"""Files -> records -> token ids and labels -> batches."""
