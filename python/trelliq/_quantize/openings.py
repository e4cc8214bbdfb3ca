"""How the rows begin that a model writes for itself: requests in its chat template, and the starts of documents."""

import random

from trelliq._errors import Error
from trelliq._tokenizer import Tokenizer

_COUNT = 512

_TOPICS = """
plate tectonics; the immune system; black holes; photosynthesis; prime numbers; Bayes' theorem; the French Revolution;
the Silk Road; the Roman Republic; inflation; contract law; voting systems; jazz harmony; oil painting; Stoicism;
free will; sourdough bread; marathon training; chess openings; a trip to Japan; renting a first flat; raising a puppy;
sleep; grief; a job interview; electric cars; bridges; public-key cryptography; neural networks; databases; coral reefs;
the monsoon; beekeeping; football tactics; film editing; Norse myths; a lighthouse keeper; a heist gone wrong;
two old friends who fall out; a colony on Mars; diabetes; income tax; organic chemistry; learning Spanish
""".replace("\n", " ").split(";")

_PROGRAMS = """
parses a CSV file; finds the shortest path in a graph; keeps an LRU cache; retries a failed HTTP request;
merges overlapping intervals; counts the words in many files at once; validates a date; multiplies matrices;
serves a small REST API; compresses text; evaluates arithmetic expressions; limits the rate of requests
""".replace("\n", " ").split(";")

_CODE_LANGUAGES = ("Python", "Python", "JavaScript", "TypeScript", "C++", "Rust", "Go", "Java", "Bash", "C#")

_REQUESTS = (
    "Explain {topic} in depth.",
    "Write a short story that involves {topic}.",
    "What do people get wrong about {topic}? Give a numbered list.",
    "Write a dialogue in which two people argue about {topic}.",
    "hey, i know nothing about {topic}. where do i start?",
    "Make a Markdown table that compares {topic} with {other}.",
    "Write a poem about {topic}, and then discuss it.",
    "Describe {topic} as a JSON object with nested fields.",
    "Draft an email to a colleague about {topic} and {other}.",
    "Write a {language} program that {program}, and explain it.",
    "Write tests for a {language} function that {program}.",
    "My {language} code that {program} is slow and sometimes crashes. What should I look for?",
    "Solve {a}x + {b} = {c}, and check the answer step by step.",
    "A tank holds {c} litres. It loses {a} an hour, and gains {b} each night. When is it empty? Reason carefully.",
    "Prove that the sum of the first n odd numbers is a square, and try it for n = {a}.",
)

# Each asks for a text on a topic, in its own language.
_FOREIGN_REQUESTS = (
    "请用中文详细介绍一下: {topic}",
    "请写一个故事。主题是: {topic}",
    "Escribe en español un artículo sobre: {topic}",
    "Explique en français, avec des exemples : {topic}",
    "Schreibe auf Deutsch einen Aufsatz über: {topic}",
    "次のテーマについて日本語で説明してください: {topic}",
    "Напиши подробную статью на тему: {topic}",
    "Escreva em português um texto sobre: {topic}",
    "다음 주제를 한국어로 설명해 주세요: {topic}",
    "اكتب مقالة بالعربية عن: {topic}",
)

_DOCUMENTS = (
    "# Notes on {topic}\n\n",
    "Chapter {a}\n\n",
    "Abstract. We study {topic}",
    "Q: What should I know about {topic}?\nA:",
    "// A {language} module that {program}.\n",
    '"""A module that {program}."""\n\nimport',
    "Exercise {a}.",
    "<!DOCTYPE html>\n",
    "The",
    "In",
    "I",
    '"',
)


def openings_for(tokenizer: Tokenizer | None, seed: int, row_tokens: int) -> list[list[int]]:
    """Of every eight rows, five answer a request, one of them in another language, and three are documents."""
    if tokenizer is None:
        return []
    chance = random.Random(seed)
    openings = []
    for index in range(_COUNT):
        kinds = _DOCUMENTS if index % 8 in (1, 4, 6) else _FOREIGN_REQUESTS if index % 8 == 3 else _REQUESTS
        text = chance.choice(kinds).format(
            topic=chance.choice(_TOPICS).strip(),
            other=chance.choice(_TOPICS).strip(),
            program=chance.choice(_PROGRAMS).strip(),
            language=chance.choice(_CODE_LANGUAGES),
            a=chance.randint(2, 19),
            b=chance.randint(2, 99),
            c=chance.randint(100, 9999),
        )
        asked = None if kinds is _DOCUMENTS else _as_request(tokenizer, text, row_tokens // 2)
        openings.append(asked or tokenizer.encode(text))
    return [opening for opening in openings if opening]


def _as_request(tokenizer: Tokenizer, text: str, most_tokens: int) -> list[int] | None:
    """None for a model without a template. Some templates bring a long system prompt unless they are given one."""
    for system in ([], [{"role": "system", "content": "You are a helpful assistant."}]):
        try:
            # Llama's would put in today's date.
            ids = tokenizer.encode_chat(
                [*system, {"role": "user", "content": text}], template_vars={"date_string": "1 Jul 2025"}
            )
        except Error:
            continue
        if len(ids) <= most_tokens:
            return ids
    return None
