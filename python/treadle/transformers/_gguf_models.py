"""How llama.cpp stores a Llama-family model: its settings, its names and its order of rows."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig

from treadle import GgufWeight
from treadle._errors import InvalidValueError, UnsupportedError
from treadle.loading import GgufCheckpoint, Layer
from treadle.loading._checkpoint import import_extra

_ARCHITECTURES = ("llama", "qwen2", "qwen3")  # "llama" is also Mistral's
_ROPE_FACTORS = "rope_freqs.weight"


class GgufModel:
    """Gives a file's tensors by the names that they have in Transformers."""

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._checkpoint = checkpoint
        self._architecture = checkpoint.metadata("general.architecture")
        if self._architecture not in _ARCHITECTURES:
            raise UnsupportedError(
                f"{checkpoint.path}: general.architecture is {self._architecture!r}, "
                f"but must be one of {', '.join(_ARCHITECTURES)}"
            )
        self.config = self._read_config()
        gguf = import_extra("gguf", checkpoint.path)
        kind = gguf.MODEL_ARCH[self._architecture.upper()]
        self._names = gguf.get_tensor_name_map(kind, self.config.num_hidden_layers)

    def has_layer(self, name: str) -> bool:
        return self._checkpoint.has_layer(self._stored_name(name))

    def tensor(self, name: str, shape: tuple[int, ...]) -> Any:
        return self._checkpoint.tensor(self._stored_name(name), shape)

    def layer(self, name: str, shape: tuple[int, int]) -> Layer:
        weight, bias = self._checkpoint.layer(self._stored_name(name), shape)
        if self._architecture != "llama" or not name.endswith(("q_proj", "k_proj")):
            return Layer(weight, bias)
        reorder = self._in_halves
        weight = weight.map(reorder) if isinstance(weight, GgufWeight) else reorder(weight)
        return Layer(weight, None if bias is None else reorder(bias))

    def finish(self, model: nn.Module) -> None:
        """Llama 3's scaling of the rotary embedding is stored as a divisor for each frequency."""
        if _ROPE_FACTORS in self._checkpoint.names:
            for frequencies in model.model.rotary_emb.buffers():
                frequencies /= self._checkpoint.tensor(_ROPE_FACTORS, frequencies.shape)

    def _stored_name(self, name: str) -> str:
        return str(self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name)

    def _in_halves(self, rows: Tensor) -> Tensor:
        """llama.cpp rotates neighbouring channels of a head, and Transformers its two halves."""
        pairs = rows.unflatten(0, (-1, self.config.head_dim // 2, 2))
        return pairs.transpose(1, 2).flatten(0, 2)

    def _setting(self, key: str, default: float | str | None = None) -> Any:
        key = f"{self._architecture}.{key}"
        value = self._checkpoint.metadata(key, default)
        if value is None:
            raise InvalidValueError(f"{self._checkpoint.path}: its metadata lacks {key}")
        if isinstance(value, list):
            raise UnsupportedError(f"{self._checkpoint.path}: {key} differs from layer to layer")
        return value

    def _require(self, key: str, value: float) -> None:
        """For a setting that the model in Transformers has no counterpart of."""
        if (found := self._setting(key, value)) != value:
            raise UnsupportedError(
                f"{self._checkpoint.path}: {self._architecture}.{key} is {found}, "
                f"but must be {value}"
            )

    def _read_config(self) -> PreTrainedConfig:
        checkpoint, setting = self._checkpoint, self._setting
        width, heads = setting("embedding_length"), setting("attention.head_count")
        head_dim = setting("attention.key_length", width // max(heads, 1))
        self._require("attention.value_length", head_dim)
        self._require("rope.dimension_count", head_dim)
        self._require("expert_count", 0)
        tokens = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
        return AutoConfig.for_model(
            self._architecture,
            vocab_size=checkpoint.shape("token_embd.weight")[0],
            hidden_size=width,
            intermediate_size=setting("feed_forward_length"),
            num_hidden_layers=setting("block_count"),
            num_attention_heads=heads,
            num_key_value_heads=setting("attention.head_count_kv", heads),
            head_dim=head_dim,
            max_position_embeddings=setting("context_length"),
            rms_norm_eps=setting("attention.layer_norm_rms_epsilon"),
            rope_parameters=self._read_rope(),
            attention_bias="blk.0.attn_output.bias" in checkpoint.names,
            mlp_bias="blk.0.ffn_down.bias" in checkpoint.names,
            tie_word_embeddings=not checkpoint.has_layer("output"),
            dtype=torch.bfloat16,
            **{k: checkpoint.metadata(f"tokenizer.ggml.{v}_token_id") for k, v in tokens.items()},
        )

    def _read_rope(self) -> dict[str, Any]:
        setting = self._setting
        rope = {"rope_type": "default", "rope_theta": setting("rope.freq_base", 10000.0)}
        kind = setting("rope.scaling.type", "linear")
        factor = setting("rope.scaling.factor", setting("rope.scale_linear", 1.0))
        self._require("rope.scaling.attn_factor", 1.0)
        if kind not in ("none", "linear", "yarn"):
            raise UnsupportedError(
                f"{self._checkpoint.path}: {self._architecture}.rope.scaling.type is {kind!r}, "
                "but must be none, linear or yarn"
            )
        if kind == "none" or factor in (0, 1):
            return rope
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            self._require("rope.scaling.yarn_log_multiplier", 0.0)
            self._require("rope.scaling.yarn_attn_factor", 1.0)
            trained = setting("rope.scaling.original_context_length", setting("context_length"))
            rope["original_max_position_embeddings"] = trained
            rope["beta_fast"] = setting("rope.scaling.yarn_beta_fast", 32.0)
            rope["beta_slow"] = setting("rope.scaling.yarn_beta_slow", 1.0)
        return rope
