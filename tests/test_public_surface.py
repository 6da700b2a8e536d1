"""What docs/options.md calls public: all of it is documented, and none of it goes away."""

import dataclasses
import re
from pathlib import Path

import pytest

import vllm_structured_plugin
from vllm_structured_plugin.api.compiler import RequestOptions
from vllm_structured_plugin.cli.main import main
from vllm_structured_plugin.common.options import PER_REQUEST, Options
from vllm_structured_plugin.integration.shared import messages

DOCS = Path(__file__).parent.parent / "docs"
# Add to these; never take away.
FOR_A_REQUEST = {
    "schema_reading": "literal",
    "on_unsupported": "refuse",
    "finish_within_budget": True,
    "answer_share": 0.5,
    "end_loops": True,
    "max_whitespace": 0,
    "strict_key_order": False,
    "any_key_order": True,
    "logprobs_before_mask": True,
}
FOR_THE_SERVER = """align_all_streams cache_bytes send_masks_as device_table_bytes guide_drafts
    compile_timeout_s compile_memory_bytes mask_budget_ms max_constraint_bytes max_nesting
    max_reference_depth max_choices max_expanded_size""".split()
MEMBERS = {
    "Compiler": "compile",
    "Grammar": "logits_processor matcher decode unenforced",
    "Matcher": "accept fill_bitmask allowed_tokens rollback fork is_complete is_finished tokens",
}
CONFIDENCE = ["field_confidence", "FieldConfidence"]
ERRORS = ["RefusalError", "OptionError", "MatchError"]
FLAGS = """--regex --kind --text --json --options --structured-outputs-config --additional-config
    --tool-strict-level --tool-call-parser""".split()

AUDIT_FLAGS = "--url --api-key --model --sample --concurrency --kind --json".split()


def documented(heading):
    section = (
        (DOCS / "options.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    )
    return re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)


def test_the_options():
    assert documented("For the server or one request") == list(FOR_A_REQUEST) == list(PER_REQUEST)
    assert documented("For the server only") == FOR_THE_SERVER
    assert list(Options.model_fields) == [*FOR_A_REQUEST, *FOR_THE_SERVER]
    for options in (Options.parse(FOR_A_REQUEST), Options().for_request(FOR_A_REQUEST)):
        assert options.model_dump() == {**Options().model_dump(), **FOR_A_REQUEST}


def test_the_python_api():
    package = vllm_structured_plugin
    assert sorted(package.__all__) == sorted([*MEMBERS, *CONFIDENCE, *ERRORS, "register"])
    manual = (DOCS / "python.md").read_text()
    for name, members in MEMBERS.items():
        public = {member for member in vars(getattr(package, name)) if not member.startswith("_")}
        assert public == set(members.split())
        assert [member for member in public if not re.search(f"[`.]{member}[`(]", manual)] == []
    assert all(issubclass(getattr(package, name), Exception) for name in ERRORS)
    assert list(RequestOptions.__annotations__) == list(PER_REQUEST)


def test_the_record_of_a_field():
    names = [field.name for field in dataclasses.fields(vllm_structured_plugin.FieldConfidence)]
    assert names == ["value", "probability", "overruled", "wanted"]
    assert [name for name in names if f"`{name}`" not in (DOCS / "confidence.md").read_text()] == []


def test_the_marks():
    assert messages.MARKS == ("finish_within_budget", "end_loops")


@pytest.mark.parametrize(
    ("command", "flags", "page"),
    [("check", FLAGS, "check.md"), ("audit", AUDIT_FLAGS, "confidence.md")],
)
def test_the_flags_of_check_and_audit(capsys, command, flags, page):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE) == flags
    assert [flag for flag in flags if f"`{flag}" not in (DOCS / page).read_text()] == []


def test_the_flags_of_doctor(capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "--help"])
    assert re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE) == ["--json"]
