"""Rebuilds a model's tokenizer from a GGUF file's vocabulary.

The file has the tokens and merges, but only the name of the rule that splits text into words.
transformers' converter lacks parts of those rules, such as SmolLM's digits and Qwen's NFC.
"""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from phasesplit.model.formats.gguf.header import Header, damaged

_SPACE = "▁"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: int) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"


def _cased_words(digits: int, suffix: str = "") -> str:
    letters = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{letters}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"


class _SplitRule(NamedTuple):
    words: str = ""
    """The pattern of everything but whitespace. Empty for GPT-2's pattern."""
    single_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False
    """A word that is in the vocabulary is one token, even if no merges lead to it."""
    adds_bos: bool = False
    """For files that do not say."""


_SPLIT_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 granite-docling": _SplitRule(),
        "smollm refact starcoder": _SplitRule(single_digits=True),
        "llama-bpe llama3 llama-v3": _SplitRule(_words(3), ignore_merges=True, adds_bos=True),
        "dbrx smaug-bpe": _SplitRule(_words(3)),
        "qwen2 deepseek-r1-qwen": _SplitRule(_words(1), nfc=True),
        "tekken pixtral": _SplitRule(_cased_words(1), ignore_merges=True, adds_bos=True),
        "gpt-4o": _SplitRule(_cased_words(3, f"{_SUFFIX}?"), ignore_merges=True),
    }.items()
    for name in names.split()
}
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_STOP_TOKENS = frozenset(
    """
    </s> <eos> <end_of_turn> <|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|>
    <|return|> <|call|>
    """.split()  # noqa: SIM905
)
"""Control tokens that end a reply. A file keeps only one id of generation_config.json's list."""


class ConvertedTokenizer(NamedTuple):
    tokenizer: Tokenizer
    config: dict[str, Any]
    """The content of tokenizer_config.json."""
    eos_token_ids: list[int]


def convert_tokenizer(header: Header) -> ConvertedTokenizer | None:
    """Return None if the file has no vocabulary."""
    if (kind := header.get("tokenizer.ggml.model", str, "none")) in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise header.unsupported(f"has a tokenizer of the kind {kind!r}")
    tokens = header.get("tokenizer.ggml.tokens", list)
    types = _for_each_token(header, "token_type", TokenType.NORMAL)
    while types and types[-1] == TokenType.UNUSED:  # Padding up to the embeddings' size.
        types.pop()
    tokens = tokens[: len(types)]
    ids = {
        role: header.get(key, int)
        for role in (*_ROLES, "eot", "eom")
        if (key := f"tokenizer.ggml.{role}_token_id") in header.metadata
    }
    ids = {role: id_ for role, id_ in ids.items() if 0 <= id_ < len(tokens)}
    named = {f"{_ROLES[role]}_token": tokens[id_] for role, id_ in ids.items() if role in _ROLES}
    if kind == "llama":
        tokenizer, adds_bos = _sentencepiece(header, tokens, types, named.get("unk_token")), True
    else:
        rule = _split_rule(header)
        tokenizer, adds_bos = _byte_level(header, tokens, rule), rule.adds_bos
    special = {id_ for id_, each in enumerate(types) if each == TokenType.CONTROL}
    special |= set(ids.values())
    tokenizer.add_tokens(
        [
            AddedToken(token, special=id_ in special, normalized=False)
            for id_, token in enumerate(tokens)
            if id_ in special or types[id_] == TokenType.USER_DEFINED
        ]
    )
    added = [
        role
        for role, default in (("bos", adds_bos), ("eos", False))
        if role in ids and header.get(f"tokenizer.ggml.add_{role}_token", bool, default)
    ]
    tokenizer.post_processor = _post_processor(
        {role: (tokens[ids[role]], ids[role]) for role in added}
    )
    stops = {ids[role] for role in ("eos", "eot", "eom") if role in ids}
    stops |= {id_ for id_ in special if tokens[id_] in _STOP_TOKENS}
    config = named | _chat_templates(header)
    return ConvertedTokenizer(tokenizer, config, sorted(stops))


def _for_each_token(header: Header, name: str, default: float) -> list[Any]:
    count = len(header.get("tokenizer.ggml.tokens", list))
    values = header.get(key := f"tokenizer.ggml.{name}", list, [default] * count)
    if len(values) != count:
        raise damaged(header.path, f"{key} has {len(values)} entries for {count} tokens")
    return list(values)


def _split_rule(header: Header) -> _SplitRule:
    if (name := header.get("tokenizer.ggml.pre", str, "default")) not in _SPLIT_RULES:
        advice = f"tokenizer.ggml.pre may be {', '.join(_SPLIT_RULES)}."
        raise header.unsupported(f"has the pre-tokenizer {name!r}", advice)
    return _SPLIT_RULES[name]


def _byte_level(header: Header, tokens: list[str], rule: _SplitRule) -> Tokenizer:
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in header.get("tokenizer.ggml.merges", list)]
    for merge in merges:
        # Checked here, because tokenizers panics if the result of a merge is not a token.
        if len(merge) != 2 or "".join(merge) not in vocabulary:
            raise damaged(header.path, f"the merge {' '.join(merge)!r:.60} gives no token")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.ignore_merges))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if rule.single_digits else []
    if rule.words:
        steps.append(pre_tokenizers.Split(Regex(f"{rule.words}|{_WHITESPACE}"), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rule.words))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if rule.nfc:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(
    header: Header, tokens: list[str], types: list[int], unknown: str | None
) -> Tokenizer:
    """SentencePiece has no list of merges: it joins the pair that gives the best-scoring token."""
    scores = _for_each_token(header, "scores", 0.0)
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    pieces = {token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(pieces, key=lambda each: (-scores[vocabulary[each]], vocabulary[each]))
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in pieces and token[cut:] in pieces
    ]
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.get("tokenizer.ggml.add_space_prefix", bool, True):
        # As in transformers, and unlike llama.cpp, a leading space does not get a second one.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "always", split=False)
        steps.append(decoders.Strip(" ", 1))
    else:
        tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _post_processor(added: dict[str, tuple[str, int]]) -> processors.TemplateProcessing:
    """`added` has the text and id of "bos", of "eos", of both or of neither."""
    template = [part for part in ("bos", "$A", "eos") if part == "$A" or part in added]
    special = [{"id": role, "tokens": [text], "ids": [id_]} for role, (text, id_) in added.items()]
    return processors.TemplateProcessing(template, special_tokens=special)


def _chat_templates(header: Header) -> dict[str, Any]:
    """A file may have a default template and named ones, such as `tool_use`."""
    prefix = "tokenizer.chat_template"
    templates = {
        key[len(prefix) + 1 :] or "default": header.get(key, str)
        for key in header.metadata
        if key == prefix or key.startswith(f"{prefix}.")
    }
    if len(templates) < 2:
        return {"chat_template": next(iter(templates.values()), None)}
    return {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}
