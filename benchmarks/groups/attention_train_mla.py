"""Attention forward plus backward with head dims 192 and 128, as in DeepSeek's latent attention."""

from benchmarks.attention import Shape
from benchmarks.groups.attention_train import train_row

ROWS = [
    train_row(Shape(2, 4096, heads, kv_heads, 192, causal=True, own_v_dim=128))
    for heads, kv_heads in ((16, 16), (32, 8))
]
