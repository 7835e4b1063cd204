"""Streams a chat model's answer."""

from common import load, parser_for
from transformers import AutoTokenizer, TextStreamer

from ipex_lowbit import AutoModelForCausalLM, explain

parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "sym_int8")
parser.add_argument("--prompt", default="What is the capital of France?")
args = parser.parse_args()

model, tokenizer = load(AutoModelForCausalLM, args), AutoTokenizer.from_pretrained(args.model)
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": args.prompt}], add_generation_prompt=True, return_tensors="pt"
)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(model.device), max_new_tokens=64, streamer=streamer)
print(explain(model))
