"""Validates a call once, and turns it into requests. The code after this may trust them."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from phasesplit.core.errors import ContextLengthExceeded, InvalidRequest
from phasesplit.core.kv.block_hashes import cache_scope_of, short_block_hashes
from phasesplit.core.sampling import SamplingParams
from phasesplit.model.config import read_config, read_generation_defaults
from phasesplit.model.vocabulary import load_vocabulary
from router import limits
from router.inputs import grammars
from router.inputs.chat.conversation import Conversation
from router.inputs.chat.replies import ReplyPlan, ReplyPlanner
from router.inputs.grammars import Grammar
from router.inputs.options import RequestOptions
from router.inputs.prompts import Encoded, Prompt, load_encoder
from router.reply_formats import ReplySpec, ReplyStart
from router.scheduling.request import Request

_LARGEST = 2**31 - 1
_RANGES = {
    "max_tokens": (1, _LARGEST),
    "min_tokens": (0, _LARGEST),
    "temperature": (0, 100),
    "top_k": (-1, _LARGEST),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "logprobs": (0, 20),
    "seed": (-(2**63), 2**63 - 1),
}
"""The numeric options that are copied from `RequestOptions` to `SamplingParams`, and their
ranges."""


class NeedsSandbox(Exception):
    """The call has an image, which the router's own process must not decode."""


class CallContext(NamedTuple):
    """What validating a call needs to know about the caller and the cluster."""

    tenant: bytes
    max_model_len: int
    capacity_tokens: int
    """The largest KV pool."""
    model_names: Sequence[str]
    model_digest: str

    @property
    def limit_tokens(self) -> int:
        """The most tokens in a prompt plus its reply."""
        return min(self.max_model_len, self.capacity_tokens)


class TextOptions(NamedTuple):
    """How a reply's tokens become its text."""

    stop: list[str]
    include_stop: bool
    continues_prompt: bool
    """The first token keeps SentencePiece's leading space."""
    shown_ids: frozenset[int] | None
    """The special tokens that are decoded. None means all of them."""
    stop_only_texts: list[str]
    """The special tokens that are decoded only to match a stop string, and are then removed."""
    reply: ReplySpec | None


class ValidCall(NamedTuple):
    requests: list[Request]
    """One for each prompt. The service makes `n` choices of each."""
    n: int
    text: TextOptions
    grammar: Grammar | None
    is_resumed: bool


