"""Real servers on loopback ports, and a model for them to serve. For the tests and the accuracy benchmark."""

import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from bisect_hooks.core.tensorfile import TensorFile, write_tensors
from tests import ggufs
from tests.environments import environment, interpreter

START_SECONDS = 600


def talking_model(folder, seed=0, ascii_only=True, **overrides):
    """A tiny Llama with a tokenizer. It never chooses part of a character, unless it is asked to."""
    ggufs.with_tokenizer(folder, seed, architectures=["LlamaForCausalLM"], **overrides)
    if ascii_only:
        file = TensorFile(folder / "model.safetensors")
        arrays = {name: file[name].copy() for name in file.shapes}
        vocabulary = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
        spoken = [id for piece, id in vocabulary.items() if piece.isascii() or piece == "Ġ"]
        silent = [id for id in range(len(arrays["lm_head.weight"])) if id not in spoken]
        arrays["lm_head.weight"][silent] = 0
        del file
        write_tensors(folder / "model.safetensors", arrays, {"format": "pt"})
    return folder


@contextmanager
def serving(command, ready="/health", environment_of=lambda port: {}):
    """Runs `command(port)`, and gives its address once `ready` answers."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    variables = {**os.environ, "HF_HUB_OFFLINE": "1", **environment_of(port)}
    variables.pop("PYTHONPATH", None)
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
    with tempfile.TemporaryFile() as log, httpx.Client(trust_env=False, verify=False, timeout=30) as client:
        process = psutil.Popen(list(map(str, command(port))), stdout=log, stderr=log, env=variables)
        try:
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if client.get(url + ready).is_success:
                        break
                time.sleep(0.05)
            else:
                log.seek(0)
                raise AssertionError(
                    f"The server did not start:\n{log.read().decode(errors='replace')[-4000:]}"
                )
            yield url
        finally:
            with suppress(psutil.Error):
                for one in [*process.children(recursive=True), process]:
                    with suppress(psutil.Error):
                        one.kill()
            process.wait()


def _program(prefix, name):
    return prefix / ("Library/bin" if os.name == "nt" else "bin") / name


def _at(port):
    return ["--host", "127.0.0.1", "--port", port]


def llama_server(gguf, *flags):
    program = _program(ggufs.prefix(), "llama-server")
    return serving(lambda port: [program, "-m", gguf, *_at(port), "-t", 1, "-c", 2048, "--poll", 0, *flags])


@contextmanager
def mlx_server(folder, *flags):
    python = interpreter(environment("mlx"))
    with (
        tempfile.TemporaryDirectory() as hub,
        serving(
            lambda port: [python, "-m", "mlx_lm", "server", "--model", folder, *_at(port), *flags],
            environment_of=lambda port: {"HF_HUB_CACHE": hub},
        ) as url,
    ):
        yield url


def mlx_quantized(folder, out, bits):
    convert = ["-m", "mlx_lm", "convert", "--hf-path", folder, "--mlx-path", out, "-q", "--q-bits", str(bits)]
    subprocess.run([interpreter(environment("mlx")), *convert], check=True, capture_output=True)
    return out


def vllm_server(folder, *flags):
    program = environment("vllm-newest") / "bin" / "vllm"
    small = ["--enforce-eager", "--max-model-len", 512, "--kv-cache-memory-bytes", 1 << 26]
    return serving(
        lambda port: [
            program,
            "serve",
            folder,
            *_at(port),
            *small,
            "--distributed-executor-backend",
            "uni",
            *flags,
        ]
    )


def sglang_server(folder, *flags):
    launch = [interpreter(environment("sglang")), "-m", "sglang.launch_server", "--model-path", folder]
    on_cpu = ["--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"]
    # With no --nccl-port it would look for a free one on every interface.
    return serving(
        lambda port: [*launch, *_at(port), *on_cpu, "--max-total-tokens", 2048, "--nccl-port", 1, *flags]
    )


@contextmanager
def ollama_server(modelfiles):
    """With a model of each name, made from the text of its Modelfile."""
    program = _program(environment("ollama") / "prefix", "ollama")
    with tempfile.TemporaryDirectory() as home:

        def variables(port):
            return {
                "HOME": home,
                "OLLAMA_MODELS": f"{home}/models",
                "OLLAMA_NO_CLOUD": "1",
                "OLLAMA_HOST": f"127.0.0.1:{port}",
            }

        with serving(lambda port: [program, "serve"], "/api/version", variables) as url:
            for name, text in modelfiles.items():
                Path(home, "Modelfile").write_text(f"{text}PARAMETER num_thread 1\n", encoding="utf-8")
                known = {**os.environ, **variables(url.rpartition(":")[2])}
                subprocess.run(
                    [program, "create", name, "-f", f"{home}/Modelfile"],
                    env=known,
                    check=True,
                    capture_output=True,
                )
            yield url
