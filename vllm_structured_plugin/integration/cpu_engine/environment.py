"""Sets the environment variables that are read when torch, Triton or vLLM is imported."""

import os

SWITCH = "VLLM_STRUCTURED_CPU_ENGINE"

REQUIRED = {
    SWITCH: "1",
    # `triton.jit` reads this as it decorates, starting with Triton's own library,
    # which can be imported long before vLLM loads its plugins.
    "TRITON_INTERPRET": "1",
    # vLLM turns Triton off when it finds no GPU driver, unless this is empty.
    "CUDA_VISIBLE_DEVICES": "",
}

DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    # Keep the engine's internal sockets on the loopback interface.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # OpenMP threads spin while they wait, which is slow whenever cores are shared.
    "OMP_NUM_THREADS": "1",
    # Ranks may outnumber cores, which vLLM's binding of threads to cores does not allow.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # A forked child can hang in OpenMP if its parent has already run a torch operation.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


def prepare() -> None:
    """Set up this process and, through inheritance, its children."""
    os.environ.update(REQUIRED)
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    # With the value "cpu", vLLM picks its own CPU platform and skips plugins.
    os.environ.pop("VLLM_TARGET_DEVICE", None)


def platform() -> str | None:
    """Return the platform class for vLLM to use, if this engine was asked for."""
    if os.environ.get(SWITCH) != "1":
        return None
    return f"{__package__}.platform.InterpretedPlatform"
