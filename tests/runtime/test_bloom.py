"""A request whose Bloom filter spares it the exact check gets the rows of one that has it."""

import numpy as np
import pytest
from hypothesis import settings

from harness.text import END, Language, allowed, mask, record
from tests.support.seeds import seeded
from tests.support.sets import FLAG, TEXT, between, map_of, set_of
from vllm_structured_plugin.common.vocabulary import Vocabulary
from vllm_structured_plugin.runtime.batch.fill import Filler, Step
from vllm_structured_plugin.runtime.runtime import Runtime
from vllm_structured_plugin.runtime.table import Table

DRAFTS = 4
ONE = {"const": 1}


def pattern(regex):
    return {**TEXT, "pattern": regex}


SCHEMAS = {
    "strings": set_of(TEXT),
    "short strings": set_of({**TEXT, "maxLength": 2}),
    "an endless pattern": set_of(pattern("^[ab.]+$")),
    "a bounded pattern": set_of(pattern("^[ab]{1,3}$")),
    "a pattern with a short branch": set_of(pattern("^(a+|b|ba)$")),
    "escapes": set_of(pattern('^(a*|b\n|b")$')),
    "mixed": set_of({"anyOf": [pattern("^a*$"), between(1, 2), map_of(ONE)]}),
    "a tuple": set_of(pattern("^[ab]$"), prefixItems=[TEXT]),
    "free JSON": {"type": "object"},
    "named keys too": {**map_of(ONE), "properties": {"a": ONE, "ab": ONE}},
    "bounded keys": map_of(ONE, propertyNames=pattern("^[ab]{1,12}$")),
    "sets in a map": map_of(set_of(pattern("^a{0,9}$"))),
    "one set after another": {"type": "array", "items": set_of(pattern("^[ab]*$"))},
    "a set of maps": set_of(map_of(ONE, propertyNames=pattern("^a+$"))),
    "a union": {"anyOf": [record(a=set_of(TEXT), b=FLAG), record(a={"type": "array"}, c=FLAG)]},
}
PIECES = [
    *(bytes([byte]) for byte in b'ab12.:,"[]{} n\\'),
    *b'aa ab ", "," "] ": ":1 ":1," [" {" ." .", "" "." ],[ ],[" [], {}, ":[" "],"'.split(),
]
# With these, letters are tail bytes, and a token may hold whole entries.
RARE_PIECES = b'a" b", ","" "a" "a","a" ,"b"'.split()


@pytest.mark.parametrize("pieces", [PIECES, PIECES + RARE_PIECES], ids=["usual", "rare"])
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_rows_and_verdicts_are_those_of_the_history(schema, pieces):
    rng = seeded()
    all_pieces = (*Vocabulary.of_bytes().pieces, *(piece for piece in pieces if len(piece) > 1))
    favoured = [all_pieces.index(piece) for piece in pieces]
    vocabulary = Vocabulary(all_pieces, frozenset({END}), END)
    table = Table(vocabulary, 2**23, mask_budget_ms=1000)
    filler = Filler(table, max_requests=1, drafts=DRAFTS, mirror_bytes=2**20)
    program = Language("json", schema, max_whitespace=1).program

    def pick(row):
        candidates = allowed(row)
        preferred = [token for token in favoured if token in candidates] or candidates
        # Strings stay short, so that many are alike, and scopes stay open.
        texts = [all_pieces[token] for token in preferred]
        weights = [
            (3 if b'"' in text else 1) / (8 if b"]" in text or b"}" in text else 1)
            for text in texts
        ]
        return rng.choices(preferred, weights)[0]

    for _ in range(settings().max_examples // 6):
        matcher, judge = (Runtime(table).matcher(program, frozenset({END})) for _ in range(2))
        while not judge.is_finished and len(judge.tokens) < 50:
            drafts = []
            expected = [mask(judge)]  # `fill` always asks the history
            while len(drafts) < DRAFTS and not judge.is_finished:
                drafts.append(pick(expected[-1]))
                assert judge.accept(drafts[-1:])
                expected.append(mask(judge))
            text = b"".join(all_pieces[token] for token in judge.tokens)

            filler.fill(Step([matcher], [drafts], {}))
            assert np.array_equal(
                np.asarray(filler.mirror.end_step())[: len(expected)], expected
            ), text
            kept = rng.randint(1, len(drafts))
            judge.rollback(len(drafts) - kept)
            assert matcher.accept(drafts[:kept]), text

            match rng.randrange(30):
                case 0:
                    table.clear()
                case 1:
                    count = rng.randint(1, 8)
                    matcher.rollback(count)
                    judge.rollback(count)
                case 2:
                    tokens = rng.choices(favoured, k=2)
                    assert matcher.accept(tokens) == judge.accept(tokens), text
                    if not allowed(mask(judge)):
                        break


def test_a_repeat_is_known_after_many_entries_and_a_clear():
    table = Table(Vocabulary.of_bytes(), 2**22, mask_budget_ms=10)
    matcher = Runtime(table).matcher(Language("json", set_of(TEXT)).program, frozenset({END}))
    matcher.table_state()
    assert matcher.accept(list(b"[" + b"".join(b'"item %03d",' % n for n in range(300))))
    table.clear()
    matcher.table_state()
    assert matcher.accept(list(b'"last",'))
    table.clear()
    for repeat in (b'"item 000"', b'"item 299"', b'"last"'):
        assert not matcher.accept(list(repeat))
    assert matcher.accept([*b'"item 300"]', END])
