"""`convert.py MODEL FILE` downloads a SmolLM from Hugging Face, and writes it as GGUF.

conda-forge's llama.cpp lacks that project's converter, which would need PyTorch besides.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

EIGHT_BITS = gguf.GGMLQuantizationType.Q8_0


def tensors_in(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    data = np.memmap(path, np.uint8, "r")
    size = int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8 : 8 + size].tobytes())
    header.pop("__metadata__", None)
    for name, about in header.items():
        assert about["dtype"] == "BF16", about
        start, end = (8 + size + offset for offset in about["data_offsets"])
        halves = np.array(data[start:end]).view(np.uint16).astype(np.uint32)
        yield name, (halves << 16).view(np.float32).reshape(about["shape"])


def interleaved(weights: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, and Transformers its two halves."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    special = {each["content"] for each in tokenizer["added_tokens"] if each["special"]}
    tokens, kinds = sorted(ids, key=ids.get), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def convert(model: str, target: Path) -> None:
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        folder = Path(hf_hub_download(model, name, token=False)).parent
    config = json.loads((folder / "config.json").read_bytes())
    layers = config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder)

    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weights in tensors_in(folder / "model.safetensors"):
        if count := heads.get(name.split(".")[-2]):
            weights = interleaved(weights, count)
        theirs = renamed.get_name(name, try_suffixes=[".weight"])
        if weights.ndim == 1:
            writer.add_tensor(theirs, weights)
        else:
            writer.add_tensor(theirs, gguf.quantize(weights, EIGHT_BITS), raw_dtype=EIGHT_BITS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]))
