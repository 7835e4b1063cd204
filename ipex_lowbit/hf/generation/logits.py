"""The logits for the next tokens of a `generate()` call: from the engine, or else from the model's own forward.

The two take turns on one cache. The forward runs a prompt that holds more than token ids, and every step after the
model has changed into something that the engine does not serve.
"""

from typing import Any

import torch
from torch import Tensor

from ... import transformers_internals as internals
from ...backends.ranks import RankGroup
from ...engine import DecodeBatch, Feed, Sequence, TokenHistory
from ...errors import Unsupported, WeightsMoved
from ...fusion.masks import PaddingMask
from ...fusion.model import CurrentPlan, ModelPlan, engine_slot
from ...kv.layer import KVLayer
from ...kv.recurrent import RecurrentView

_COLUMNS_AT_ONCE = 1056  # A prompt goes in chunks of this many, which bounds its scratch memory.


def _is_given(name: str, value: Any) -> bool:
    if name.endswith("token_type_ids") and isinstance(value, Tensor):
        return bool(value.any())
    return value is not None and not (isinstance(value, dict) and not value)


def _one_axis(positions: Any) -> tuple[Any, bool]:
    """Qwen's vision models give a token a position on each of three axes, which differ only within images.

    Returns one of them, and whether it stands for all.
    """
    if not isinstance(positions, Tensor) or positions.ndim != 3 or not positions.numel():
        return positions, True
    agree = (positions[-3:] == positions[-1]).all(0)
    if not agree[:, -1].all():
        raise Unsupported("the prompt ends inside an image")
    return positions[-1], bool(agree.all())


