"""Turn a folder of safetensors into one GGUF file, without torch."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from attrs import frozen
from numpy.typing import NDArray
from tqdm import tqdm

from olane import ErrorCode, ModelError

# These share Llama's tensors.
_ARCHITECTURES = {
    "granite": gguf.MODEL_ARCH.GRANITE,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
}
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows each way of splitting text into words by a name.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_LLAMA3_WORDS, "ByteLevel"): "smaug-bpe",
}
_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_Type = gguf.GGMLQuantizationType


@frozen
class _Tensor:
    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> NDArray[np.float32]:
        raw = np.fromfile(self.file, _DTYPES[self.dtype], math.prod(self.shape), offset=self.offset)
        if self.dtype == "BF16":
            raw = np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.astype(np.float32, copy=False).reshape(self.shape)


def check(folder: Path) -> None:
    """Refuse what `convert` would get wrong. This needs no weights, so it can come before them."""
    config = _json(folder / "config.json")
    if config.get("model_type") not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise _unsupported(f"its architecture is {config.get('model_type')!r}, not one of {known}")
    for key in ("rope_scaling", "attention_bias", "mlp_bias", "quantization_config"):
        if config.get(key):
            raise _unsupported(f"it uses {key}")
    if "rope_theta" not in config:
        raise _unsupported("its config.json has no rope_theta")
    _splitter(_json(folder / "tokenizer.json"))
    _require_chat_template(folder)


def convert(folder: Path, target: Path) -> None:
    """Write the model with quantized weights, holding one tensor in memory at a time."""
    check(folder)
    config = _json(folder / "config.json")
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = [each for file in sorted(folder.glob("model*.safetensors")) for each in _index(file)]
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, config)
    for tensor in tensors:
        name = names.get_name(tensor.name, try_suffixes=(".weight",))
        if name is None or tensor.dtype not in _DTYPES:
            raise _unsupported(f"it has the {tensor.dtype} tensor {tensor.name}")
        stored = _stored_as(tensor, config)
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, stored))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tqdm(tensors, "Converting", unit="tensor"):
            writer.write_tensor_data(
                gguf.quantize(_weights(tensor, config), _stored_as(tensor, config))
            )
    finally:
        writer.close()


def _stored_as(tensor: _Tensor, config: dict[str, Any]) -> gguf.GGMLQuantizationType:
    if len(tensor.shape) == 1 or tensor.shape[1] % 32:
        return _Type.F32
    # 4 bits run fastest on a CPU, but cost too much in the smallest models and in the vocabulary.
    delicate = config["hidden_size"] < 2048 or tensor.shape[0] == config["vocab_size"]
    return _Type.Q8_0 if delicate else _Type.Q4_0


def _index(file: Path) -> Iterator[_Tensor]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        offset = start + entry["data_offsets"][0]
        yield _Tensor(name, file, offset, entry["dtype"], tuple(entry["shape"]))


def _weights(tensor: _Tensor, config: dict[str, Any]) -> NDArray[np.float32]:
    weights = tensor.read()
    if not tensor.name.endswith(("q_proj.weight", "k_proj.weight")):
        return weights
    # transformers rotates the two halves of a head together, and llama.cpp neighbouring rows.
    halves = weights.reshape(-1, 2, _head_size(config) // 2, tensor.shape[1])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = _json(folder / "tokenizer.json")
    tokens = [f"[PAD{index}]" for index in range(config["vocab_size"])]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(tokenizer))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=len(tokens)).add_to_gguf(writer, quiet=True)


def _splitter(tokenizer: dict[str, Any]) -> str:
    first = tokenizer.get("pre_tokenizer") or {}
    steps = first.get("pretokenizers", [first])
    key = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
    if key not in _SPLITTERS or tokenizer.get("normalizer"):
        raise _unsupported("its tokenizer is of an unknown kind")
    return _SPLITTERS[key]


def _require_chat_template(folder: Path) -> None:
    settings = _json(folder / "tokenizer_config.json")
    if not settings.get("chat_template") and not (folder / "chat_template.jinja").exists():
        raise _unsupported("it has no chat template, so it is not a chat model")


def _json(file: Path) -> dict[str, Any]:
    if not file.exists():
        raise _unsupported(f"it has no {file.name}")
    return dict(json.loads(file.read_bytes()))


def _unsupported(reason: str) -> ModelError:
    message = f"Olane cannot convert this model: {reason}. Name a GGUF file or repo instead."
    return ModelError(message, ErrorCode.NOT_IMPLEMENTED)
