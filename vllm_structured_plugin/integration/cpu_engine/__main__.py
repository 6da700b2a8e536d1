"""`python -m vllm_structured_plugin.integration.cpu_engine COMMAND...` runs a command on it."""

import os
import sys

from vllm_structured_plugin.integration.cpu_engine.environment import prepare

if len(sys.argv) < 2:
    sys.exit(__doc__)
prepare()
os.execvp(sys.argv[1], sys.argv[1:])
