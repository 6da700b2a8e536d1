"""What the tests' stand-ins must do differently for the older of the tested versions of vLLM."""

import vllm

IS_OLDER = vllm.__version__.startswith("0.35")
NEW_PARSERS = {"ergo", "qwen4"}


def of_this_version(parsers):
    return [name for name in parsers if not (IS_OLDER and name in NEW_PARSERS)]


def handler_settings():
    if IS_OLDER:
        return {"chat_template": None, "chat_template_content_format": "string"}
    return {}


def add_logprobs(batch, logprobs):
    """To a batch that has one output."""
    if IS_OLDER:
        batch.outputs[0].new_logprobs = logprobs
    else:
        batch.packed_logprobs = logprobs._replace(cu_num_generated_tokens=[0, len(logprobs[0])])


def process(output_processor, batch):
    packed = {} if IS_OLDER else {"packed_logprobs": batch.packed_logprobs}
    return output_processor.process_outputs(batch.outputs, **packed).request_outputs
