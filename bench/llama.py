"""llama.cpp in Q8_0, as a peer for decoding. It needs `llama-bench` on the PATH, as from conda-forge."""

import json
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

NAME = "llama.cpp, Q8_0"

# SmolLM2-135M.
LAYERS, WIDTH, INNER, HEADS, KV_HEADS = 30, 576, 1536, 9, 3
VOCABULARY = 1024
"""As many rows as one of dualcast's heads, which spares llama.cpp the text head's 49,152."""


def absence() -> str | None:
    """Why it cannot be timed here, or None if it can."""
    if shutil.which("llama-bench") is None:
        return "llama.cpp is absent: llama-bench is not on the PATH"
    return None if find_spec("gguf") else "the gguf package is not installed"


def time_decoding(
    threads: int, prompt: int = 65, tokens: int = 16, rounds: int = 9, layers: int = LAYERS
) -> list[float]:
    """Seconds for each round of reading a prompt and writing `tokens` more, on random weights.

    Loading and a warm-up are not timed. The prompt's own pass gives the first token. llama-bench feeds back
    random tokens, so it is also spared the choice of the likeliest. The fastest of four settings counts: with
    and without flash attention, and with the prompt whole or in pieces too short for BLAS to take.
    """
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        write_model(model, layers)
        options = (
            f"-p 0 -n 0 -pg {prompt},{tokens - 1} -t {threads} -r {rounds} -fa 0,1 -ub 24,512 -ngl 0 -o json"
        )
        words = ["llama-bench", "-m", str(model), *options.split()]
        runs = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    best = min(runs, key=lambda run: np.median(run["samples_ns"]))
    return [ns / 1e9 for ns in best["samples_ns"]]


def write_model(path: Path, layers: int) -> None:
    import gguf

    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)

    def add(names: list[str], *shape: int) -> None:
        kind = gguf.GGMLQuantizationType.Q8_0 if len(shape) == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(random.normal(0, 0.02, shape).astype(np.float32) + (len(shape) == 1), kind)
        for name in names:
            writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)

    def in_each_layer(*names: str) -> list[str]:
        return [f"blk.{layer}.{name}" for layer in range(layers) for name in names]

    add(["token_embd"], VOCABULARY, WIDTH)
    add(["output_norm", *in_each_layer("attn_norm", "ffn_norm")], WIDTH)
    add(in_each_layer("attn_q", "attn_output"), WIDTH, WIDTH)
    add(in_each_layer("attn_k", "attn_v"), WIDTH // HEADS * KV_HEADS, WIDTH)
    add(in_each_layer("ffn_gate", "ffn_up"), INNER, WIDTH)
    add(in_each_layer("ffn_down"), WIDTH, INNER)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
