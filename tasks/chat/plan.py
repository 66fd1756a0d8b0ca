"""Checks and sizes a language model, then loads it."""

import logging
from dataclasses import replace

from mlxcel.core import Backend, Checkpoint, Decoder, DoesNotFit, Family, InvalidRequest, machine
from mlxcel.core.executor import executor_for
from mlxcel.core.quantize import Quantizing
from mlxcel.core.sizes import format_size
from mlxcel.tasks.chat.pipeline import ChatPipeline
from mlxcel.tasks.chat.prompt import PromptEncoder
from mlxcel.tasks.generation.engine import Engine
from mlxcel.tasks.generation.options import Options
from mlxcel.tasks.generation.runner import Runner
from mlxcel.tasks.generation.scheduler import MAX_RUNNING, STEP_TOKENS
from mlxcel.tasks.planning import LoadOptions, MemoryEstimate, Survey

log = logging.getLogger(__name__)

_USUAL_TOKENS = 8192
_LEAST_CONTEXT = 512
_CACHED_CONTEXTS = 4


class ChatPlan:
    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        family: Family,
        backend: Backend,
        options: LoadOptions,
    ) -> None:
        self.name, self.checkpoint, self.family, self.backend = name, checkpoint, family, backend
        self._options = options
        self._ops = backend.create(threads=options.threads or machine.default_threads())
        survey = Survey(self._ops, options.quantized_type())
        self._outline: Decoder = family.build(checkpoint, survey)
        self._page_bytes = sum(map(self._ops.state_bytes, self._outline.states))
        self.weights = survey.weights
        self.context_length = self._outline.context_length

    def estimate(self, tokens: int | None = None, batch: int = 1) -> MemoryEstimate:
        if tokens and tokens > self.context_length:
            raise InvalidRequest(
                f"{self.name} was made for a context of {self.context_length} tokens, not "
                f"{tokens}; ask for {self.context_length} or fewer",
                "ctx_size",
            )
        tokens = tokens or min(_USUAL_TOKENS, self.context_length)
        # A step has a few hidden states alive at once, the widest about 4 times the model's width.
        hidden = STEP_TOKENS * 12 * self._outline.width
        return MemoryEstimate(
            tokens=tokens,
            batch=batch,
            weights_bytes=sum(weight.held.nbytes for weight in self.weights),
            kv_bytes_total=batch * self._pages_for(tokens) * self._page_bytes,
            activation_bytes=4 * (hidden + MAX_RUNNING * self._outline.vocab_size),
            budget_bytes=machine.available_memory(),
        )

    def load(self) -> ChatPipeline:
        executor = executor_for(self.backend.device)
        context, pages = self._size_cache()
        text_format = self.checkpoint.text_format()
        encoder = PromptEncoder(self.name, text_format, self._outline.vocab_size, context)
        defaults = Options.from_checkpoint(text_format.sampling)

        ops, dtype = self._ops, self._options.quantized_type()
        model = self.family.build(self.checkpoint, Quantizing(ops, dtype) if dtype else ops)
        runner = Runner.compile(model, ops, pages)
        return ChatPipeline(
            name=self.name,
            backend=f"{self.backend.name} ({ops.description})",
            context_length=context,
            vocab_size=model.vocab_size,
            defaults=defaults,
            encoder=encoder,
            engine=Engine(runner, encoder.tokenizer, executor),
        )

    def _size_cache(self) -> tuple[int, int]:
        """The context length, and the pages of the cache, which always hold one whole context."""
        options = self._options
        least = self.estimate(options.ctx_size or min(_LEAST_CONTEXT, self.context_length))
        context = options.ctx_size or self.context_length
        if budget := options.kv_cache_budget:
            pages = budget // self._page_bytes
            needed = self._pages_for(options.ctx_size or 1)
            if pages < needed:
                raise InvalidRequest(
                    f"--kv-cache-budget is {format_size(budget)}, but the context needs at least "
                    f"{format_size(needed * self._page_bytes)}; raise it, or lower --ctx-size",
                    "kv_cache_budget",
                )
            least = replace(least, kv_bytes_total=pages * self._page_bytes)
        else:
            # Cached prompts stay until their pages are needed, so leave half of what is spare.
            spare = max(0, least.budget_bytes - least.total_bytes) // 2
            pages = (least.kv_bytes_total + spare) // self._page_bytes
            pages = min(pages, _CACHED_CONTEXTS * self._pages_for(context))
        if not least.fits and not options.force:
            raise DoesNotFit(
                f"{self.name} needs {format_size(least.total_bytes)} of memory "
                f"({format_size(least.weights_bytes)} of weights, "
                f"{format_size(least.kv_bytes_total)} of KV cache), but "
                f"{format_size(least.budget_bytes)} is available; lower "
                f"{'--kv-cache-budget' if budget else '--ctx-size'}, choose a smaller model or "
                "--quantization, or try anyway with --force"
            )

        held = pages * self._ops.page_size
        if held < context:
            log.warning(
                "the KV cache limits the context to %d of the model's %d tokens", held, context
            )
        return min(context, held), min(pages, MAX_RUNNING * self._pages_for(context))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._ops.page_size)
