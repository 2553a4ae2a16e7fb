"""llama.cpp as a peer: SmolLM2 in its file format, and its own `llama-bench`."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cache import UnavailableError, cache_folder, download
from benchmarks.export import pretrained
from benchmarks.generation import HEAD_SIZE, SMOLLM2


def seconds(kind: str, prompt: int, tokens: int, threads: int) -> float:
    """For a prompt and the tokens after it. `kind` is a type of weight, such as "Q4_0"."""
    if (command := shutil.which(os.environ.get("LLAMA_BENCH", "llama-bench"))) is None:
        raise UnavailableError("install llama.cpp, or set LLAMA_BENCH to its llama-bench")
    work = f"-p 0 -n 0 -pg {prompt},{tokens - 1} -t {threads} -ngl 0 -r 1 -o json".split()
    done = subprocess.run([command, "-m", smollm2(kind), *work], capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"llama-bench failed: {done.stderr[-200:]}")
    return json.loads(done.stdout)[0]["avg_ns"] / 1e9


def smollm2(kind: str) -> Path:
    path = cache_folder() / f"smollm2-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _write(draft := Path(folder, path.name), kind)
            draft.replace(path)
    return path


def _write(path: Path, kind: str) -> None:
    try:
        import gguf
    except ImportError:
        raise UnavailableError("install gguf, which writes llama.cpp's files") from None

    model, writer = pretrained(SMOLLM2, "AutoModelForCausalLM"), gguf.GGUFWriter(path, "llama")
    _describe(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _rotating_neighbours(weight)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim > 1 else "F32"]
        own_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(own_name, gguf.quants.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer) -> None:
    config, tokenizer = (
        json.loads(download(SMOLLM2, f"{name}.json").read_text("utf-8"))
        for name in ("config", "tokenizer")
    )
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _rotating_neighbours(weight: np.ndarray) -> np.ndarray:
    """Transformers rotates a feature with the one half a head away, and llama.cpp with the next."""
    return (
        weight.reshape(-1, 2, HEAD_SIZE // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    )
