"""Continues a text with Phi, through an 8-bit KV cache."""

from common import load, parser_for
from transformers import AutoTokenizer

from ipex_lowbit import AutoModelForCausalLM, explain, optimize_model

parser = parser_for(__doc__, "microsoft/phi-2")
parser.add_argument("--prompt", default="Instruct: Why is the sky blue?\nOutput:")
args = parser.parse_args()

model = optimize_model(load(AutoModelForCausalLM, args), kv_cache="sym_int8")
tokenizer = AutoTokenizer.from_pretrained(args.model)
output = model.generate(**tokenizer(args.prompt, return_tensors="pt").to(model.device), max_new_tokens=64)
print(tokenizer.decode(output[0], skip_special_tokens=True))
print(explain(model))
