"""Opens GGUF files. The result depends only on the file and its other shards."""