class LogitsSource:
    """Making one raises `Unsupported` if the engine cannot serve the model, the cache or the mask."""

    def __init__(
        self,
        model: Any,
        ids: Tensor,
        config: Any,
        arguments: dict[str, Any],
        runs_foreign_code: bool,
        ranks: RankGroup | None = None,
    ) -> None:
        """`runs_foreign_code` says whether code of the caller's runs between the steps. A sharded model has `ranks`."""
        self.ranks = ranks
        self.model, self.config, self.arguments, self.runs_foreign_code = model, config, arguments, runs_foreign_code
        self.history, self.current = TokenHistory(ids), CurrentPlan(model, runs_foreign_code)
        self.vocabulary = self.current.plan.description.head.out_features
        self.has_encoder = model.config.is_encoder_decoder
        mask, positions = (
            arguments.get("decoder_" * self.has_encoder + name) for name in ("attention_mask", "position_ids")
        )
        if self.has_encoder and (type(self.cache) is not internals.EncoderDecoderCache or self.cache.get_seq_length()):
            raise Unsupported("its decoder is not given an empty cache with two halves")
        if self.has_encoder and positions is None:
            positions = torch.arange(ids.shape[1])[None]
        positions, is_text = _one_axis(positions)
        if not isinstance(positions, Tensor) or positions.ndim != 2 or len(positions) not in (1, len(ids)):
            raise Unsupported("the positions are not one number for each token")
        if positions.is_floating_point() or (mask is not None and (mask.ndim != 2 or len(mask) != len(ids))):
            raise Unsupported("the positions are not whole numbers, or the mask is not one number for each token")
        chunk = config.prefill_chunk_size
        if chunk is not None and (chunk < 1 or self.current.plan.engine.angles_vary):
            raise Unsupported("prefill_chunk_size is not positive, or would change RoPE's angles")
        self.positions = positions.expand(len(ids), -1).tolist()
        self.padding = PaddingMask(mask, len(ids))
        self.mask_length = internals.unmasked_length(config) if mask is None else mask.shape[1]

        self._plan: ModelPlan | None = None  # The plan that the sequences are bound to.
        self._gave_up = False
        self._steps_sat_out = [0] * len(ids)  # The steps that each row has sat out, since it had finished.
        self._batch: DecodeBatch | None = None
        self._running: list[bool] | None = None
        self._cache_may_change = runs_foreign_code and internals.is_callers_cache(self.cache)
        self._recurrent_views: list[RecurrentView] = []
        if self._cache_may_change and self.current.plan.engine.stack.recurrents:
            raise Unsupported("the caller's code may look at the recurrent states between the steps")
        self._bind(self.current.plan)
        past = self.views[0].cumulative_length
        # As in stock, ids that the mask covers one for one start with those in the cache.
        self.prompt_tokens = ids.shape[1] - (past if self.mask_length == ids.shape[1] else 0)
        self.engine_takes_prompt = (
            is_text
            and not self.has_encoder
            and 0 < self.prompt_tokens <= positions.shape[1]
            and (self.current.plan.may_skip_padding or not any(self.padding.leading))
            and (mask is None or self.mask_length == past + self.prompt_tokens)
            and (mask is None or max(self.padding.leading) < self.mask_length)
            and not any(_is_given(name, arguments.get(name)) for name in internals.PROMPT_ARGUMENTS)
            and not (past and self._restarts(self.current.plan, ids.shape[1]))
        )

    @property
    def cache(self) -> Any:
        return self.arguments["cache"]

    def _bind(self, plan: ModelPlan) -> None:
        """Makes a sequence of the states that the cache has for each row."""
        self.close()
        views = plan.cache_views(self.cache, self.history.batch)
        self.views: list[KVLayer] = [view for view in views if not view.holds_image]
        sources = {state for view in views if view.holds_image for state in view.states}
        self._recurrent_views = plan.recurrent_views(self.cache, self.views[0])
        holders: list[Any] = [*views, *self._recurrent_views]
        self.sequences = [
            Sequence(
                (each.states[row] for each in holders),
                self.padding.stored_visible(row, unstored, plan.device),
                sources=sources,
            )
            for row, unstored in enumerate(self.views[0].unstored)
        ]
        self._plan, self._needs_positions = plan, True

    def close(self) -> None:
        """Leaves the cache a rectangle. What a finished row has missed counts as its padding."""
        if any(self._steps_sat_out):
            for view in self.views:
                view.skip_columns(self._steps_sat_out)
        while self._recurrent_views:
            recurrent_view = self._recurrent_views.pop()
            if columns := self.views[0].cumulative_length - recurrent_view.columns:
                recurrent_view.give_back(columns, self.views[0].dtype)
        self._plan, self._batch, self._steps_sat_out = None, None, [0] * len(self._steps_sat_out)

    def _restarts(self, plan: ModelPlan, length: int) -> bool:
        """Whether the stock model would drop its cache now, and run a text of that length from its start."""
        limit = plan.description.restart_after
        if limit is None or length <= limit:
            return False
        return (
            max(map(sum, zip(self.views[0].unstored, (each.length for each in self.sequences), strict=True))) <= limit
        )

    def prompt(self, drafts: list[int]) -> Tensor:
        """The logits of the prompt's last token, and of each draft token after it."""
        if not self.engine_takes_prompt:
            self.close()
            return self._take(
                internals.stock_prefill(self.model, self.history.tensor(), self.config, self.arguments), 1
            )
        ids = [row + drafts for row in self.history.tensor()[:, -self.prompt_tokens :].tolist()]
        positions = [
            row[-self.prompt_tokens :] + [row[-1] + 1 + n for n in range(len(drafts))] for row in self.positions
        ]
        columns, furthest, left = len(ids[0]), max(map(max, positions)), len(ids[0])
        size = max(min(self.config.prefill_chunk_size or _COLUMNS_AT_ONCE, _COLUMNS_AT_ONCE), len(drafts) + 1)
        # Layers that write no state need only the tokens whose logits are wanted, so those get a chunk of their own.
        last = len(drafts) + 1 if self.current.plan.engine.front else 0
        try:
            while left:
                # The first chunk is the short one, so that short rows stay in one piece.
                count = (left - last - 1) % size + 1 if left > last else left
                part = slice(columns - left, columns - left + count)
                wanted = len(drafts) + 1 if count == left else 0
                logits = self._feed_columns(
                    [row[part] for row in ids], [row[part] for row in positions], furthest, wanted
                )
                left -= count
        except Unsupported as why:
            return self._stock_step(why, left, drafts)
        for sequence in self.sequences:
            sequence.trim()
        return logits

    def sequence_after_prompt(self) -> Sequence:
        """Runs the prompt of a single row, and hands over its states. The source and its cache are spent."""
        self.prompt([])
        self._bind(self.current.plan)
        (sequence,) = self.sequences
        sequence.position = self.positions[0][-1] + 1
        return sequence

    def _feed_columns(self, ids: list[list[int]], positions: list[list[int]], furthest: int, logits: int) -> Tensor:
        skipped, feeds = self.views[0].skippable(self.padding.leading, len(ids[0])), []
        for row, (sequence, skip) in enumerate(zip(self.sequences, skipped, strict=True)):
            if not sequence.length:
                unstored = self.views[0].unstored[row] + skip
                sequence.segment.visible = self.padding.stored_visible(row, unstored, self.current.plan.device)
            sequence.furthest_position = furthest
            if skip < len(ids[row]):
                feeds.append(Feed(sequence, ids[row][skip:], logits, positions[row][skip:]))
        result = self.current.plan.engine.step(feeds) if feeds else torch.empty(0)
        for view in self.views if any(skipped) else ():
            view.skip_columns(skipped)
        self._needs_positions = False
        return result

    def _follow_changes(self, drafts: int) -> bool:
        """Binds the sequences to the model and the cache as they are now. False if this step is the stock model's."""
        plan = self.current()
        if plan is not self._plan or self._cache_may_change:
            self._bind(plan)
        if plan.description.restart_after and self._restarts(plan, self.history.length + drafts):
            return False
        if self._needs_positions or plan.engine.angles_vary:
            self._set_positions(drafts)
        return True

    def next(self, running: list[bool] | None) -> tuple[Tensor, list[int] | None]:
        """The logits after each row's latest token, which last until the next step, and perhaps each row's best token.

        A row that is not `running` is left out of the step, and gets logits that mean nothing.
        """
        try:
            if self._gave_up or not self._follow_changes(0):
                return self._stock_step(None, 1, []), None
            if self._batch is None or running != self._running:
                self._running, self._rows = running, [row for row, each in enumerate(running or ()) if each]
                sequences = self.sequences if running is None else [self.sequences[row] for row in self._rows]
                self._batch = DecodeBatch(self.current.plan.engine, sequences)
            latest = self.history.latest
            if running is None:
                best = self._batch(latest)
                return self._batch.step.logits, best
            self._batch([latest[row] for row in self._rows])
        except Unsupported as why:
            return self._stock_step(why, 1, []), None
        self._steps_sat_out = [missed + (not each) for missed, each in zip(self._steps_sat_out, running, strict=True)]
        logits = self._batch.step.logits.new_zeros(len(running), self.vocabulary)
        logits[self._rows] = self._batch.step.logits
        return logits, None

    def verify(self, drafts: list[int]) -> Tensor:
        """The logits after a single row's latest token, and after each draft token."""
        try:
            if self._gave_up or not self._follow_changes(len(drafts)):
                return self._stock_step(None, 1 + len(drafts), drafts)
            return self.current.plan.engine.step(
                [Feed(self.sequences[0], self.history.latest + drafts, 1 + len(drafts))]
            )
        except Unsupported as why:
            return self._stock_step(why, 1 + len(drafts), drafts)

    def _set_positions(self, drafts: int) -> None:
        new = self.history.length - self.history.prompt_length
        furthest = max(row[-1] for row in self.positions) + new + drafts
        for sequence, row in zip(self.sequences, self.positions, strict=True):
            sequence.position, sequence.furthest_position = row[-1] + new, furthest
        self._needs_positions = False

    def crop(self, tokens: int) -> None:
        """Takes the last step's wrong drafts out of the cache."""
        if self._plan is None:
            self.cache.crop(-tokens)
        else:
            self.sequences[0].crop(tokens)

    def _stock_step(self, why: Unsupported | None, tokens: int, drafts: list[int]) -> Tensor:
        """Runs the model's own forward on the last `tokens` of the history and the drafts."""
        if why is not None and not isinstance(why, WeightsMoved):  # The next step finds them in their new place.
            slot, self._gave_up = engine_slot(self.model), True
            slot.loop, slot.reason = "transformers", str(why)
        self.current.forget()
        self.close()
        ids = self.history.tensor()
        ids = torch.cat([ids, ids.new_tensor([drafts])], 1) if drafts else ids
        arguments = internals.extended_arguments(self.model, self.arguments, ids.shape[1] - self.history.prompt_length)
        arguments |= {} if self.has_encoder else {"logits_to_keep": 1 + len(drafts)}
        inputs = self.model.prepare_inputs_for_generation(ids, next_sequence_length=tokens, **arguments)
        return self._take(self.model(**inputs, return_dict=True), 1 + len(drafts))

    def _take(self, output: Any, tokens: int) -> Tensor:
        self.arguments["cache"] = output.cache
        return output.logits[:, -tokens:].flatten(0, 1).to(torch.float32, copy=True)
