"""Text normalisation and English noun phrases, for the rules that parse a reply."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from text_to_num import alpha2digit

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_ASCII_EQUIVALENTS = _FULL_WIDTH | {ord("−"): ord("-"), ord("’"): ord("'"), ord("⁄"): ord("/")}
_PRONOUN_ONE = re.compile(
    r"\b(?:each|every|the|this|that|no|any|which|other|first|last|next|from|small|large|big) one\b"
    r"|\bone[- ](?:by[- ]one|of|another|at a time|can|could|might|would)\b"
    r"|(?<=[,;(]) ?(?:and |with )?one (?:in|on|at|is|near|being|inside|within)\b"
)
_VAGUE_AMOUNT = re.compile(
    r"\b(?:(?:few|several|many|couple(?: of)?) (?:hundred|thousand|million)|(?:ten|hundred|thousand|million)s)\b"
)
_PLURAL_NUMBER = re.compile(r"\b(?:zero|one|two|three|four|five|seven|eight|nine|eleven|twelve|[a-z]+teen)s\b")
_IDIOMS = {
    r"\bhalf a dozen\b": "6",
    r"\b(?:a|1) dozen\b": "12",
    r"\ba (100+)\b": r"\1",
    r"\b(?:a|1) (?:single|lone|solitary)\b": "1",
    r"\btwice\b": "2 times",
    r"(?<!\bat )\bonce(?=\.|$)": "1 times",
}
MAX_PHRASE_WORDS = 6
_WORD = r"[a-z]+(?:-[a-z]+)*"
_PREPOSITIONS = (
    "in|on|at|of|with|without|within|by|from|to|for|into|inside|outside|near|next|under|over|above|below|behind"
    "|beside|between|around|across|along|among|after|before|than|as|per|out"
)
_FUNCTION_WORD = re.compile(
    rf"{_PREPOSITIONS}|is|are|was|were|be|been|has|have|had|do|does|did|can|could|will|would|that|which|who|where"
    r"|there|here|a|an|the|this|these|those|it|its|them|they|their|i|we|you|but|so|if|each|all|please|and|or"
    r"|visible|present|shown|seen|depicted|pictured|total|altogether|see|count|appears?|shows?|contains?|exists?"
)
_VERB = re.compile(r"left|remains?|sits?|lies?|stands?|rests?|hangs?")
_NEUTRAL_WORD = re.compile(
    r"image|picture|photo|photograph|scene|figure|given|provided|distinct|different|separate|individual|unique|solid"
    r"|colou?r(?:ed)?|exactly|only|clearly"
)
_IRREGULAR_PLURALS = {
    "people": "person",
    "children": "child",
    "feet": "foot",
    "teeth": "tooth",
    "geese": "goose",
    "mice": "mouse",
    "dice": "die",
    "vertices": "vertex",
    "nuclei": "nucleus",
}
_SYNONYMS = {"remaining": "left", "remain": "left", "remains": "left", "grey": "gray"}
_COUNT_QUESTION = re.compile(r"\b(?:how many|(?:number|count) of)(?: of)?(?: the| these)? ")
_COUNT_IMPERATIVE = re.compile(
    r"(?:^|[.\n] ?|\bplease |\byou )count(?: all| every| each)?(?: of)?(?: the)? (?!number )"
)
_BACKGROUND = re.compile(r" with [a-z ]+ background\b")
_SCOPE_PHRASE = re.compile(r" ?(?:(?:are|is)(?: there)? )?(?:in|on|at|inside|do|does)\b(?!.*\b(?:is|are|was|were)\b)")


def normalise_reply(text: str) -> str:
    """Return `text` in lower case, with ASCII digits for all numbers and no emphasis or redundant white space."""
    text = text.encode(errors="replace").decode().translate(_ASCII_EQUIVALENTS).lower()
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text)
    text = re.sub(r"(?<=\d) ?\* ?(?=\d)", "×", text)
    # A number that an underscore joins to a word is part of a name.
    text = re.sub(r"(?<=[a-z])_(?=\d)", "", text)
    text = re.sub(r"(?<=\d)[*`$]+(?=\d)", " ", text)
    text = re.sub(r"[*`$]", "", text).replace("_", " ")
    # Left as they are, "hundreds" would become 100 and "the red ones" would hold a 1.
    text = _PLURAL_NUMBER.sub("things", _VAGUE_AMOUNT.sub("dozens", text))
    # Line by line, since "twenty" above "one" is not 21.
    lines = [" ".join(line.split()) for line in text.splitlines()]
    text = "\n".join(alpha2digit(_PRONOUN_ONE.sub(" it", line), "en", threshold=0) for line in lines if line)
    for idiom, digits in _IDIOMS.items():
        text = re.sub(idiom, digits, text)
    return text


@dataclass(frozen=True)
class NounPhrase:
    """A noun with the words around it. `head` and `modifiers` hold stems."""

    head: str
    is_plural: bool
    modifiers: frozenset[str]
    rest: str  # the text after the head


@dataclass(frozen=True)
class CountedNoun:
    """The noun that a question counts. In "How many red cars are parked?", `condition` is "parked"."""

    head: str
    modifiers: frozenset[str]
    condition: frozenset[str]
    condition_is_scope: bool  # "on the table" or "does the polygon have", which a reply need not repeat
    question: str  # the normalised sentence after the cue, such as "how many"


def stem_word(word: str) -> str:
    """Return a key that is equal for the singular and plural of `word`, such as "berri" or "knif"."""
    word = re.sub(r"men$", "man", _IRREGULAR_PLURALS.get(word) or _SYNONYMS.get(word, word))
    word = re.sub(r"(?<![su])s$", "", word).removesuffix("e")
    return re.sub(r"v$", "f", re.sub(r"y$", "i", word))


def find_content_words(text: str) -> frozenset[str]:
    """Return the stems of the words in `text` that can restrict what is counted."""
    words = re.findall(_WORD, text)
    return frozenset(
        stem_word(word) for word in words if not (_FUNCTION_WORD.fullmatch(word) or _NEUTRAL_WORD.fullmatch(word))
    )


def read_noun_phrase(text: str) -> NounPhrase | None:
    """Read the noun phrase that `text` starts with. Its head is its first plural, or else its last word."""
    start = re.match(rf"(?: ?{_WORD}){{0,{MAX_PHRASE_WORDS}}}", text)
    words = list(takewhile(_is_phrase_word, re.finditer(_WORD, start[0] if start else "")))
    plural = next((index for index, word in enumerate(words) if _is_plural(word[0])), None)
    if plural is None:
        words = list(takewhile(lambda word: word[0] != "and", words))
    if not words:
        return None
    index = len(words) - 1 if plural is None else plural
    if index + 1 < len(words) and _is_plural(words[index + 1][0]):  # "sports cars"
        index += 1
    head = words[index]
    modifiers = find_content_words(text[: head.start()])
    return NounPhrase(stem_word(head[0]), plural is not None, modifiers, text[head.end() :])


@lru_cache(4096)
def find_counted_noun(question: str) -> CountedNoun | None:
    """Return the noun that `question` counts, or None if it names none or several."""
    text = normalise_reply(question)
    for cue in [*reversed([*_COUNT_QUESTION.finditer(text)]), *_COUNT_IMPERATIVE.finditer(text)]:
        sentence = re.split(r"[.?!](?: |$)|\n", text[cue.end() :], maxsplit=1)[0]
        if "how many" in text and "how many" not in cue[0]:
            continue
        if phrase := read_noun_phrase(sentence):
            if re.match(r",? (?:and|or) (?!answer|reply|give|respond|tell)|, [a-z]{3,}s(?:,| and| or)", phrase.rest):
                return None
            condition = re.split(r"[,;:(]| and (?:answer|reply|give|respond|tell)", _BACKGROUND.sub("", phrase.rest))[0]
            is_scope = _SCOPE_PHRASE.match(condition) is not None
            return CountedNoun(phrase.head, phrase.modifiers, find_content_words(condition), is_scope, sentence)
    return None


def _is_phrase_word(word: re.Match[str]) -> bool:
    return word[0] == "and" or not (_FUNCTION_WORD.fullmatch(word[0]) or _VERB.fullmatch(word[0]))


def _is_plural(word: str) -> bool:
    return word in _IRREGULAR_PLURALS or re.search(r"[^su]s$|men$", word) is not None
