"""Finds out which routes a model suits."""

from typing import Any

from ..hf.sentence_files import SentenceFiles
from ..prompts import Prompter
from ..report import explain
from ..speech import takes_speech
from .chat import ChatRoute
from .completions import CompletionRoute
from .embeddings import EmbeddingRoute
from .metrics import Metrics
from .options import Options
from .pooling import pooling_of
from .text.model import TextModel
from .transcriptions import TranscriptionRoute
from .worker import Worker


def _is_text_encoder(model: Any) -> bool:
    has_own_task = model.base_model is not model and not type(model).__name__.endswith("ForMaskedLM")
    return model.main_input_name == "input_ids" and not (hasattr(model.config, "vision_config") or has_own_task)


class Service:
    chats: ChatRoute | None = None
    completions: CompletionRoute | None = None
    embeddings: EmbeddingRoute | None = None
    transcriptions: TranscriptionRoute | None = None
    context: int | None = None

    def __init__(
        self, model: Any, processor: Any, sentence_files: SentenceFiles | None, options: Options, metrics: Metrics
    ) -> None:
        self.worker = worker = Worker()
        facts = {"name": options.model_name, "backend": explain(model).backend}
        if takes_speech(model):
            self.transcriptions, self.advice = (
                TranscriptionRoute(model, processor, worker),
                "Use /v1/audio/transcriptions.",
            )
        elif model.can_generate() and model.main_input_name == "input_ids":
            text_model = TextModel(model, Prompter(processor), options, worker, metrics)
            self.completions, self.context = CompletionRoute(text_model, options.model_name), text_model.context
            self.advice = "It has no chat template. Use /v1/completions."
            facts["decode_loop"] = "engine" if text_model.has_engine else "transformers"
            if text_model.prompter.chat_template:
                self.chats = ChatRoute(text_model, options.model_name)
                self.advice = "Use /v1/chat/completions or /v1/completions."
        elif _is_text_encoder(model):
            pooling = pooling_of(sentence_files)
            self.embeddings = EmbeddingRoute(model, Prompter(processor), pooling, options, worker, metrics)
            self.context, self.advice = self.embeddings.context, "Use /v1/embeddings."
        else:
            raise ValueError(f"{type(model).__name__} neither generates text, embeds text nor transcribes speech")
        metrics.model.info(facts)
