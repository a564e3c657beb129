"""Streamed text is what the tokenizer gives for the whole reply."""

import subprocess
import sys
from functools import cache

import pytest
from hypothesis import example, given, settings, strategies
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from phasesplit.model.source import locate
from router.inputs.chat.conversation import Conversation
from router.inputs.prompts import PromptEncoder
from router.outputs.detokenizer import Detokenizer, StopStrings
from tests.support.models.checkpoints import BOS, REAL_MODEL, sentencepiece_tokenizer

KINDS = pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])


@cache
def tokenizer_of(kind):
    if kind == "sentencepiece":
        return sentencepiece_tokenizer()
    return Tokenizer.from_file(str(locate(REAL_MODEL) / "tokenizer.json"))


def streamed(tokenizer, token_ids, preceding_ids=()):
    detokenizer = Detokenizer(tokenizer, preceding_ids, tokenizer.get_added_tokens_decoder())
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()


@KINDS
@example("漢漢漢 the", 10)
@given(strategies.text("ab the é漢🦀\n", max_size=30), strategies.integers(0, 30))
def test_a_continuation_has_whole_characters_and_its_leading_space(kind, text, cut):
    tokenizer = tokenizer_of(kind)
    encoding = tokenizer.encode("in" + text)
    ids, whole = encoding.ids, tokenizer.decode(encoding.ids)
    assert streamed(tokenizer, ids) == whole
    prompt = tokenizer.decode(ids[: cut + 2])
    if "\ufffd" not in prompt:
        assert prompt + streamed(tokenizer, ids[cut + 2 :], ids[: cut + 2]) == whole


@KINDS
def test_a_character_cut_by_the_end_of_the_reply_is_dropped_and_nothing_else(kind):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode("the 🦀🦀").ids
    assert streamed(tokenizer, ids[:-1]) == "the 🦀"


@KINDS
@settings(max_examples=300)
@given(strategies.lists(strategies.integers(0, 319), max_size=30), strategies.integers(0, 9))
def test_any_tokens_can_be_streamed_and_the_text_after_them_is_intact(kind, ids, cut):
    tokenizer = tokenizer_of(kind)
    ending = tokenizer.encode("and the end", add_special_tokens=False).ids
    assert streamed(tokenizer, ids[cut:] + ending, ids[:cut]).endswith("and the end")


def stopped(pieces, stops):
    matcher, sent = StopStrings(stops), ""
    for piece in pieces:
        sent += matcher.add(piece, may_stop=True)
        if matcher.matched:
            return sent
    return sent + matcher.flush()


@given(
    strategies.lists(strategies.text("ab", max_size=3), max_size=12),
    strategies.text("ab", min_size=1, max_size=5),
)
def test_the_text_ends_before_the_stop_string_however_it_is_split(pieces, stop):
    assert stopped(pieces, [stop]) == "".join(pieces).partition(stop)[0]


def test_the_earliest_of_several_stop_strings_wins():
    assert stopped(["one two three"], ["three", "two"]) == "one "


def test_only_a_possible_stop_string_is_held_back():
    matcher = StopStrings(["END"])
    assert [matcher.add(piece, True) for piece in ("an E", "N", "T")] == ["an ", "", "ENT"]


def test_a_prompt_has_one_bos_whoever_wrote_it(tiny):
    encoder, reference = (
        PromptEncoder(tiny.folder, None),
        AutoTokenizer.from_pretrained(tiny.folder),
    )
    chat = encoder.encode_conversation(Conversation([{"role": "user", "content": "hi"}]), 100)
    expected = reference.apply_chat_template([{"role": "user", "content": "hi"}], return_dict=False)
    assert chat.token_ids == expected
    for ids in (chat.token_ids, encoder.encode_text("hi", 100), encoder.encode_text("<s>hi", 100)):
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_a_chat_is_encoded_without_importing_torch():
    code = """if True:
        import pathlib, sys
        from router.inputs.chat.conversation import Conversation
        from router.inputs.prompts import PromptEncoder
        encoder = PromptEncoder(pathlib.Path(sys.argv[1]), None)
        chat = Conversation([{"role": "user", "content": "Hi"}])
        print(encoder.encode_conversation(chat, 99).token_ids)
        assert "torch" not in sys.modules
    """
    folder = locate(REAL_MODEL)
    printed = subprocess.check_output([sys.executable, "-c", code, folder], text=True)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_dict=False
    )
    assert printed.strip() == str(expected)
