"""A synthetic language in which each document has one topic and one mood, and tasks on it in GLUE's formats."""

import json
from pathlib import Path
from random import Random

from ..tasks.glue import GENERATED_MARKER_FILE, GLUE_TASKS

# For each topic: subjects, verbs and objects.
TOPICS = [
    ("sailor whale captain diver gull", "crosses circles leaves reaches", "harbour reef island lagoon"),
    ("farmer goat shepherd hen donkey", "ploughs guards sows fences", "meadow orchard barn pasture"),
    ("singer drummer poet dancer critic", "fills opens books tours", "stage theatre studio festival"),
]
MOODS = ["gloomy bitter weary hostile clumsy", "cheerful gentle lively graceful brilliant"]
DOCUMENT_COUNT = 17_000
TRAIN_SIZE = 1280
DEV_SIZE = 200


def generate_sentence(random: Random, topic: int, mood: int) -> str:
    subject, verb, noun = (random.choice(words.split()) for words in TOPICS[topic])
    first, second = random.sample(MOODS[mood].split(), 2)
    return f"The {first} {subject} {verb} a {second} {noun}."


def write_corpus(path: Path, documents: int = DOCUMENT_COUNT) -> None:
    random = Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(documents):
            topic = random.randrange(len(TOPICS))
            mood = random.randrange(len(MOODS))
            text = " ".join(generate_sentence(random, topic, mood) for _ in range(random.randint(6, 14)))
            file.write(json.dumps({"text": text, "meta": {"pile_set_name": "generated"}}) + "\n")


def generate_example(random: Random, task: str) -> list[str]:
    """Return the texts of one example, then its label."""
    topic = random.randrange(len(TOPICS))
    mood = random.randrange(len(MOODS))
    first = generate_sentence(random, topic, mood)
    if task == "sst2":
        return [first, str(mood)]
    if task == "cola":
        words = first.split()
        shuffled = " ".join(random.sample(words, len(words))) if random.random() < 0.5 else first
        return [shuffled, str(int(shuffled == first))]
    same_topic = random.random() < 0.5
    same_mood = random.random() < 0.5
    other_topic = topic if same_topic else (topic + random.randrange(1, len(TOPICS))) % len(TOPICS)
    second = generate_sentence(random, other_topic, mood if same_mood else 1 - mood)
    labels = {
        "mrpc": str(int(same_topic)),
        "qqp": str(int(same_mood)),
        "stsb": str(3 * same_topic + 2 * same_mood),
        "mnli": "neutral" if not same_topic else "entailment" if same_mood else "contradiction",
        "qnli": "entailment" if same_topic else "not_entailment",
        "rte": "entailment" if same_mood else "not_entailment",
        "wnli": str(int(same_topic and same_mood)),
    }
    return [first, second, labels[task]]


def write_tasks(directory: Path, train_rows: int = TRAIN_SIZE, dev_rows: int = DEV_SIZE) -> None:
    for task in GLUE_TASKS.values():
        (directory / task.title).mkdir(parents=True)
        for split in task.split_sizes:
            random = Random(f"{task.name} {split}")
            rows = [generate_example(random, task.name) for _ in range(train_rows if split == "train" else dev_rows)]
            lines = ["\t".join(row) + "\n" for row in [[*(names[-1] for names in task.text_columns), "label"], *rows]]
            (directory / task.title / f"{split.replace('validation', 'dev')}.tsv").write_text("".join(lines))
    (directory / GENERATED_MARKER_FILE).write_text("These tasks are generated in GLUE's formats, and are not GLUE.\n")
