"""Runs a model that is too large for one Arc card on two: torchrun --nproc-per-node 2 two_cards.py

Each rank takes the card xpu:LOCAL_RANK. With a CPU build of torch, the ranks run on the CPU.
"""

import argparse

import torch
from transformers import AutoTokenizer, TextStreamer
from transformers.distributed import DistributedConfig

from ipex_lowbit import AutoModelForCausalLM, explain

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen3-32B")
parser.add_argument("--low-bit", default="sym_int4")
parser.add_argument("--prompt", default="Why is the sky blue?")
parser.add_argument("--max-new-tokens", type=int, default=256)
args = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(
    args.model,
    load_in_low_bit=args.low_bit,
    distributed_config=DistributedConfig(tp_size=2),
)
tokenizer, is_first = AutoTokenizer.from_pretrained(args.model), torch.distributed.get_rank() == 0
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": args.prompt}], add_generation_prompt=True, return_tensors="pt"
)
# Every rank makes the same call and gets the same tokens, and one prints them.
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if is_first else None
model.generate(**inputs.to(model.device), max_new_tokens=args.max_new_tokens, streamer=streamer)
if is_first:
    print(explain(model))
torch.distributed.destroy_process_group()
