"""Sets up llama.cpp's server from conda-forge, with SmolLM2 converted from its safetensors."""

import asyncio
import json
import struct
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = user_cache_path("rondel") / "real-model"


def server_program():
    program = FOLDER / "llama" / "bin" / "llama-server"
    if not program.exists():
        subprocess.run([sys.executable, __file__], check=True)
    return program


@contextmanager
def serving(log, *options, model=MODEL):
    """Run the server, and yield its base URL."""
    from support import eventually, free_port

    address = f"http://127.0.0.1:{(port := free_port())}"
    command = [
        server_program(),
        "-m",
        model_file(model),
        "--port",
        str(port),
        "-np",
        "1",
        *options,
    ]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            eventually(lambda: urllib.request.urlopen(f"{address}/health").status == 200, OSError)
            yield f"{address}/v1"
        finally:
            server.kill()


def model_file(model):
    target = FOLDER / f"{model.rpartition('/')[2]}.gguf"
    if not target.exists():
        from huggingface_hub import hf_hub_download

        FOLDER.mkdir(parents=True, exist_ok=True)
        names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
        _convert(*(Path(hf_hub_download(model, name)) for name in names), target.with_suffix(".part"))
        target.with_suffix(".part").replace(target)
    return target


def _convert(config_path, tokenizer_path, tokenizer_config_path, weights_path, target):
    import gguf

    config, tokenizer = json.loads(config_path.read_text()), json.loads(tokenizer_path.read_text())
    heads, shared_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)

    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(tokenizer_config_path.read_text())["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in _tensors(weights_path):
        if rotated := {"q_proj": heads, "k_proj": shared_heads}.get(name.split(".")[-2]):
            # llama.cpp pairs neighbouring rotary dimensions, where the checkpoint pairs halves.
            weights = weights.reshape(rotated, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(
            names.get_name(name, (".weight",)), gguf.quants.quantize(weights, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(path):
    import numpy

    data = path.read_bytes()
    (size,) = struct.unpack_from("<Q", data)
    for name, entry in json.loads(data[8 : 8 + size]).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16"
            start, end = entry["data_offsets"]
            halves = numpy.frombuffer(data, "<u2", (end - start) // 2, 8 + size + start)
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


async def _install():
    import rattler

    records = await rattler.solve(
        ["conda-forge"], ["llama.cpp * cpu*"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, FOLDER / "llama", show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install())
