"""Asks about a picture: SmolVLM, meta-llama/Llama-3.2-11B-Vision-Instruct or OpenGVLab/InternVL3-1B-hf."""

from common import load, parser_for
from PIL import Image
from transformers import AutoProcessor

from ipex_lowbit import AutoModelForImageTextToText, explain

parser = parser_for(__doc__, "HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("image")
parser.add_argument("--question", default="What is in this picture?")
args = parser.parse_args()

model, processor = load(AutoModelForImageTextToText, args), AutoProcessor.from_pretrained(args.model)
content = [{"type": "image", "image": Image.open(args.image).convert("RGB")}, {"type": "text", "text": args.question}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
output = model.generate(**inputs.to(model.device), max_new_tokens=48)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(explain(model))
