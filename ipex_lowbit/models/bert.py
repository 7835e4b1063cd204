"""BERT, RoBERTa, XLM-R, DistilBERT and MPNet, which norm after each sum; and ModernBERT."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Layer, Norm, Sublayer
from .registry import describes


def _feed_forward(layer: Any) -> Sublayer[MLP]:
    mlp = MLP(layer.intermediate.dense, layer.output.dense, layer.intermediate.intermediate_act_fn)
    return Sublayer(None, mlp, sum_norm=Norm.of(layer.output.LayerNorm))


def _attention(block: Any, source: Any) -> Sublayer[Attention]:
    attn = block.self
    qkv, layer_idx = (attn.query, attn.key, attn.value), attn.layer_idx if attn.config.is_decoder else None
    op = Attention(
        qkv, block.output.dense, attn.attention_head_size, attn.scaling, attn.is_causal, layer_idx, source=source
    )
    return Sublayer(None, op, sum_norm=Norm.of(block.output.LayerNorm))


@describes("BertLayer", "RobertaLayer", "XLMRobertaLayer", "CamembertLayer", package="transformers")
def bert(layer: Any) -> Layer:
    cross = [_attention(layer.crossattention, "cross")] if layer.add_cross_attention else []
    return Layer([_attention(layer.attention, "self"), *cross, _feed_forward(layer)])


@describes("TransformerBlock", package="transformers.models.distilbert")
def distilbert(layer: Any) -> Block:
    attn, ffn = layer.attention, layer.ffn
    qkv = (attn.q_lin, attn.k_lin, attn.v_lin)
    attention = Attention(qkv, attn.out_lin, attn.attention_head_size, attn.scaling, attn.is_causal)
    return Block(
        attention=Branch(None, attention, sum_norm=Norm.of(layer.sa_layer_norm)),
        mlp=Branch(None, MLP(ffn.lin1, ffn.lin2, ffn.activation), sum_norm=Norm.of(layer.output_layer_norm)),
    )


@describes("MPNetLayer", package="transformers")
def mpnet(layer: Any) -> Block:
    """Its `position_bias` is added to the scores."""
    attn, size = layer.attention.attn, layer.attention.attn.attention_head_size
    attention = Attention((attn.q, attn.k, attn.v), attn.o, size, size**-0.5, causal=False)
    return Block(Branch(None, attention, sum_norm=Norm.of(layer.attention.LayerNorm)), _feed_forward(layer))


@describes("ModernBertEncoderLayer", package="transformers")
def modernbert(layer: Any) -> Block:
    attn, mlp = layer.attn, layer.mlp
    window = layer.config.sliding_window + 1 if layer.attention_type == "sliding_attention" else None
    attention = Attention((attn.Wqkv,), attn.Wo, attn.head_dim, attn.head_dim**-0.5, attn.is_causal, window=window)
    return Block(
        attention=Branch(Norm.if_any(layer.attn_norm), attention),
        mlp=Branch(Norm.of(layer.mlp_norm), MLP(mlp.Wi, mlp.Wo, mlp.act, packed_gate=True)),
    )
