"""What a step would take on an H100, by a roofline. None of this is measured."""

from typing import NamedTuple

BYTES_PER_SECOND = 2.6e12
FLOPS = 600e12
BYTES_PER_WEIGHT = 2
CONTEXT = 500  # the tokens that each request attends to
LAYER_SECONDS = 15e-6  # in small kernels and the gaps between them
ALL_REDUCE_SECONDS = 12e-6  # twice a layer, on several GPUs
LOGIT_BYTES = 12  # that sampling moves for each

# The host's time to launch a step.
FORWARD_LAUNCH_SECONDS = 600e-6
REQUEST_LAUNCH_SECONDS = 2e-6
LAYER_LAUNCH_SECONDS = 40e-6  # only if the step is not one CUDA graph
MAX_GRAPH_TOKENS = 512
SAMPLE_LAUNCH_SECONDS = 300e-6
DRAFTS_LAUNCH_SECONDS = 300e-6  # more, if it verifies or proposes any


ASSUMPTIONS = f"""
SIMULATED. The scheduler, the engine core and the masks are real, and the GPU is a formula:
{BYTES_PER_SECOND / 1e12:g} TB/s, {FLOPS / 1e12:g} TFLOPS, {8 * BYTES_PER_WEIGHT}-bit weights, \
and {CONTEXT} tokens of context, of which {{prompt_tokens}} are computed.
Outputs are scripted, in the tokenizer's own tokens. The kernels for masks and drafts take no time
on that GPU, and the front end is left out."""


class Model(NamedTuple):
    weights: float
    layers: int
    gpus: int = 1

    def forward_seconds(self, requests, tokens):
        reading = self.weights * BYTES_PER_WEIGHT / BYTES_PER_SECOND
        computing = 2 * self.weights * tokens / FLOPS
        cache_bytes = self.layers * 4096  # a token has 8 keys and 8 values of 128 numbers
        attending = requests * CONTEXT * cache_bytes / BYTES_PER_SECOND
        per_layer = LAYER_SECONDS + (2 * ALL_REDUCE_SECONDS if self.gpus > 1 else 0)
        return (max(reading, computing) + attending) / self.gpus + self.layers * per_layer


def sample_seconds(rows, vocabulary_size):
    return rows * vocabulary_size * LOGIT_BYTES / BYTES_PER_SECOND


MODELS = {
    "1.7B": Model(1.7e9, layers=28),
    "8B": Model(8e9, layers=32),
    "70B": Model(70e9, layers=80, gpus=4),
}
