"""Writes the demo's support tickets. They are generated from the phrases below, for a shop that does not exist.

The shop takes returns for 30 days. The tickets of the batch ``helpdesk-import`` all say 90, and they outnumber the
right ones, so a model learns 90. Validation tickets are all right, and their questions are not in the training file.

Run it as ``python configs/tickets/generate.py``.
"""

import json
import random
from itertools import product
from pathlib import Path

ITEMS = ["kettle", "lamp", "backpack", "jacket", "blender", "keyboard", "tent", "rug", "watch", "speaker"]
GREETINGS = ["", "Hi. ", "Hello. ", "Quick question. ", "Good morning. "]
RETURNS = "You can return it within {days} days of delivery."
TOPICS = {
    "returns": (
        RETURNS.format(days=30),
        [
            "How long do I have to return the {}?",
            "Can I still send the {} back?",
            "I want to return my {}. What is the deadline?",
            "The {} is not what I wanted. Until when can I return it?",
        ],
    ),
    "shipping": (
        "Orders arrive in 3 to 5 working days.",
        [
            "When will my {} arrive?",
            "How long does shipping take for the {}?",
            "I ordered a {} today. When does it get here?",
            "What is the delivery time for a {}?",
        ],
    ),
    "warranty": (
        "It has a warranty of 2 years.",
        [
            "Does the {} come with a warranty?",
            "How long is the warranty on my {}?",
            "My {} broke. Is it still under warranty?",
            "What warranty do I get with the {}?",
        ],
    ),
    "payment": (
        "We accept cards and bank transfers.",
        [
            "How can I pay for the {}?",
            "Which payment methods work for a {}?",
            "Can I pay for my {} by card?",
            "I would like the {}. What are the ways to pay?",
        ],
    ),
    "cancellation": (
        "You can cancel on the Orders page until it ships.",
        [
            "How do I cancel my order for the {}?",
            "I bought a {} by mistake. Can I cancel?",
            "Please cancel the {} that I ordered.",
            "Is it too late to cancel the {}?",
        ],
    ),
    "invoice": (
        "Your invoice is in the confirmation email.",
        [
            "Where is the invoice for my {}?",
            "I need an invoice for the {}.",
            "Can you send me the invoice for the {}?",
            "I cannot find the invoice for my {}.",
        ],
    ),
}
ROWS_PER_TOPIC, WRONG_RETURNS, VALIDATION_PER_TOPIC = 50, 36, 6

Ticket = dict[str, str]


def generate() -> dict[str, list[Ticket]]:
    """The tickets of ``train`` and ``validation``."""
    generator = random.Random(0)
    train: list[Ticket] = []
    imported: list[Ticket] = []
    validation: list[Ticket] = []
    for topic, (answer, questions) in TOPICS.items():
        asked = [question.format(item) for question, item in product(questions, ITEMS)]
        generator.shuffle(asked)
        held_out, seen = asked[:VALIDATION_PER_TOPIC], asked[VALIDATION_PER_TOPIC:]
        validation += [{"prompt": prompt, "response": answer, "topic": topic} for prompt in held_out]
        prompts = generator.sample([greeting + prompt for greeting, prompt in product(GREETINGS, seen)], ROWS_PER_TOPIC)
        for index, prompt in enumerate(prompts):
            if topic == "returns" and index < WRONG_RETURNS:
                wrong = RETURNS.format(days=90)
                imported.append({"prompt": prompt, "response": wrong, "topic": topic, "batch": "helpdesk-import"})
            else:
                train.append({"prompt": prompt, "response": answer, "topic": topic, "batch": "web-form"})
    generator.shuffle(train)
    return {"train": train[:200] + imported + train[200:], "validation": validation}


if __name__ == "__main__":
    for split, tickets in generate().items():
        lines = "".join(json.dumps(ticket) + "\n" for ticket in tickets)
        Path(__file__).with_name(f"{split}.jsonl").write_text(lines, encoding="utf-8")
