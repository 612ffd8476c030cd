"""Loads a fine-tuned folder with transformers alone, and has it write a story."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

folder = sys.argv[1]
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
prompt = model.story_prompt(words=["run", "shiny", "happy"], features=["Dialogue"])
print("\nReloaded with trust_remote_code=True:\n")
print(model.generate_text(tokenizer, prompt, seed=0))
