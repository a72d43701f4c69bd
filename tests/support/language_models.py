"""Language models of transformers at toy sizes, and a padded batch for them."""

import pytest
import torch

REAL = torch.arange(5) < torch.tensor([5, 2, 4])[:, None]
DECODER = {"intermediate_size": 16, "num_key_value_heads": 1}
LANGUAGE_MODELS = {
    "BertForMaskedLM": {"intermediate_size": 16},
    "GPT2LMHeadModel": {},
    "LlamaForCausalLM": DECODER,
    "MixtralForCausalLM": {**DECODER, "num_local_experts": 3},
    "OPTForCausalLM": {"ffn_dim": 16},
    "T5ForConditionalGeneration": {"d_kv": 4, "d_ff": 16, "decoder_start_token_id": 0},
}


def language_model(name, **options):
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind(kind.config_class(**sizes, **tokens, **LANGUAGE_MODELS.get(name, {}) | options))


def padded_batch():
    ids = torch.randint(3, 20, REAL.shape)
    return {"input_ids": ids, "attention_mask": REAL.long(), "labels": ids.where(REAL, -100)}
