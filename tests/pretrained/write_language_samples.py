"""Writes tiny random language models with transformers, and their outputs, to language_samples/.

pip install torch transformers
python tests/pretrained/write_language_samples.py
"""

import shutil
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).with_name("language_samples")
MODELS = ("gpt2", "llama", "llama3", "qwen2", "qwen3")
TEXT = "The cat sat on the mat, and {{ 1 + 1 }} is né."
MESSAGES = [
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Why?"},
]
_TEMPLATE = """\
{{- bos_token }}
{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("No tools.") }}{% endif %}
    {% if message.role == "assistant" %}
A:{% generation %}{{ message.content + eos_token }}{% endgeneration %}
    {%- else %}
Q:{{ message.content | tojson }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}A:{% endif %}"""


def _tokenizer(transformers, name):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": alphabet}
    tokenizer.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(vocab_size=270, **options))
    if name == "llama3":
        start = {"single": "<s> $A", "special_tokens": [("<s>", 0)]}
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(**start)
    template = None if name == "gpt2" else _TEMPLATE
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def _configs(tr):
    shared = {"vocab_size": 272, "bos_token_id": 0, "eos_token_id": 1, "num_hidden_layers": 2}
    shared |= {"hidden_size": 16, "num_attention_heads": 4, "max_position_embeddings": 256}
    sizes = {**shared, "intermediate_size": 24, "num_key_value_heads": 2}
    rope = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    return {
        "gpt2": tr.GPT2Config(**shared),
        "llama": tr.LlamaConfig(
            **sizes, tie_word_embeddings=True, attention_bias=True, mlp_bias=True
        ),
        "llama3": tr.LlamaConfig(**sizes, head_dim=8, rope_parameters=rope),
        "qwen2": tr.Qwen2Config(**sizes, tie_word_embeddings=True),
        "qwen3": tr.Qwen3Config(**sizes, head_dim=6, tie_word_embeddings=True),
    }


def main():
    import torch
    import transformers as tr

    shutil.rmtree(SAMPLES, ignore_errors=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    outputs = {}
    for name, config in _configs(tr).items():
        model, tokenizer = tr.AutoModelForCausalLM.from_config(config), _tokenizer(tr, name)
        for path, value in model.named_parameters():
            value.data.normal_(1 if value.ndim == 1 and "weight" in path else 0, 0.3)
        model.to(torch.bfloat16).save_pretrained(
            SAMPLES / name, max_shard_size="12KB" if name == "llama3" else "1GB"
        )
        tokenizer.save_pretrained(SAMPLES / name)
        model = tr.AutoModelForCausalLM.from_pretrained(SAMPLES / name, dtype=torch.float32).eval()
        tokens = torch.tensor([tokenizer.encode(TEXT)])
        outputs[f"{name}_tokens"], outputs[f"{name}_logits"] = (
            tokens[0],
            model(tokens)[0][0, :, ::9],
        )
        if tokenizer.chat_template:
            chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)
            outputs[f"{name}_chat"] = chat["input_ids"]
    np.savez(SAMPLES / "outputs.npz", **outputs)


if __name__ == "__main__":
    main()
