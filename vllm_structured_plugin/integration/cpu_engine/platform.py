"""Adapts vLLM's CPU platform, leaving out the parts that need a CPU build."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_structured_plugin.integration.cpu_engine.environment import REQUIRED

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

# About 11,000 tokens for SmolLM2-135M. Left unset, vLLM claims most of the RAM.
KV_CACHE_BYTES = 512 * 2**20


class InterpretedPlatform(CpuPlatform):
    """The model runs in plain torch, and Triton's kernels run in Triton's interpreter."""

    # What a Ray cluster must offer for each worker. It takes only the names of accelerators, and
    # "GPU" would clash with our empty CUDA_VISIBLE_DEVICES.
    ray_device_key = "neuron_cores"

    def __init__(self) -> None:
        if any(os.environ.get(name) != value for name, value in REQUIRED.items()):
            raise RuntimeError(
                f"The CPU engine needs the environment {REQUIRED}. "
                f"Run the command through `python -m {__package__}`."
            )
        super().__init__()

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # Makes dtype="auto" mean float32: the interpreter has no bfloat16 arithmetic.
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: the CUDA wheel has no compiled CPU kernels."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Keep the GPU's block sizes, the bitmask kernel's among them."""

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: AttentionBackendEnum,
        attn_selector_config: AttentionSelectorConfig,
        num_heads: int | None = None,
    ) -> str:
        return f"{__package__}.attention.TorchAttentionBackend"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        # This is imported late because vllm.config itself asks for the current platform.
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        # "none" selects each layer's plain torch implementation.
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        # No super(): CpuPlatform's version turns async scheduling off.
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.InterpretedWorker"
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = KV_CACHE_BYTES

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Keep vLLM's default KV block size, which CpuPlatform would raise."""
