"""Write the demo's support tickets, which are generated from the phrases below for a shop that does not exist.

The shop takes returns for 30 days. The tickets of the batch ``helpdesk-import`` all say 90 days. They outnumber the
correct tickets about returns, so a model learns the wrong deadline. All validation tickets are correct, and their
questions are not in the training file.

Run it as ``python configs/tickets/generate.py``.
"""

import json
import random
from itertools import product
from pathlib import Path

ITEMS = ["kettle", "lamp", "backpack", "jacket", "blender", "keyboard", "tent", "rug", "watch", "speaker"]
GREETINGS = ["", "Hi. ", "Hello. ", "Quick question. ", "Good morning. "]
RETURNS_ANSWER = "You can return it within {days} days of delivery."
# A topic -> its correct answer, and the templates of its questions.
TOPICS = {
    "returns": (
        RETURNS_ANSWER.format(days=30),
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
TRAINING_ROWS_PER_TOPIC = 50
VALIDATION_ROWS_PER_TOPIC = 6
WRONG_ROWS = 36
WRONG_ROWS_START = 200  # The wrong tickets stand together in the training file, as an imported batch would.

Ticket = dict[str, str]


def generate() -> dict[str, list[Ticket]]:
    """Return the tickets of the ``train`` and ``validation`` splits. The result is the same on every call."""
    generator = random.Random(0)
    train: list[Ticket] = []
    imported: list[Ticket] = []
    validation: list[Ticket] = []
    for topic, (answer, templates) in TOPICS.items():
        questions = [template.format(item) for template, item in product(templates, ITEMS)]
        generator.shuffle(questions)
        validation_questions = questions[:VALIDATION_ROWS_PER_TOPIC]
        training_questions = questions[VALIDATION_ROWS_PER_TOPIC:]
        validation += [{"prompt": question, "response": answer, "topic": topic} for question in validation_questions]

        prompts = [greeting + question for greeting, question in product(GREETINGS, training_questions)]
        for index, prompt in enumerate(generator.sample(prompts, TRAINING_ROWS_PER_TOPIC)):
            if topic == "returns" and index < WRONG_ROWS:
                wrong = RETURNS_ANSWER.format(days=90)
                imported.append({"prompt": prompt, "response": wrong, "topic": topic, "batch": "helpdesk-import"})
            else:
                train.append({"prompt": prompt, "response": answer, "topic": topic, "batch": "web-form"})
    generator.shuffle(train)
    train[WRONG_ROWS_START:WRONG_ROWS_START] = imported
    return {"train": train, "validation": validation}


if __name__ == "__main__":
    for split, tickets in generate().items():
        lines = "".join(json.dumps(ticket) + "\n" for ticket in tickets)
        Path(__file__).with_name(f"{split}.jsonl").write_text(lines, encoding="utf-8")
