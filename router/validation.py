"""Checks a request once, at the door. Everything behind it may trust the result."""

import asyncio
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from phasesplit.core.errors import InvalidRequest
from phasesplit.core.sampling import Sampling
from phasesplit.model.config import read_config, read_generation_defaults
from phasesplit.v1.inference_pb2 import GenerateRequest, Options
from router.prompts import load_encoder

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_LOGIT_BIASES = 4096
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
}
# Smaller prompts take less time to tokenize than to hand to a thread.
_INLINE_BYTES = 2048


@dataclass(frozen=True)
class ValidRequest:
    prompt_ids: list[int]
    sampling: Sampling
    stop: tuple[str, ...]
    continues_prompt: bool
    """False for a chat, whose reply is a text of its own."""


class Validator:
    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        self.encoder = load_encoder(folder)
        self._defaults = read_generation_defaults(folder)

    async def validate(
        self, request: GenerateRequest, context_tokens: int, capacity_tokens: int
    ) -> ValidRequest:
        options = request.options
        self._check_collections(options)
        given = {
            field.name: value for field, value in options.ListFields() if field.name in _RANGES
        }
        values = {**self._defaults.options, **given}
        for name, value in values.items():
            _check_range(name, value, *_RANGES[name])
        limit_tokens = min(context_tokens, capacity_tokens)
        if request.ByteSize() <= _INLINE_BYTES:
            prompt_ids = self._prompt_ids(request, limit_tokens)
        else:
            prompt_ids = await asyncio.to_thread(self._prompt_ids, request, limit_tokens)
        room_tokens = limit_tokens - len(prompt_ids)
        if "max_tokens" not in given:
            wanted = max(values.get("max_tokens", _LARGEST), options.min_tokens)
            values["max_tokens"] = max(1, min(wanted, room_tokens))
        if values["max_tokens"] > room_tokens:
            limit = "the context" if limit_tokens == context_tokens else "a worker's KV pool"
            reply = "max_tokens" if "max_tokens" in given else "a reply"
            raise InvalidRequest(
                f"The prompt's {len(prompt_ids)} tokens plus {reply} of {values['max_tokens']} "
                f"make {len(prompt_ids) + values['max_tokens']}, but {limit} holds {limit_tokens}."
            )
        self._check_token_ids("The prompt", prompt_ids)
        _check_range("min_tokens", options.min_tokens, 0, values["max_tokens"])
        values["top_k"] = max(values.get("top_k", 0), 0)
        eos_token_ids = () if options.ignore_eos else self._defaults.eos_token_ids
        sampling = Sampling(
            **values,
            seed=options.seed if options.HasField("seed") else secrets.randbits(53),
            logit_bias=dict(options.logit_bias),
            stop_token_ids=frozenset(
                token
                for token in (*options.stop_token_ids, *eos_token_ids)
                if 0 <= token < self.config.vocab_size  # A config may name an EOS that is none.
            ),
        )
        is_chat = request.HasField("conversation")
        return ValidRequest(prompt_ids, sampling, tuple(options.stop), not is_chat)

    def _prompt_ids(self, request: GenerateRequest, limit_tokens: int) -> list[int]:
        prompt_ids = []
        if request.HasField("tokens"):
            if (count := len(request.tokens.ids)) > 2 * limit_tokens:
                raise InvalidRequest(f"The prompt has {count} tokens. The limit is {limit_tokens}.")
            prompt_ids = list(request.tokens.ids)
        elif self.encoder is None:
            raise InvalidRequest("This model has no tokenizer. Send the prompt as token ids.")
        elif request.HasField("conversation"):
            messages = request.conversation.messages
            prompt_ids = self.encoder.encode_conversation(messages, limit_tokens)
        elif request.text:
            prompt_ids = self.encoder.encode_text(request.text, limit_tokens)
        if not prompt_ids:
            raise InvalidRequest("The prompt is empty.")
        return prompt_ids

    def _check_collections(self, options: Options) -> None:
        _check_range("The number of stop strings", len(options.stop), 0, MAX_STOP_STRINGS)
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
