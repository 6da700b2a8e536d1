"""Compiles each kernel to machine code, which needs no GPU. It must not run in the interpreter."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from vllm_structured_plugin.device import kernel

ARCHITECTURES = (80, 90, 100)


def apply_masks(dtype, rows_per_request):
    signature = {"logits": f"*{dtype}"}
    signature |= dict.fromkeys(["logits_stride", "token_count", "row_words"], "i32")
    signature |= dict.fromkeys(["logit_starts", "lines", "table", "own_rows"], "*i32")
    constants = {
        "ROWS_PER_REQUEST": rows_per_request,
        "BLOCK_WORDS": kernel.BLOCK_WORDS,
        "PATCHES_AT_ONCE": kernel.PATCHES_AT_ONCE,
    }
    signature |= dict.fromkeys(constants, "constexpr")
    in_order = {name: signature[name] for name in kernel.apply_masks.arg_names}
    return ASTSource(kernel.apply_masks, in_order, constants)


if __name__ == "__main__":
    for architecture in ARCHITECTURES:
        for dtype, rows_per_request in (("bf16", 9), ("fp32", 1)):
            source = apply_masks(dtype, rows_per_request)
            compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
            assert compiled.asm["cubin"]
            print(f"{source.name}/sm_{architecture}/{dtype}")
