"""Answers a left-padded batch of questions through transformers. Needs torch and transformers.

``python examples/generate.py [MODEL]``. The default model is a download of 269 MB.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onchip.transformers

onchip.transformers.register()

name = (sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"])[0]
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="onchip").to(device, dtype)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")

questions = ["What is the capital of France?", "In one sentence, why is the sky blue by day?"]
chats = [[{"role": "user", "content": question}] for question in questions]
inputs = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
).to(device)
tokens = model.generate(**inputs, max_new_tokens=24, do_sample=False)
for answer in tokens[:, inputs["input_ids"].shape[1] :]:
    print(tokenizer.decode(answer, skip_special_tokens=True))
print("last kernel:", onchip.last_report().kernel)
