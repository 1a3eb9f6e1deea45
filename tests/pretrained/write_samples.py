"""Writes tiny random models with transformers, and what it computes with them, to samples/.

pip install torch transformers sentence-transformers
python tests/pretrained/write_samples.py
"""

import shutil
import string
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).with_name("samples")
TEXTS = [
    "A cat.",
    "",
    "  The dog ate it, and then slept for 12 hours  ",
    "né 東京",
    "so long " * 30,
]
IMAGE_MODELS = ("vit", "dinov2", "dinov2_registers")
TEXT_MODELS = ("bert_mean", "bert_cls", "roberta_max", "bert_plain")
OTHER_SIZE = 20


def images():
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in ((21, 34), (40, 17), (5, 5))]


def _randomised(model):
    for name, value in model.named_parameters():
        value.data.normal_(1 if "norm" in name.lower() and "weight" in name else 0, 0.3)
    return model.eval()


def _write_image_model(name, model, processor, larger):
    model.save_pretrained(SAMPLES / name, max_shard_size="4KB" if name == "dinov2" else "1GB")
    processor.save_pretrained(SAMPLES / name)
    options = {"interpolate_pos_encoding": True} if name == "vit" else {}
    states = [
        model.base_model(**processor(images(), return_tensors="pt", **size), **options)[0].numpy()
        for size in ({}, larger)
    ]
    return {name: states[0], f"{name}_resized": states[1]}


def _tokenizer(transformers):
    import tokenizers

    letters = string.ascii_lowercase + ".,"
    words = [
        "[UNK]",
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "cat",
        "dog",
        *letters,
        *(f"##{c}" for c in letters),
    ]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(5)  # The file's own truncation must be ignored.
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")


def main():
    import sentence_transformers as st
    import torch
    import transformers as tr
    from sentence_transformers.sentence_transformer import modules

    shutil.rmtree(SAMPLES, ignore_errors=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, outputs = {**sizes, "patch_size": 4}, {}

    config = tr.ViTConfig(**vision, intermediate_size=12, image_size=12)
    model, processor = tr.ViTForImageClassification(config), tr.ViTImageProcessor(size=12)
    outputs |= _write_image_model("vit", _randomised(model), processor, {"size": OTHER_SIZE})
    for name, model in {
        "dinov2": tr.Dinov2Model(tr.Dinov2Config(**vision, image_size=16)),
        "dinov2_registers": tr.Dinov2WithRegistersModel(
            tr.Dinov2WithRegistersConfig(**vision, image_size=28, num_register_tokens=2)
        ),
    }.items():
        processor = tr.BitImageProcessor(size={"shortest_edge": 15}, crop_size=12)
        larger = {"size": {"shortest_edge": 25}, "crop_size": OTHER_SIZE}
        outputs |= _write_image_model(name, _randomised(model), processor, larger)

    text = {**sizes, "intermediate_size": 12, "vocab_size": 64, "max_position_embeddings": 40}
    for name in TEXT_MODELS:
        folder, (kind, pooling) = str(SAMPLES / name), name.split("_")
        if kind == "bert":
            model = tr.BertForMaskedLM(tr.BertConfig(**text))
        else:
            model = tr.XLMRobertaModel(tr.XLMRobertaConfig(**text, type_vocab_size=1))
        _randomised(model).save_pretrained(folder)
        _tokenizer(tr).save_pretrained(folder)
        if pooling != "plain":
            parts = [modules.Transformer(folder, max_seq_length=30), modules.Pooling(8, pooling)]
            parts += [modules.Normalize()] * (pooling == "mean")
            st.SentenceTransformer(modules=parts).save(folder, create_model_card=False)
        outputs[name] = st.SentenceTransformer(folder).encode(TEXTS)
    np.savez(SAMPLES / "outputs.npz", **outputs)


if __name__ == "__main__":
    main()
