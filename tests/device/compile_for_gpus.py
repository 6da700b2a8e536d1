"""Compiles each kernel to machine code, which needs no GPU. It must not run in the interpreter."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from vllm_structured_plugin.device import kernel
from vllm_structured_plugin.device.drafting import kernels as drafting

ARCHITECTURES = (80, 90, 100)
# All other arguments point to 32-bit integers.
TYPES = {
    "i32": "logits_stride token_count row_words logit_count drafts_stride".split(),
    "*i64": "drafts scores slots draft_step".split(),
}
FOR_LOGITS = [kernel.apply_masks, drafting.guide]
FOR_WALKS = [drafting.locate, drafting.improve, drafting.advance]


def source_of(function, dtype, drafts):
    types = {name: of_name for of_name, names in TYPES.items() for name in names}
    types["logits"] = f"*{dtype}"
    constants = {
        "ROWS_PER_REQUEST": drafts + 1,
        "DRAFTS": max(drafts, 1),
        "BLOCK_WORDS": kernel.BLOCK_WORDS,
    }
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*i32") for name in function.arg_names}
    used = {name: value for name, value in constants.items() if name in signature}
    return ASTSource(function, signature, used)


if __name__ == "__main__":
    for architecture in ARCHITECTURES:
        for function in FOR_LOGITS + FOR_WALKS:
            options = {"num_warps": 1} if function in FOR_WALKS else {}
            for dtype, drafts in (("bf16", 8), ("fp32", 0)):
                source = source_of(function, dtype, drafts)
                target = GPUTarget("cuda", architecture, 32)
                assert triton.compile(source, target=target, options=options).asm["cubin"]
                print(f"{source.name}/sm_{architecture}/{dtype}")
