"""Checks a real model through transformers: onchip against sdpa, generating and fine-tuning.

It downloads the model, and exits with 1 if the tokens differ or the losses part.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import onchip.transformers

QUESTIONS = [
    "Name three rivers.",
    "What is the capital of France, and which river runs through it?",
    "Write one sentence that explains to a child why the sky is blue by day and red at sunset.",
]
LOSS_TOLERANCE = 1e-3
"""Of the loss. It suits float32, in which the two differ only by the order of their sums."""


def generate(model: Any, tokenizer: Any, count: int) -> torch.Tensor:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    tokens = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    return tokens[:, -count:]


def fine_tune(model: Any, tokenizer: Any, steps: int, length: int) -> list[float]:
    """Trains every weight on two rows a step, of which the second is padded on the right."""
    text = Path(__file__).with_name("prose.txt").read_text()
    rows = torch.tensor(tokenizer(text)["input_ids"]).unfold(0, length, length).to(model.device)
    mask = torch.ones_like(rows[:2])
    mask[1, length * 3 // 4 :] = 0
    optimiser = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)
    losses = []
    for step in range(steps):
        # Few rows, so that they come round again and the loss has to fall.
        tokens = rows[:8].roll(-2 * step, 0)[:2]
        labels = tokens.masked_fill(mask == 0, -100)
        loss = model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=32, help="to generate for each question")
    parser.add_argument("--steps", type=int, default=20, help="of fine-tuning")
    parser.add_argument("--length", type=int, default=32, help="of a row in fine-tuning")
    args = parser.parse_args()

    onchip.transformers.register()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokens, losses = [], []
    for implementation in ("sdpa", "onchip"):
        model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation=implementation)
        model.to(args.device, torch.float32)
        tokens.append(generate(model, tokenizer, args.tokens))
        losses.append(fine_tune(model, tokenizer, args.steps, args.length))
        report = onchip.last_report()
        print(f"{implementation}: onchip's last kernel is {report and report.kernel}", flush=True)

    same = int((tokens[0] == tokens[1]).sum())
    print(f"{same} of {tokens[0].numel()} greedy tokens are the same")
    print("step      sdpa    onchip")
    for step, (theirs, ours) in enumerate(zip(*losses, strict=True)):
        print(f"{step + 1:4} {theirs:9.6f} {ours:9.6f}")
    apart = (torch.tensor(losses[1]) / torch.tensor(losses[0]) - 1).abs().max().item()
    print(f"the losses differ by at most {apart:.1e} of their size")
    return int(same < tokens[0].numel() or not apart <= LOSS_TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
