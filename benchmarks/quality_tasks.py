"""Requests with known answers. The texts are model-written and model-labelled.

The schemas are what Pydantic writes, which is silent about other keys.
"""

import json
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
}
