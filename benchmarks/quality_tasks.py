"""Requests with known answers. The texts are model-written or generated, and model-labelled.

The schemas are silent about other keys, as Pydantic's are.
"""

import datetime
import json
import random
from typing import Literal, NamedTuple

from pydantic import BaseModel


class Task(NamedTuple):
    prompt: str
    body: dict  # what the request adds to the prompt
    facts: dict  # the right value of each field that is scored


class Order(BaseModel):
    customer_name: str
    quantity: int
    city: str


class PartialOrder(BaseModel):
    customer_name: str | None = None
    quantity: int | None = None
    city: str | None = None


class Book(BaseModel):
    title: str
    author: str
    year: int


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]


class Topic(BaseModel):
    topic: Literal["sports", "cooking", "weather", "music"]


class Forecast(BaseModel):
    city: str
    days: int | None = None
    unit: Literal["celsius", "fahrenheit"] = "celsius"


class Message(BaseModel):
    recipient: str
    text: str
    urgent: bool = False


# Each row is a text, and then the right values of its model's first fields.
ORDERS = [
    ("Tomas Berg ordered 3 desk lamps, to be sent to Malmo.", "Tomas Berg", 3, "Malmo"),
    ("Send 12 notebooks to Amina Diallo in Dakar.", "Amina Diallo", 12, "Dakar"),
    ("Priya Shah of Pune wants 2 garden chairs.", "Priya Shah", 2, "Pune"),
    ("An order from Jon Olsen in Bergen: 5 wool blankets.", "Jon Olsen", 5, "Bergen"),
]
BOOKS = [
    ("Emma, by Jane Austen, came out in 1815.", "Emma", "Jane Austen", 1815),
    ("In 1897 Bram Stoker published Dracula.", "Dracula", "Bram Stoker", 1897),
    ("Ulysses (1922) is a novel by James Joyce.", "Ulysses", "James Joyce", 1922),
    ("Mary Shelley wrote Frankenstein in 1818.", "Frankenstein", "Mary Shelley", 1818),
]
REVIEWS = [
    ("Lovely, and cheap too.", "positive"),
    ("It broke in a day.", "negative"),
    ("The best kettle that I have owned.", "positive"),
    ("Terrible. I want my money back.", "negative"),
    ("Works perfectly, and arrived early.", "positive"),
    ("Awful smell, and it leaks.", "negative"),
]
TOPICS = [
    ("The striker scored twice in the final.", "sports"),
    ("Simmer the onions in butter for ten minutes.", "cooking"),
    ("Heavy rain and strong winds are expected tonight.", "weather"),
    ("The band released a new album of jazz songs.", "music"),
    ("She won the tennis match in three sets.", "sports"),
    ("Bake the bread until the crust is brown.", "cooking"),
]
FORECASTS = [
    (f"What is the weather in {city} for the next {days} days?", city, days)
    for city, days in (("Lisbon", 3), ("Nairobi", 5), ("Osaka", 2), ("Lima", 7))
]
MESSAGES = [
    (f'Send {name} the message "{text}".', name, text)
    for name, text in (("Ines", "Good luck"), ("Ravi", "Call me"), ("Hana", "See you soon"))
]


def _facts(model, values):
    return dict(zip(model.model_fields, values, strict=False))


def _answers(instruction, model, rows):
    form = {"name": model.__name__, "schema": model.model_json_schema()}
    body = {"response_format": {"type": "json_schema", "json_schema": form}}
    return [Task(f"{instruction} {text}", body, _facts(model, values)) for text, *values in rows]


