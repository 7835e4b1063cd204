"""A stand-in for OpenGVLab's remote-code InternViT: the same class names, attributes and arithmetic."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutput


class InternVisionConfig(PreTrainedConfig):
    model_type = "intern_vit_6b"
    hidden_size: int = 72
    intermediate_size: int = 100
    num_attention_heads: int = 3
    num_hidden_layers: int = 2
    patch_size: int = 7
    image_size: int = 28
    qk_normalization: bool = True
    norm_type: str = "rms_norm"


class InternRMSNorm(nn.Module):
    def __init__(self, size, eps=1e-6):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(size)), eps

    def forward(self, x):
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=self.variance_epsilon).to(x.dtype)


class InternAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        size, self.num_heads, self.qk_normalization = (
            config.hidden_size,
            config.num_attention_heads,
            config.qk_normalization,
        )
        self.scale = (size // self.num_heads) ** -0.5
        self.qkv, self.proj = nn.Linear(size, 3 * size), nn.Linear(size, size)
        if self.qk_normalization:
            self.q_norm, self.k_norm = InternRMSNorm(size), InternRMSNorm(size)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.qk_normalization:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (each.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for each in (q, k, v))
        return self.proj(((q * self.scale @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


class InternMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.act = ACT2FN["gelu"]
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class InternVisionEncoderLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        norm = InternRMSNorm if config.norm_type == "rms_norm" else nn.LayerNorm
        self.attn, self.mlp = InternAttention(config), InternMLP(config)
        self.norm1, self.norm2 = norm(config.hidden_size), norm(config.hidden_size)
        self.ls1, self.ls2 = (nn.Parameter(torch.ones(config.hidden_size)) for _ in range(2))

    def forward(self, hidden_states):
        hidden_states = hidden_states + self.attn(self.norm1(hidden_states)) * self.ls1
        return hidden_states + self.mlp(self.norm2(hidden_states)) * self.ls2


class InternVisionModel(PreTrainedModel):
    config_class = InternVisionConfig
    main_input_name = "pixel_values"

    def __init__(self, config):
        super().__init__(config)
        side = config.image_size // config.patch_size
        self.patch_embedding = nn.Conv2d(3, config.hidden_size, config.patch_size, config.patch_size)
        self.position_embedding = nn.Parameter(torch.zeros(1, config.hidden_size, side, side))
        self.layers = nn.ModuleList(InternVisionEncoderLayer(config) for _ in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, pixel_values):
        patches = self.patch_embedding(pixel_values)
        positions = F.interpolate(self.position_embedding.float(), patches.shape[2:], mode="bicubic")
        x = (patches + positions.to(patches.dtype)).flatten(2).transpose(1, 2)
        for layer in self.layers:
            x = layer(x)
        return BaseModelOutput(last_hidden_state=x)
