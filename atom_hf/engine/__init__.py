"""A CPU decoder for Llama models, on Numba. `generate_text` finds it through an entry point."""
