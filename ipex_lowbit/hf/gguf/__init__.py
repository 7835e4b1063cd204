"""Opens GGUF files. Nothing but the file itself, with its other shards, has a say in the result."""
