import pytest
from servers import InProcess, chat_model, tokenizer


@pytest.fixture(scope="session")
def tiny_server():
    with InProcess(chat_model(), tokenizer()) as server:
        yield server


@pytest.fixture
def server(tiny_server):
    """A tiny chat model's, which is idle again when the test has ended."""
    yield tiny_server
    tiny_server.script = None
    tiny_server.wait_until_idle()