def _calls(name, model, rows, **strictness):
    function = {"name": name, "parameters": model.model_json_schema(), **strictness}
    body = {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    # Small models' chat templates leave the tools out, so the prompt has them too.
    offer = f"Call the tool {name} with the arguments {json.dumps(list(model.model_fields))}."
    return [Task(f"{offer} {text}", body, _facts(model, values)) for text, *values in rows]


NAMES = ("Ann", "Ravi", "Ines", "Tomas", "Hana", "Omar", "Lena", "Kofi", "Mei", "Pablo")
TOWNS = ("Paris", "Rome", "Oslo", "Lima", "Cairo", "Delhi", "Porto", "Kyoto", "Quito", "Perth")
FIRMS = ("Acme", "Globex", "Initech", "Umbrella", "Hooli")
FOODS = ("ham", "cheese", "olives", "onions", "mushrooms", "peppers", "tuna", "basil")
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
GENERATED = 24  # requests of each kind
_EXAMPLES = 2  # before each request, since a small model needs them to know the task


def _object(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def _generated(instruction, schema, make, make_example=None):
    """`make` gives a text, the answer as a model would write it, and the facts in that."""
    rng = random.Random(instruction)
    form = {"name": "answer", "schema": schema}
    body = {"response_format": {"type": "json_schema", "json_schema": form}}
    tasks = []
    for _ in range(GENERATED):
        examples = [(make_example or make)(rng) for _ in range(_EXAMPLES)]
        text, _, facts = make(rng)
        messages = []
        for given, answer, _ in examples:
            messages.append({"role": "user", "content": f"{instruction} {given}"})
            messages.append({"role": "assistant", "content": json.dumps(answer)})
        messages.append({"role": "user", "content": f"{instruction} {text}"})
        tasks.append(Task(text, {**body, "messages": messages}, facts))
    return tasks


def _with_repeats(pool):
    def make(rng):
        values = rng.sample(pool, 3)
        written = [values[0], values[1], values[0], values[2], values[1]][: rng.randint(4, 5)]
        text = f"Seen: {', '.join(map(str, written))}."
        return text, {"seen": written}, {"seen": frozenset(values)}

    return make


def _set_of(items):
    return _object("seen", seen={"type": "array", "items": items, "uniqueItems": True})


def _amount(rng):
    facts = {"amount": rng.choice([rng.randint(2, 99), rng.randint(2, 99) + 0.5])}
    return f"It costs {facts['amount']} euros.", facts, facts


def _payment(rng):
    card, bank = rng.randint(1000, 9999), rng.choice(FIRMS)
    text, facts = rng.choice(
        [(f"Paid with the card {card}.", {"card": card}), (f"Paid by {bank}.", {"bank": bank})]
    )
    return text, facts, facts


def _person(*keys):
    def make(rng):
        facts = {
            "name": rng.choice(NAMES),
            "age": rng.randint(20, 70),
            "city": rng.choice(TOWNS),
            "company": rng.choice(FIRMS),
        }
        parts = {"age": "is {age}", "city": "lives in {city}", "company": "works at {company}"}
        text = f"{facts['name']} {' and '.join(parts[key] for key in keys)}.".format(**facts)
        facts = {key: facts[key] for key in ("name", *keys)}
        return text, facts, facts

    return make


_PERSON = _object(city=TEXT, company=TEXT, age=INTEGER, name=TEXT)

TASKS = {
    "extraction": [
        *_answers("Extract the order as JSON.", Order, ORDERS),
        *_answers("Extract the order as JSON.", PartialOrder, ORDERS),
        *_answers("Extract the book as JSON.", Book, BOOKS),
    ],
    "classification": [
        *_answers("Classify the sentiment of this review as JSON.", Review, REVIEWS),
        *_answers("Classify the topic of this sentence as JSON.", Topic, TOPICS),
    ],
    "tool calls": [
        task
        for strictness in ({}, {"strict": True})
        for task in (
            *_calls("get_forecast", Forecast, FORECASTS, **strictness),
            *_calls("send_message", Message, MESSAGES, **strictness),
        )
    ],
    "sets of numbers": _generated(
        "List the numbers as JSON.", _set_of(INTEGER), _with_repeats(range(10, 400))
    ),
    "sets of labels": _generated(
        "List the foods as JSON.", _set_of({"enum": FOODS}), _with_repeats(FOODS)
    ),
    "sets of strings": _generated("List the towns as JSON.", _set_of(TEXT), _with_repeats(TOWNS)),
    "integer or number": _generated(
        "Give the amount as JSON.",
        _object("amount", amount={"oneOf": [INTEGER, {"type": "number"}]}),
        _amount,
    ),
    "card or bank": _generated(
        "Give the payment as JSON.",
        {"oneOf": [_object(card=INTEGER), _object(bank=TEXT)]},
        _payment,
    ),
    "optional keys, all in the text": _generated(
        "Give the person as JSON.", _PERSON, _person("age", "city", "company")
    ),
    "optional keys, two in the text": _generated(
        "Give the person as JSON.", _PERSON, _person("city")
    ),
}


COUNTRIES = {"Rome": "Italy", "Madrid": "Spain", "Berlin": "Germany", "Oslo": "Norway"}
OTHER_COUNTRIES = {"Paris": "France", "Cairo": "Egypt", "Lima": "Peru", "Kyoto": "Japan"}


def _country(countries):
    def make(rng):
        town = rng.choice(list(countries))
        facts = {"country": countries[town]}
        return f"{rng.choice(NAMES)} lives in {town}.", facts, facts

    return make


def _age(share_known):
    def make(rng):
        age = rng.randint(20, 70) if rng.random() < share_known else None
        text = f"{rng.choice(NAMES)} " + (f"is {age}." if age else "gave no age.")
        return text, {"age": age}, {"age": age}

    return make


def _date(*spellings):
    def make(rng):
        date = datetime.date(2020, 1, 1) + datetime.timedelta(rng.randrange(2000))
        facts = {"date": date.isoformat()}
        return f"It was sent on {date.strftime(rng.choice(spellings))}.", facts, facts

    return make


# In about half of each kind, the text does not fit the schema. The worked examples all do.
MISFITS = {
    "a missing label": _generated(
        "Give the country as JSON.",
        _object("country", country={"enum": list(COUNTRIES.values())}),
        _country(COUNTRIES | OTHER_COUNTRIES),
        _country(COUNTRIES),
    ),
    "a missing null": _generated(
        "Give the age as JSON, or null if it is unknown.",
        _object("age", age=INTEGER),
        _age(0.5),
        _age(1),
    ),
    "a date in another format": _generated(
        "Give the date as JSON.",
        _object("date", date={"type": "string", "format": "date"}),
        _date("%Y-%m-%d", "%B %d, %Y"),
        _date("%Y-%m-%d"),
    ),
}