class Validator:
    """Has no state that changes, so it works on any thread and in the sandbox."""

    def __init__(
        self, folder: Path, prefix_cache: bool, chat_template: str = "", is_sandboxed: bool = False
    ) -> None:
        self._prefix_cache = prefix_cache
        self._is_sandboxed = is_sandboxed
        self.config = read_config(folder)
        self.encoder = load_encoder(folder, self.config.vision, chat_template)
        self.vocabulary = load_vocabulary(folder)
        self._defaults = read_generation_defaults(folder)
        self._replies = None
        if self.encoder and self.encoder.template:
            added_tokens = self.encoder.tokenizer.get_added_tokens_decoder()
            self._replies = ReplyPlanner(
                self.encoder.template.format, added_tokens, self.vocabulary
            )

    def validate(
        self, prompts: Sequence[Prompt], options: RequestOptions, context: CallContext
    ) -> ValidCall:
        """Raise InvalidRequest unless the whole call is valid, its grammar apart."""
        is_resumed = options.model_digest is not None
        if is_resumed and options.model_digest != context.model_digest:
            raise InvalidRequest("The stream cannot be resumed, as it began on another model.")
        if is_resumed:  # It has fitted before, perhaps on a worker that has not rejoined yet.
            context = context._replace(capacity_tokens=context.max_model_len)
        is_chat = isinstance(prompts[0], Conversation)
        sampling, answer = self._sampling(options, is_chat), grammars.answer_rule(options)
        plan = ReplyPlan(answer and grammars.alone(answer), None, frozenset())
        requests, tokens = [], 0
        for prompt in prompts:
            encoded = self._encode_to_fit(prompt, options, context)
            if isinstance(prompt, Conversation):  # A call has only one.
                assert self._replies
                plan = self._replies.plan(prompt, encoded.reply_start, answer)
            if plan.grammar:
                self._check_grammar_options(options)
                sampling = replace(sampling, grammar=plan.grammar.text)
            requests.append(self._request(encoded, sampling, options, context))
            tokens += len(encoded.token_ids)
            if tokens > (limit := max(limits.MAX_CALL_PROMPT_TOKENS, context.max_model_len)):
                raise InvalidRequest(
                    f"The first {len(requests)} prompts have {tokens} tokens. The limit is {limit}."
                )
        # A chat reply drops a leading space, unless a grammar has already matched it.
        continues_prompt = bool(plan.grammar) or encoded.reply_start is ReplyStart.IN_CONTENT
        text = self._text_options(options, plan, continues_prompt)
        return ValidCall(requests, options.n, text, plan.grammar, is_resumed)

    def check_grammar(self, grammar: Grammar) -> None:
        """Call this only in the sandbox."""
        assert self.vocabulary
        grammars.check_compiles(self.vocabulary, grammar)

    def encode(self, prompt: Prompt, limit_tokens: int, add_special_tokens: bool) -> Encoded:
        if not isinstance(prompt, str | Conversation):
            if (count := len(prompt)) > 2 * limit_tokens:
                raise ContextLengthExceeded(
                    f"The prompt has {count} tokens. The limit is {limit_tokens}."
                )
            encoded = Encoded(list(prompt))
        elif self.encoder is None:
            raise InvalidRequest("This model has no tokenizer. Send the prompt as token ids.")
        elif isinstance(prompt, Conversation):
            if self.config.vision and prompt.image_files and not self._is_sandboxed:
                raise NeedsSandbox
            encoded = self.encoder.encode_conversation(prompt, limit_tokens)
        else:
            encoded = Encoded(self.encoder.encode_text(prompt, limit_tokens, add_special_tokens))
        self._check_token_ids("The prompt", encoded.token_ids)
        return encoded

    def _encode_to_fit(
        self, prompt: Prompt, options: RequestOptions, context: CallContext
    ) -> Encoded:
        limit_tokens, kept_tokens = context.limit_tokens, options.truncate_prompt_tokens
        if kept_tokens == -1:
            kept_tokens = max(1, limit_tokens - (options.max_tokens or 1))
        if kept_tokens is not None:
            _check_range("truncate_prompt_tokens", kept_tokens, 1, _LARGEST)
            limit_tokens = max(limit_tokens, limits.MAX_TOKENIZED_TOKENS)
        try:
            encoded = self.encode(prompt, limit_tokens, options.add_special_tokens)
        except ContextLengthExceeded as error:
            raise _too_long(context, str(error)) from None
        if not encoded.token_ids or prompt == "":
            raise InvalidRequest("The prompt is empty.")
        if kept_tokens is None or len(encoded.token_ids) <= kept_tokens:
            return encoded
        if encoded.tiles:
            raise InvalidRequest("truncate_prompt_tokens cannot cut a prompt that has images.")
        return encoded._replace(token_ids=encoded.token_ids[-kept_tokens:])

    def _request(
        self,
        encoded: Encoded,
        sampling: SamplingParams,
        options: RequestOptions,
        context: CallContext,
    ) -> Request:
        limit_tokens, (prompt_ids, tiles, files, _) = context.limit_tokens, encoded
        room_tokens, max_tokens = limit_tokens - len(prompt_ids), sampling.max_tokens
        if options.resumed_max_tokens is not None:
            _check_range("max_tokens", max_tokens := options.resumed_max_tokens, 1, _LARGEST)
        elif options.max_tokens is None:
            max_tokens = max(1, min(max(max_tokens, options.min_tokens), room_tokens))
        if max_tokens > room_tokens:
            limit = "the context" if limit_tokens == context.max_model_len else "a worker's KV pool"
            reply = "a reply" if options.max_tokens is None else "max_tokens"
            raise _too_long(
                context,
                f"The prompt's {len(prompt_ids)} tokens plus {reply} of {max_tokens} "
                f"make {len(prompt_ids) + max_tokens}, but {limit} holds {limit_tokens}.",
            )
        _check_range("min_tokens", options.min_tokens, 0, max_tokens)
        _check_range("The number of generated_ids", len(options.generated_ids), 0, max_tokens)
        self._check_token_ids("generated_ids", generated_ids := list(options.generated_ids))
        if not sampling.stop_token_ids.isdisjoint(generated_ids[:-1]):
            raise InvalidRequest("generated_ids goes on after a token that ends the reply.")
        # Prompt logprobs need every position to be computed, so they bypass the prefix cache.
        uses_cache = self._prefix_cache and options.prompt_logprobs is None
        scope = cache_scope_of(context.tenant, options.cache_salt) if uses_cache else b""
        seed = secrets.randbits(53) if options.seed is None else options.seed
        return Request(
            prompt_ids,
            replace(sampling, max_tokens=max_tokens, seed=seed),
            tenant=context.tenant,
            cache_scope=scope,
            short_hashes=short_block_hashes(scope, prompt_ids, tiles),
            tiles=tiles,
            image_files=files,
            resumed_ids=generated_ids,
            is_open_ended=options.max_tokens is None,
            priority=options.priority,
        )

    def _sampling(self, options: RequestOptions, is_chat: bool) -> SamplingParams:
        self._check_collections(options)
        given = {name: value for name in _RANGES if (value := getattr(options, name)) is not None}
        values = {"max_tokens": _LARGEST, **self._defaults.options, **given}
        for name, value in values.items():
            _check_range(name, value, *_RANGES[name])
        values["top_k"] = max(values.get("top_k", 0), 0)
        _check_range("priority", options.priority, -_LARGEST, _LARGEST)
        end_ids = self._replies.end_ids if is_chat and self._replies else []
        eos_token_ids = () if options.ignore_eos else (*self._defaults.eos_token_ids, *end_ids)
        return SamplingParams(
            **values,
            logit_bias=dict(options.logit_bias),
            stop_token_ids=frozenset(
                token
                for token in (*options.stop_token_ids, *eos_token_ids)
                if 0 <= token < self.config.vocab_size  # A config's EOS may be out of range.
            ),
            prompt_logprobs=options.prompt_logprobs,
        )

    def _check_grammar_options(self, options: RequestOptions) -> None:
        if options.ignore_eos or options.min_tokens:
            raise InvalidRequest(
                "ignore_eos and min_tokens cannot be used with structured output, "
                "or with strict, forced or allowed tools."
            )
        if self.vocabulary is None:
            raise InvalidRequest(
                "Structured output, and strict or forced tool calls, "
                "need a model with tokenizer.json and an EOS."
            )

    def _text_options(
        self, options: RequestOptions, plan: ReplyPlan, continues_prompt: bool
    ) -> TextOptions:
        stop = list(filter(None, options.stop))
        shown_ids, stop_only = None, {}
        if options.skip_special_tokens:
            if stop and self.encoder:
                joined, tokens = "\0".join(stop), self.encoder.special_tokens.items()
                stop_only = {i: t for i, t in tokens if t in joined and i not in plan.markup_ids}
            shown_ids = plan.markup_ids.union(stop_only)
        include_stop, texts = options.include_stop_str_in_output, list(stop_only.values())
        return TextOptions(stop, include_stop, continues_prompt, shown_ids, texts, plan.spec)

    def _check_collections(self, options: RequestOptions) -> None:
        _check_range("The number of stop strings", len(options.stop), 0, limits.MAX_STOP_STRINGS)
        _check_range("The length of cache_salt", len(options.cache_salt), 0, limits.MAX_SALT_CHARS)
        for stop in options.stop:
            _check_range("The length of a stop string", len(stop), 0, limits.MAX_STOP_CHARS)
        if any(options.stop) and self.encoder is None:
            raise InvalidRequest("This model has no tokenizer. Use stop_token_ids, not stop.")
        stop_ids, biases = options.stop_token_ids, options.logit_bias
        _check_range("The number of stop_token_ids", len(stop_ids), 0, limits.MAX_STOP_TOKEN_IDS)
        _check_range("The size of logit_bias", len(biases), 0, limits.MAX_LOGIT_BIASES)
        self._check_token_ids("stop_token_ids", stop_ids)
        self._check_token_ids("logit_bias", biases)
        for token_id, bias in biases.items():
            _check_range(f"logit_bias[{token_id}]", bias, -100, 100)

    def _check_token_ids(self, where: str, token_ids: Collection[int]) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.config.vocab_size:
                raise InvalidRequest(
                    f"{where} has the token id {token_id}. "
                    f"Ids run from 0 to {self.config.vocab_size - 1}."
                )


def _too_long(context: CallContext, detail: str) -> ContextLengthExceeded:
    """LiteLLM and LangChain recognize this error by its wording, so do not change that."""
    limit = f"This model's maximum context length is {context.limit_tokens} tokens"
    return ContextLengthExceeded(f"{limit}, so the prompt is too long. {detail}")


def _check_range(name: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:  # NaN fails this too.
        raise InvalidRequest(f"{name} is {value}. It must be from {lowest} to {highest}.")
