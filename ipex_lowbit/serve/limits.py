"""What one request may hold. docs/serving.md states each limit."""

BODY_BYTES = 32 << 20
BYTES_IN_FLIGHT = 256 << 20  # The bodies of all open requests together.
BODY_SECONDS = 60
JSON_VALUES = 1_000_000
CHARACTERS_PER_TOKEN = 16  # A text with more than this many for each token of the context is not even tokenized.

MESSAGES = 4096
CHOICES = 64
STOP_STRINGS, STOP_CHARACTERS = 16, 256
TOP_LOGPROBS = 20
LOGIT_BIASES = 1024
TOOLS = 128
SCHEMA_BYTES, SCHEMA_DEPTH, SCHEMA_OBJECTS = 64 << 10, 32, 1000
TOOL_SCHEMA_BYTES = 256 << 10  # Those of all its tools together.

IMAGES, IMAGE_PIXELS, IMAGE_ASPECT_RATIO = 8, 50_000_000, 200  # The pixels are those of all its images together.
IMAGE_REQUESTS_AT_ONCE = 4  # The others wait, and their images are not yet decoded.
AUDIO_SECONDS = 1800
EMBEDDING_INPUTS, EMBEDDING_TOKENS = 2048, 300_000

SHUTDOWN_SECONDS = 5
