"""Ranks labels for a picture with SigLIP."""

from common import load, parser_for
from PIL import Image
from transformers import AutoProcessor

from ipex_lowbit import AutoModel, explain

parser = parser_for(__doc__, "google/siglip-base-patch16-224", "sym_int8")
parser.add_argument("image")
parser.add_argument("--labels", nargs="+", default=["a cat", "a rocket", "a cup of coffee", "an astronaut"])
args = parser.parse_args()

model, processor = load(AutoModel, args), AutoProcessor.from_pretrained(args.model)
texts = [f"This is a photo of {label}." for label in args.labels]
inputs = processor(text=texts, images=Image.open(args.image).convert("RGB"), padding="max_length", return_tensors="pt")
scores = model(**inputs.to(model.device)).logits_per_image[0].float().sigmoid().tolist()
for score, label in sorted(zip(scores, args.labels, strict=True), reverse=True):
    print(f"{score:.2%}  {label}")
print(explain(model))
