"""The worker: vLLM's CPU worker, which drives the GPU model runner."""

from typing import Any

# First, because it swaps CUDA streams, events and pinned memory for stand-ins.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu_worker import Worker

from vllm_structured_plugin.integration.cpu_engine import interpreter, wide_blocks


class InterpretedWorker(CPUWorker):
    """A CPU worker that needs no compiled operations."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Skip CPUWorker.__init__, which binds NUMA memory through torch.ops._C.
        Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        interpreter.tune()
        wide_blocks.install()
        # Selects vLLM's torch top-k/top-p; the Triton one is slow to interpret.
        topk_topp_sampler.HAS_TRITON = False

    def determine_available_memory(self) -> int:
        # The platform always sets a size, so there is nothing to measure.
        size: int | None = self.cache_config.kv_cache_memory_bytes
        assert size is not None
        return size
