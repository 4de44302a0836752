"""Text as the backbone's tokens."""

from contextlib import suppress
from typing import Any, Self

from dualcast.config import ModelConfig
from dualcast.errors import CheckpointError, DualcastError
from dualcast.model.backbone_files import fetch, first_line, is_folder, on_disk

_TOKENIZER_FILES = [
    "*token*.json",
    "*.model",
    "vocab.json",
    "merges.txt",
    "chat_template*",
    "generation_config.json",
]


class TextTokenizer:
    """The backbone's text tokenizer, for text that must stay text."""

    def __init__(self, full: Any) -> None:
        """`full` is a `tokenizers.Tokenizer`."""
        from tokenizers import Tokenizer

        # It knows no added token. split_special_tokens would not do: Qwen3's <think> is not marked special.
        self._full, self._plain = full, Tokenizer(full.model)
        self._plain.normalizer, self._plain.pre_tokenizer = full.normalizer, full.pre_tokenizer
        self.controls = frozenset(full.get_added_tokens_decoder())

    @classmethod
    def load(cls, config: ModelConfig) -> Self:
        try:
            return cls(cls._open(config))
        except DualcastError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"cannot load or download the text tokenizer of {config.backbone}: {first_line(error)}"
            ) from error

    @staticmethod
    def _open(config: ModelConfig) -> Any:
        """Without transformers, which takes seconds to import."""
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(fetch(config, "tokenizer.json")))

    @staticmethod
    def fetch(config: ModelConfig) -> None:
        """Cache the tokenizer beside the backbone, so that a later forecast from news needs no network."""
        if not is_folder(config) and not on_disk(config, "tokenizer_config.json"):
            from huggingface_hub import snapshot_download

            with suppress(Exception):  # The fast path can do without.
                snapshot_download(config.backbone, revision=config.revision, allow_patterns=_TOKENIZER_FILES)

    def encode(self, text: str) -> list[int]:
        """Text as text, whatever it spells."""
        ids = self._plain.encode(text.encode(errors="replace").decode()).ids
        return [token for token in ids if token not in self.controls]

    def decode(self, ids: list[int]) -> str:
        """Without the half of a character that a cut may leave."""
        return str(self._full.decode(ids, skip_special_tokens=False)).strip().rstrip("\ufffd")
