"""Finds out which routes a model suits."""

from typing import Any

from ..hf.sentence_files import SentenceFiles
from ..prompts import Prompter
from ..report import explain
from ..speech import takes_speech
from .chat import Chats
from .completions import Completions
from .embeddings import Embeddings
from .metrics import Metrics
from .options import Options
from .pooling import pooling_of
from .text.generator import Generator
from .transcriptions import Transcriptions
from .worker import Worker


def _is_text_encoder(model: Any) -> bool:
    has_own_task = model.base_model is not model and not type(model).__name__.endswith("ForMaskedLM")
    return model.main_input_name == "input_ids" and not (hasattr(model.config, "vision_config") or has_own_task)


class Service:
    chats: Chats | None = None
    completions: Completions | None = None
    embeddings: Embeddings | None = None
    transcriptions: Transcriptions | None = None
    context: int | None = None

    def __init__(
        self, model: Any, processor: Any, sentence_files: SentenceFiles | None, options: Options, metrics: Metrics
    ) -> None:
        self.worker = worker = Worker()
        facts = {"name": options.model_name, "backend": explain(model).backend}
        if takes_speech(model):
            self.transcriptions, self.advice = Transcriptions(model, processor, worker), "Use /v1/audio/transcriptions."
        elif model.can_generate() and model.main_input_name == "input_ids":
            generator = Generator(model, Prompter(processor), options, worker, metrics)
            self.completions, self.context = Completions(generator, options.model_name), generator.context
            self.advice = "It has no chat template. Use /v1/completions."
            facts["decode_loop"] = "engine" if generator.has_engine else "transformers"
            if generator.prompter.chat_template:
                self.chats = Chats(generator, options.model_name)
                self.advice = "Use /v1/chat/completions or /v1/completions."
        elif _is_text_encoder(model):
            pooling = pooling_of(sentence_files)
            self.embeddings = Embeddings(model, Prompter(processor), pooling, options, worker, metrics)
            self.context, self.advice = self.embeddings.context, "Use /v1/embeddings."
        else:
            raise ValueError(f"{type(model).__name__} neither generates text, embeds text nor transcribes speech")
        metrics.model.info(facts)
