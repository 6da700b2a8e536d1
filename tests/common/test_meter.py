"""A verdict and a program depend on the constraint and the options alone."""

import json
import os
import subprocess
import sys

import pytest

from vllm_structured_plugin.common.errors import RefusalError
from vllm_structured_plugin.common.meter import cached, metered, spend

CONSTRAINTS = [
    ("regex", r"(?=.*\d)(?!.*xx)([a-z]+ ?){2,9}\b[0-9é]*"),
    ("regex", r"(?=a)[ab]*a[ab]{12}"),
    ("regex", r"(.{0,200}\n){1,100}"),
    ("json", '{"properties": {"a": {"format": "date"}, "b": {"format": "date-time"}}}'),
    ("json", '{"properties": {"a": {"format": "date"}, "b": {"multipleOf": 7, "minimum": 3}}}'),
    ("json", '{"oneOf": [{"enum": ["a", "b", 1]}, {"pattern": "^a"}, {"required": ["x", "y"]}]}'),
    ("grammar", 'root ::= [^a]{1,3} ("x" | [é-ü])*'),
]
# Prints each constraint's verdict under rising limits, up to its program's identity.
COMPILE = """
import json, sys
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.compiler.translate import translate
from vllm_structured_plugin.common.compile_limits import Limits
from vllm_structured_plugin.common.constraint import Constraint, JsonStyle
from vllm_structured_plugin.common.errors import RefusalError

def verdict(kind, text, size):
    constraint = Constraint(kind, text, JsonStyle(intended=True))
    try:
        limits = Limits(10, 2**31, 128, 512, 1000, size)
        return translate(constraint, limits, Vocabulary.of_bytes()).target.identity.hex()
    except RefusalError as error:
        return str(error)

jobs = json.load(sys.stdin)
print(json.dumps({f"{size} {text}": verdict(kind, text, size) for kind, text, size in jobs}))
"""


def verdicts(jobs, hash_seed):
    done = subprocess.run(
        [sys.executable, "-c", COMPILE],
        input=json.dumps(jobs),
        env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(done.stdout)


def test_verdicts_and_programs_are_the_same_in_any_process_and_order():
    sizes = [int(30 * 1.5**step) for step in range(20)]
    jobs = [(kind, text, size) for kind, text in CONSTRAINTS for size in sizes]
    cold = verdicts(jobs, hash_seed=1)
    assert verdicts(jobs[::-1], hash_seed=2) == cold
    for _, text in CONSTRAINTS:
        assert "max_expanded_size" in cold[f"{sizes[0]} {text}"]
        assert "max_expanded_size" not in cold[f"{sizes[-1]} {text}"]


@pytest.mark.parametrize("max_bytes", [0, 400, 10**6])
def test_a_meter_pays_once_for_each_result_whatever_the_cache_holds(max_bytes):
    @cached(max_bytes)
    def inner(units):
        spend(units)

    @cached(max_bytes)
    def outer(units):
        spend(units)
        inner(100)

    def work():
        for _ in range(3):
            outer(1)
            outer(10)
            inner(100)
            inner(1000)

    for _ in range(3):
        with pytest.raises(RefusalError), metered(1110):
            work()
        with metered(1111):
            work()


def test_a_cache_is_bounded_by_the_size_of_what_it_holds():
    computed = []

    @cached(5000)
    def text(length):
        computed.append(length)
        return "x" * length

    for length in (3000, 10, 3000, 3001, 10, 3000, 9000, 9000):
        text(length)
    assert computed == [3000, 10, 3001, 10, 3000, 9000, 9000]
