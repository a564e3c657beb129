"""Validates a call once, and turns it into requests. The code after this may trust them."""

import asyncio
import secrets
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from phasesplit.core.block_hashes import cache_scope_of, short_block_hashes
from phasesplit.core.errors import InvalidRequest
from phasesplit.core.sampling import SamplingParams
from phasesplit.model.config import read_config, read_generation_defaults
from phasesplit.model.vocabulary import load_vocabulary
from router.inputs.grammars import GrammarChecker, grammar_of
from router.inputs.options import RequestOptions
from router.inputs.prompts import Conversation, Encoded, Prompt, load_encoder
from router.scheduling.request import Request

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
MAX_SALT_CHARS = 1024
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
"""The numeric fields that `RequestOptions` and `SamplingParams` share, with their limits."""
# Smaller calls are validated on the event loop, which is quicker than handing them to a thread.
_INLINE_SIZE = 2048


class Validator:
    def __init__(self, folder: Path, prefix_cache: bool) -> None:
        self._prefix_cache = prefix_cache
        self.config = read_config(folder)
        self.encoder = load_encoder(folder, self.config.vision)
        self.vocabulary = load_vocabulary(folder)
        self._grammars = GrammarChecker(self.vocabulary)
        self._defaults = read_generation_defaults(folder)
        self._image_threads = ThreadPoolExecutor(2, "images")

    async def validate(
        self,
        prompts: Sequence[Prompt],
        options: RequestOptions,
        tenant: bytes,
        context_tokens: int,
        capacity_tokens: int,
    ) -> list[Request]:
        """Return one request for each prompt, or raise InvalidRequest.

        `context_tokens` is the model's context length, and `capacity_tokens` the largest KV pool.
        """
        limits = (context_tokens, capacity_tokens)
        if options.size + sum(map(_size, prompts)) <= _INLINE_SIZE:
            requests = self._validate(prompts, options, tenant, *limits)
        else:
            requests = await asyncio.get_running_loop().run_in_executor(
                self.threads_for(prompts[0]), self._validate, prompts, options, tenant, *limits
            )
        if grammar := requests[0].sampling.grammar:
            await self._grammars.check(grammar)
        return requests

    def threads_for(self, prompt: Prompt) -> ThreadPoolExecutor | None:
        """The thread pool for a prompt. Images get a small one, to bound their memory."""
        has_images = isinstance(prompt, Conversation) and prompt.image_files
        return self._image_threads if has_images else None

    def encode(self, prompt: Prompt, limit_tokens: int, add_special_tokens: bool) -> Encoded:
        if not isinstance(prompt, str | Conversation):
            if (count := len(prompt)) > 2 * limit_tokens:
                raise InvalidRequest(f"The prompt has {count} tokens. The limit is {limit_tokens}.")
            encoded = Encoded(list(prompt))
        elif self.encoder is None:
            raise InvalidRequest("This model has no tokenizer. Send the prompt as token ids.")
        elif isinstance(prompt, Conversation):
            encoded = self.encoder.encode_conversation(prompt, limit_tokens)
        else:
            encoded = Encoded(self.encoder.encode_text(prompt, limit_tokens, add_special_tokens))
        self._check_token_ids("The prompt", encoded.token_ids)
        return encoded

    def _validate(
        self,
        prompts: Sequence[Prompt],
        options: RequestOptions,
        tenant: bytes,
        context_tokens: int,
        capacity_tokens: int,
    ) -> list[Request]:
        sampling, is_limited = self._sampling(options), options.max_tokens is not None
        limit_tokens = min(context_tokens, capacity_tokens)
        # Prompt logprobs need every position to be computed, so they bypass the prefix cache.
        uses_cache = self._prefix_cache and options.prompt_logprobs is None
        scope = cache_scope_of(tenant, options.cache_salt) if uses_cache else b""
        requests = []
        for prompt in prompts:
            prompt_ids, tiles, files = self.encode(prompt, limit_tokens, options.add_special_tokens)
            if not prompt_ids or prompt == "":
                raise InvalidRequest("The prompt is empty.")
            room_tokens, max_tokens = limit_tokens - len(prompt_ids), sampling.max_tokens
            if not is_limited:
                max_tokens = max(1, min(max(max_tokens, options.min_tokens), room_tokens))
            if max_tokens > room_tokens:
                limit = "the context" if limit_tokens == context_tokens else "a worker's KV pool"
                reply = "max_tokens" if is_limited else "a reply"
                raise InvalidRequest(
                    f"The prompt's {len(prompt_ids)} tokens plus {reply} of {max_tokens} "
                    f"make {len(prompt_ids) + max_tokens}, but {limit} holds {limit_tokens}."
                )
            _check_range("min_tokens", options.min_tokens, 0, max_tokens)
            _check_range("The number of generated_ids", len(options.generated_ids), 0, max_tokens)
            self._check_token_ids("generated_ids", options.generated_ids)
            if not sampling.stop_token_ids.isdisjoint(options.generated_ids[:-1]):
                raise InvalidRequest("generated_ids goes on after a token that ends the reply.")
            seed = secrets.randbits(53) if options.seed is None else options.seed
            request = Request(
                prompt_ids,
                replace(sampling, max_tokens=max_tokens, seed=seed),
                tenant=tenant,
                cache_scope=scope,
                short_hashes=short_block_hashes(scope, prompt_ids, tiles),
                tiles=tiles,
                image_files=files,
                resumed_ids=options.generated_ids,
            )
            requests.append(request)
        return requests

    def _sampling(self, options: RequestOptions) -> SamplingParams:
        self._check_collections(options)
        given = {name: value for name in _RANGES if (value := getattr(options, name)) is not None}
        values = {"max_tokens": _LARGEST, **self._defaults.options, **given}
        for name, value in values.items():
            _check_range(name, value, *_RANGES[name])
        values["top_k"] = max(values.get("top_k", 0), 0)
        grammar = options.tool_grammar or grammar_of(options)
        if grammar and (options.ignore_eos or options.min_tokens):
            raise InvalidRequest(
                "Structured output ends by itself, so it takes no ignore_eos or min_tokens."
            )
        eos_token_ids = () if options.ignore_eos else self._defaults.eos_token_ids
        return SamplingParams(
            **values,
            logit_bias=dict(options.logit_bias),
            stop_token_ids=frozenset(
                token
                for token in (*options.stop_token_ids, *eos_token_ids)
                if 0 <= token < self.config.vocab_size  # A config's EOS may be out of range.
            ),
            prompt_logprobs=options.prompt_logprobs,
            grammar=grammar,
        )

    def _check_collections(self, options: RequestOptions) -> None:
        _check_range("The number of stop strings", len(options.stop), 0, MAX_STOP_STRINGS)
        _check_range("The length of cache_salt", len(options.cache_salt), 0, MAX_SALT_CHARS)
        for stop in options.stop:
            _check_range("The length of a stop string", len(stop), 1, MAX_STOP_CHARS)
        if options.stop and self.encoder is None:
            raise InvalidRequest("This model has no tokenizer. Use stop_token_ids, not stop.")
        stop_ids, biases = options.stop_token_ids, options.logit_bias
        _check_range("The number of stop_token_ids", len(stop_ids), 0, MAX_STOP_TOKEN_IDS)
        _check_range("The size of logit_bias", len(biases), 0, MAX_LOGIT_BIASES)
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


def _check_range(name: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:  # NaN fails this too.
        raise InvalidRequest(f"{name} is {value}. It must be from {lowest} to {highest}.")


def _size(prompt: Prompt) -> int:
    if not isinstance(prompt, Conversation):
        return len(prompt)
    has_calls = any("tool_calls" in message for message in prompt.messages)
    if has_calls or prompt.tools or prompt.template_arguments or prompt.image_files:
        return _INLINE_SIZE + 1
    return sum(len(message["role"]) + len(message["content"]) + 16 for message in prompt.messages)
