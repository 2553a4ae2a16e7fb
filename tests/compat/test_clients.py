"""Optimum and sentence-transformers, unmodified, on each engine. They need the `clients` extra."""

import shutil

import numpy as np
import pytest

from tests.support.clients import INSTALL, python, require

ENCODE = """
import sys, numpy
from sentence_transformers import SentenceTransformer

folder, output = sys.argv[1:]
model = SentenceTransformer(folder, backend="onnx", device="cpu")
texts = ["Zeros cost nothing.", "A second, longer sentence, so that the first one is padded.", ""]
client = model[0].auto_model
plain = model.encode(texts)
client.use_io_binding = True
numpy.savez(output, plain=plain, bound=model.encode(texts[:2]))
print(type(client.session).__module__)
if hasattr(client.session, "explain"):
    print(sum(row.kind == "sparse" for row in client.session.explain()))
"""

# Small models with seeded weights. Optimum exports each, which also runs it on the engine.
EXPORT_AND_RUN = """
import sys, numpy, torch, transformers as t
from optimum import onnxruntime as o

folder, output = sys.argv[1:]
torch.manual_seed(0)
ids = torch.randint(3, 99, (2, 7))
text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
images = {"pixel_values": torch.rand(2, 3, 16, 16)}
sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3)
bert = t.DistilBertConfig(vocab_size=99, hidden_dim=48, **sizes)
vit = t.ViTConfig(image_size=16, patch_size=4, intermediate_size=48, **sizes)
gpt = t.GPT2Config(vocab_size=99, pad_token_id=0, bos_token_id=1, eos_token_id=1, **sizes)
t5 = t.T5Config(99, 32, 16, 48, 2, num_heads=2, decoder_start_token_id=0)
results = {}
for name, module, inputs in [
    ("SequenceClassification", t.DistilBertForSequenceClassification(bert), text),
    ("ImageClassification", t.ViTForImageClassification(vit), images),
    ("CausalLM", t.GPT2LMHeadModel(gpt), text),
    ("Seq2SeqLM", t.T5ForConditionalGeneration(t5), text),
]:
    module.save_pretrained(f"{folder}/{name}")
    client = getattr(o, f"ORTModelFor{name}")
    client.from_pretrained(f"{folder}/{name}", export=True).save_pretrained(f"{output}-{name}")
    for bound in (False, True):
        model = client.from_pretrained(f"{output}-{name}", use_io_binding=bound)
        if name.endswith("LM"):
            options = dict(output_logits=True, return_dict_in_generate=True, min_new_tokens=4)
            logits = torch.stack(model.generate(**inputs, max_new_tokens=4, **options).logits)
        else:
            logits = model(**inputs).logits
        results[f"{name}, bound: {bound}"] = logits.numpy()
numpy.savez(output, **results)
print(type(model.encoder.session).__module__)
"""


@pytest.fixture(autouse=True)
def _clients():
    require("optimum", "sentence_transformers", "onnxruntime")


def compare_engines(script, folder, count):
    """Checks the script's `count` arrays, and returns what else it printed on ortlite."""
    engine, *rest = python(INSTALL + script, folder, folder / "ours").stdout.splitlines()
    assert engine.startswith("ortlite")
    assert python(script, folder, folder / "theirs").stdout.startswith("onnxruntime")
    ours, theirs = np.load(folder / "ours.npz"), np.load(folder / "theirs.npz")
    assert len(ours) == len(theirs) == count
    for name, expected in theirs.items():
        assert ours[name].shape == expected.shape, name
        assert np.linalg.norm(ours[name] - expected) < 1e-4 * np.linalg.norm(expected), name
    return rest


def test_sentence_transformers_runs_pruned_minilm(download, minilm, tmp_path):
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        shutil.copy(download("Xenova/all-MiniLM-L6-v2", f"{name}.json"), tmp_path / f"{name}.json")
    shutil.copy(minilm(0.9, sparse=True), tmp_path / "model.onnx")
    assert compare_engines(ENCODE, tmp_path, 2) == ["36"]  # steps on sparse kernels


def test_optimum_exports_saves_classifies_and_generates(tmp_path):
    compare_engines(EXPORT_AND_RUN, tmp_path, 8)
