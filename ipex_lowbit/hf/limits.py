"""The largest sizes that a config.json or a GGUF header may claim. Each is well above any published model's."""

MAX_LAYERS = 1 << 10
MAX_HEADS = 1 << 16
MAX_EXPERTS = 1 << 21
MAX_LABELS = 1 << 16
MAX_VOCABULARY = 1 << 24
MAX_POSITIONS = 1 << 31
