"""Encodes pictures with SigLIP or InternViT, shared out over the ranks of `torchrun` or `accelerate launch`."""

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from common import load, parser_for
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoImageProcessor

from ipex_lowbit import AutoModel

parser = parser_for(__doc__, "google/siglip-base-patch16-224", "sym_int8")
parser.add_argument("images", nargs="+")
parser.add_argument("--output", default="embeddings.safetensors")
parser.add_argument(
    "--trust-remote-code", action="store_true", help="run the checkpoint's own code, as InternViT needs"
)
args = parser.parse_args()

state = PartialState(cpu=args.device == "cpu")
args.device = "cpu" if args.device == "cpu" else str(state.device)
model = load(AutoModel, args, trust_remote_code=args.trust_remote_code)
prepare = AutoImageProcessor.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
tower = getattr(model, "vision_model", getattr(model, "vision_tower", model))


def encode(path: str) -> torch.Tensor:
    inputs = prepare(images=Image.open(path).convert("RGB"), return_tensors="pt")
    output = tower(pixel_values=inputs["pixel_values"].to(model.device, model.dtype))
    pooled = output.get("pooler_output", output.last_hidden_state[:, 0])  # InternViT has a class token instead.
    return pooled.mean(0).float().cpu()


with state.split_between_processes(args.images) as share:
    embeddings = gather_object([encode(path) for path in share])
if state.is_main_process:
    save_file({"embeddings": torch.stack(embeddings)}, args.output)
    print(f"{len(embeddings)} embeddings from {state.num_processes} ranks are in {args.output}")
state.destroy_process_group()
