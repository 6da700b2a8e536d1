"""Adapts vLLM's CPU worker, which drives the GPU model runner, to need no compiled operations."""

from functools import partial

# This comes first, because it swaps CUDA streams, events and pinned memory for stand-ins.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

from vllm.config import VllmConfig
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu_worker import Worker

from vllm_structured_plugin.integration.cpu_engine import interpreter


class InterpretedWorker(CPUWorker):
    def __init__(
        self,
        vllm_config: VllmConfig,
        local_rank: int,
        rank: int,
        distributed_init_method: str,
        is_driver_worker: bool = False,
    ) -> None:
        # Skip CPUWorker.__init__, which binds NUMA memory through torch.ops._C.
        Worker.__init__(
            self, vllm_config, local_rank, rank, distributed_init_method, is_driver_worker
        )
        self.parallel_config.disable_custom_all_reduce = True
        interpreter.tune(vllm_config.model_config.get_vocab_size())
        # Selects vLLM's torch top-k/top-p; the Triton one is slow to interpret.
        topk_topp_sampler.HAS_TRITON = False  # type: ignore[attr-defined]  # its imported copy
        # On x86, vLLM 0.36 would then call a compiled kernel, which its CUDA wheel lacks.
        vars(topk_topp_sampler)["apply_top_k_top_p_cpu"] = partial(
            topk_topp_sampler.apply_top_k_top_p_pytorch, allow_cpu_sync=True
        )

    def determine_available_memory(self) -> int:
        size = self.cache_config.kv_cache_memory_bytes
        assert size is not None, "the platform sets a size, so there is nothing to measure"
        return size
