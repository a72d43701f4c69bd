"""Models and text that stand in for downloads."""

import importlib

import pytest

WORDS = ["<end>", "a", "dull", "fine", "film", "plot", "very", "été"]
LINES = ["a dull film", "a very fine plot", "été", "a very very dull plot"] * 3


def tiny_model(folder, kind, **options):
    transformers, tokenizers = (
        pytest.importorskip("transformers"),
        pytest.importorskip("tokenizers"),
    )
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "<end>", "pad_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    kind = getattr(transformers, kind)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind(kind.config_class(vocab_size=len(WORDS), **sizes, **options)).save_pretrained(folder)
    return folder


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return importlib.import_module("safetensors.torch").load_file(file)
