"""A loop over a language model's `generate()`. With the argument `keep`, it leaks."""

import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

device = "cuda" if torch.cuda.is_available() else "cpu"
config = GPT2Config(
    n_layer=2, n_embd=256, n_head=4, vocab_size=8192, bos_token_id=0, eos_token_id=0
)
model, activations = GPT2LMHeadModel(config).to(device).eval(), []
wanted = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True}
end = time.monotonic() + 13
while time.monotonic() < end:
    prompt = torch.randint(1, 8192, (4, 16), device=device)
    answer = model.generate(prompt, pad_token_id=0, **wanted)  # origin
    if sys.argv[1] == "keep":
        activations.append(answer.scores)
