"""Writes smollm2-attention.safetensors: what one attention layer of a real model is given.

Needs torch, transformers and safetensors, and downloads the model (269 MB) on its first run.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 15
# Not a multiple of any tile, so that the file exercises the kernels' edges too.
TOKENS = 150
TEXT = (
    "The ferry left the island at six, before the bakery had opened, and Mara stood at the rail "
    "with the parcel under her coat. Her grandfather had kept the lighthouse for forty years, and "
    "in all that time he had written down the weather twice a day: wind, cloud, the height of the "
    "swell, and now and then a bird he did not know. The museum on the mainland wanted the "
    "notebooks. A scientist there had said that such records were rare, and that they might show "
    "how the winters had changed. Mara had read them all in a week. Near the end of the last one, "
    "between a gale and a fog, she had found her own name and the hour of her birth. She thought "
    "about keeping that notebook. Then the harbour came into view, and she tied the string again."
)


def main() -> None:
    captured = {}

    def capture(module: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if module.layer_idx == LAYER:
            for name, tensor in zip("qkv", arguments, strict=False):
                captured[name] = tensor.transpose(1, 2).contiguous()
        return sdpa_attention_forward(module, *arguments, **keywords)

    AttentionInterface.register("capture", capture)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16, attn_implementation="capture"
    )
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens[:, :TOKENS])

    metadata = {
        "model": MODEL,
        "credit": "SmolLM2 is by Hugging Face, under the Apache License 2.0",
        "content": f"q, k and v of layer {LAYER} after RoPE, as [batch, tokens, heads, head size]",
    }
    path = Path(__file__).with_name("smollm2-attention.safetensors")
    save_file(captured, path, metadata)
    print(path, {name: list(tensor.shape) for name, tensor in captured.items()})


if __name__ == "__main__":
    main()
