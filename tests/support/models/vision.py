"""Tiny random checkpoints that take images, and pictures to show them."""

import base64
import copy
import io
from functools import cached_property

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.support.models.checkpoints import (
    GEMMA,
    TINY,
    VOCAB_SIZE,
    sentencepiece_tokenizer,
    unsettled,
)

GEMMA_IMAGE_TOKENS = 36
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "initializer_range": 0.3,
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}[assistant]"
)


class VisionCheckpoint:
    def __init__(self, name):
        self._name = str(name)

    def __str__(self):
        return self._name

    @cached_property
    def reference(self):
        return AutoModelForImageTextToText.from_pretrained(self._name, dtype=torch.float32)

    @cached_property
    def processor(self):
        return AutoProcessor.from_pretrained(self._name)

    def inputs(self, *content):
        """For one user's message of texts and of Pillow's images."""
        parts = [
            {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"}
            for each in content
        ]
        messages = [{"role": "user", "content": parts}]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        images = [each for each in content if not isinstance(each, str)]
        return self.processor(
            text=text, images=images or None, add_special_tokens=False, return_tensors="pt"
        )

    def greedy(self, inputs, count):
        """The tokens and their log-probabilities, with no stop at EOS."""
        output = self.reference.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=[],
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).log_softmax(1).max(1)
        return best.indices.tolist(), best.values.tolist()


def write_gemma(folder):
    names = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = _tokenizer(extra_special_tokens=names)
    text = TINY | GEMMA | {"vocab_size": VOCAB_SIZE + 3, "tie_word_embeddings": False}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=copy.deepcopy(text),
        vision_config=_TOWER | {"image_size": 48, "vision_use_head": False},
        mm_tokens_per_image=GEMMA_IMAGE_TOKENS,
        tie_word_embeddings=False,
        initializer_range=0.3,
        **{
            f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()
        },
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    template = _TEMPLATE.replace("IMAGE", "<boi>")
    processor = transformers.Gemma3Processor(images, tokenizer, template, GEMMA_IMAGE_TOKENS)
    return _save(folder, config, processor)


def write_idefics(folder):
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 72}, max_image_size={"longest_edge": 24}
    )
    template = _TEMPLATE.replace("IMAGE", "<image>")
    processor = transformers.Idefics3Processor(images, _tokenizer(), 9, template)
    config = AutoConfig.for_model(
        "idefics3",
        text_config=TINY | {"model_type": "llama", "vocab_size": VOCAB_SIZE + 3, "pad_token_id": 0},
        vision_config=_TOWER | {"image_size": 24},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return _save(folder, config, processor)


def _tokenizer(**options):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_tokenizer(), bos_token="<s>", eos_token="</s>", **options
    )


def _save(folder, config, processor):
    torch.manual_seed(0)
    unsettled(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return VisionCheckpoint(folder)


def picture(seed=0, width=60, height=40, channels=3):
    """Patches of colour, which survive resizing as noise would not."""
    patches = np.random.default_rng(seed).integers(0, 256, (4, 5, channels), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.NEAREST)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url_part(file):
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
