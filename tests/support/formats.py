"""Random formats for structural tags, all of them well formed."""

# So few characters that free text often runs into a trigger, an end or an excluded string.
ALPHABET = "ab<>/,12"
TEXTS = ["a", "b", "ab", "ba", "<", "<a", ">", ",", ""]
ENDS = [">", "/>", "</", "b>", "aab"]
EXCLUDED = ["aa", "b,", "1", "/a"]
# None is a part of another, or of an excluded string.
TRIGGERS = ["<a", "<b", "2", ",,"]
PATTERNS = ["a+", "[ab]{2}", "(ab|b)*", "<?1"]
GRAMMARS = ['root ::= "a" root "b" | ","', "root ::= [12]+"]
SCHEMAS = [{"enum": [1, 2, 12]}, {"type": "integer", "minimum": 2, "maximum": 2}]

LEAVES = ["const_string", "any_text", "regex", "grammar", "json_schema"]
COMPOSITES = [
    "sequence",
    "or",
    "optional",
    "star",
    "plus",
    "repeat",
    "tag",
    "triggered_tags",
    "tags_with_separator",
    "dispatch",
]


class FormatMaker:
    """Makes one random format, and remembers the kinds of its parts."""

    def __init__(self, rng):
        self._rng = rng
        self._open_tags = 0
        self.kinds = set()

    def format(self, depth):
        if depth == 0:
            return self._of_kind(self._rng.choice(LEAVES), 0)
        # Within a tag, we read "dispatch" otherwise than xgrammar: see test_generated_tags.py.
        kinds = [kind for kind in COMPOSITES if not (kind == "dispatch" and self._open_tags)]
        return self._of_kind(self._rng.choice(kinds), depth)

    def _of_kind(self, kind, depth):
        self.kinds.add(kind)
        return {"type": kind, **self._fields(kind, depth)}

    def _fields(self, kind, depth):
        rng = self._rng
        match kind:
            case "const_string":
                return {"value": rng.choice(TEXTS)}
            case "any_text":
                return {"excludes": self._some(EXCLUDED, least=0)}
            case "regex":
                return {"pattern": rng.choice(PATTERNS)}
            case "grammar":
                return {"grammar": rng.choice(GRAMMARS)}
            case "json_schema":
                return {"json_schema": rng.choice(SCHEMAS)}
            case "sequence" | "or":
                return {"elements": [self._part(depth) for _ in range(rng.randint(1, 3))]}
            case "optional" | "star" | "plus":
                return {"content": self._part(depth)}
            case "repeat":
                least = rng.randint(0, 2)
                most = rng.choice([least, least + 1, -1])
                return {"content": self._part(depth), "min": least, "max": most}
            case "tag":
                return self._tag(rng.choice(TEXTS), depth)
            case "triggered_tags":
                triggers = self._some(TRIGGERS)
                begins = [
                    trigger + rest for trigger in triggers for rest in self._some(["", "a", ">"])
                ]
                return {
                    "triggers": triggers,
                    "tags": [self._tag(begin, depth) for begin in begins],
                    "excludes": self._some(EXCLUDED, least=0),
                    **self._repetition(),
                }
            case "tags_with_separator":
                return {
                    "tags": [self._tag(begin, depth) for begin in self._some(TEXTS)],
                    "separator": rng.choice(TEXTS),
                    **self._repetition(),
                }
            case "dispatch":
                return {
                    "rules": [[trigger, self._part(depth)] for trigger in self._some(TRIGGERS)],
                    "loop": rng.random() < 0.5,
                    "excludes": self._some(EXCLUDED, least=0),
                }

    def _part(self, depth):
        """Of a format of that depth."""
        inner_depth = self._rng.randrange(depth)
        if inner_depth > 0:
            self.kinds.add("nested")
        return self.format(inner_depth)

    def _tag(self, begin, depth):
        ends = self._some(ENDS)
        end = ends[0] if len(ends) == 1 else ends
        self._open_tags += 1
        content = self._part(depth)
        self._open_tags -= 1
        return {"type": "tag", "begin": begin, "content": content, "end": end}

    def _repetition(self):
        return {name: self._rng.random() < 0.4 for name in ("at_least_one", "stop_after_first")}

    def _some(self, texts, least=1):
        return self._rng.sample(texts, self._rng.randint(least, 2))
