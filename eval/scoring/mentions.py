"""The numbers in a normalised reply that could be counts, and how strongly their context asserts each one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from eval.scoring.text import CountedNoun, read_noun_phrase

MAX_DIGITS = 9
CONTEXT_LENGTH = 160  # characters read on each side of a number, which bounds the work for each
SENTENCE_END = re.compile(r"[.!?](?: |$)|\n")
CLAUSE_END = re.compile(r"[.!?,;:](?: |$)|\n| (?:and|but|while|though|although|plus) ")
_NUMBER = r"\d+(?:,\d{3}(?!\d))*(?:\.\d+)?"
# Numbers joined into a range, a choice or a fraction are one mention, which names no count.
_NUMBERS = re.compile(
    rf"(?<![\w.])(?<![a-z]-)(?:between {_NUMBER} and {_NUMBER}"
    rf"|-?\.?{_NUMBER}(?: ?(?:[-–—~/]|,? ?or|to) ?(?:maybe |perhaps |possibly )?{_NUMBER})*)(?!\w|\.\d)",
    re.ASCII,
)
_UNCOUNTED = re.compile(r"\b(?:another|the others|the rest|none of|dozens|(?:maybe|perhaps|possibly|probably) more)\b")
_NOUN_PHRASE_WORD = r"(?!(?:that|to|of|in|on|between|for|about) )[a-z]+ "
_DENIAL = re.compile(
    r"(?:(?:\bno|(?:\bnot|n't)(?: see| contain| have| show| find)? any)"
    r"(?= (?!(?:\w+ )?(?:other|more|additional|brackets|braces|numbers|words|labels|images|means|ways|instructions"
    r"|gaps|spaces|overlap\w*)\b)"
    rf"(?:{_NOUN_PHRASE_WORD}){{0,4}}?"
    r"(?:[a-z]{2,}[^su\W]s|people|object|circle|dot|shape|square|triangle|hexagon|star)\b))"
    r"|\b(?:none|nothing)\b(?! (?!in\b|visible\b)[a-z])"
)
_LIST_MARKER = re.compile(r"^(\d{1,3})[.)] (?=\D)", re.MULTILINE)
_NOT_COUNTS = re.compile(
    "|".join(
        [
            r"\b\d+ ?(?:[x×]|by|\\times) ?\d+\b",  # a size or a grid
            r"[(\[] ?-?\d+(?:\.\d+)?(?: ?, ?-?\d+(?:\.\d+)?)+ ?[)\]]",  # coordinates
            r"\b1, ?2(?:, ?\d+\b(?! [a-z]))+",  # counting aloud
            r"\b(?:row|column|step|line|group|cluster|quadrant|image|figure|circle|object|dot|item|shape) \d+\b"
            r"(?= ?[:(-]| (?:has|is|contains|shows)\b)|#\d+",  # a label
            r"\b(?:in|from|since) (?:19|20)\d\d\b",  # a year
        ]
    )
)
_UNITS = r"px|pixels?|[ckm]?m|met(?:er|re)s?|miles?|inch(?:es)?|feet|foot|units?|degrees?|percent|years? old|o'clock"
_GROUPINGS = (
    r"rows?|columns?|groups?|clusters?|quadrants?|pairs?|sets?|colou?rs?(?! [a-z]+s\b)|types?|kinds?|categor(?:y|ies)"
    r"|sizes?|sides?|images?|steps?|ways?|moment|things? (?:to|stand)"
)
_MEASURES_OTHER_THINGS = re.compile(
    rf" ?(?:%|°|-[a-z]|(?:(?:different|distinct|horizontal|vertical|separate|main) )?(?:{_UNITS}|{_GROUPINGS})\b)"
)
_IS_NO_COUNT = re.compile(
    r"\b(?:(?:radius|diameter|size|width|height|value|score|accuracy) of"  # a measure
    r"|(?:rows|columns|groups|clusters|colou?rs)(?: is|\"? ?[:=])"
    r"|the number \"?|(?:marked|labell?ed|numbered)(?: as)? \"?"  # text in the image
    r"|the|these|those|(?<!in )all|every"  # things that are taken as known
    r"|out of(?: a total of)?|no|not|rather than|instead of) ?$"
)
_BOUND_BEFORE = re.compile(
    r"(?:\b(?:than|not|at (?:least|most)|over|under|above|below|up to|minus|negative)|[<>≤≥^]) ?$",
)
_BOUND_AFTER = re.compile(
    r"\+(?! ?\d)| ?[\^¼½¾²³⁰-⁹⅐-⅞]|(?: [a-z]+){0,3},? or (?:more|fewer|less)\b"
    r"| (?:and a half|dozen|1000+|less than)\b| (?:or|to) \{?\d"
)
_HEDGES = r"(?:about|around|approximately|roughly|exactly|precisely|only|just|still|indeed|actually|clearly|now|be)"
_LINK = rf"(?:[ \"':=,(\[{{~≈]|\\text\b|\b{_HEDGES}\b)*$"
_IS = r"(?: is| are| was| would be| will be| should be| (?:appears|seems) to be| comes to| equals|\"? ?[:=])"
_STATES = (
    r"\b(?:there(?:'s| is| are| were| (?:will|would) be| (?:appears?|seems?) to be)|it(?:'s| is)|that(?:'s| is)"
    r"|(?:i|we|you)(?: can| could| have)?(?: \w+ly)? (?:see|saw|count(?:ed)?|find|found|get|have|observe|identify"
    r"|estimate)"
    r"|(?:image|picture|photo|photograph|figure|scene|diagram|chart|graph|plot|table)(?: \w+){0,2}?"
    r" (?:shows?|contains?|has|holds|depicts|features|displays|includes|consists of)"
    rf"|(?:number of|count of|count (?:with)?in) [^,;:]+?{_IS})"
)
_ANSWER = re.compile(
    rf"(?:\b(?:answer(?: to (?:the|your|this) question)?|final (?:value|count|number|result)){_IS}?|\\boxed ?){_LINK}"
)
_TOTAL = re.compile(
    rf"(?:\b(?:total|altogether|in all|overall)(?: of| count| number)?{_IS}?|\btotal (?:number|count) of [^,;:]+?{_IS}"
    rf"|\b(?:total|altogether|in all|overall),? {_STATES}|\btotal(?:ing|ling|s)|\bcount{_IS}|[\d)}}] ?="
    rf"|, (?:so|making|giving)(?: {_STATES})?){_LINK}"
)
_TOTAL_AFTER = re.compile(r"(?: [a-z]+){0,3}? (?:in total|total|altogether|in all)\b(?! ?(?:[:=] ?\d|of\b|is\b))")
_STATED = re.compile(rf"{_STATES}{_LINK}")
_OPENS_SENTENCE = re.compile(rf"(?:\W*(?:yes|so|therefore|thus|hence|actually|wait|correction|make that)\b)?{_LINK}")
_STANDS_ALONE = re.compile(r"(?: (?!are |is |of )[a-z]+){0,2}\W*$")
_CONCLUDES = re.compile(r"\W*(?:so(?! far)|therefore|thus|hence|in conclusion|in summary|that makes|answer)\b")
_SUPPOSED = re.compile(
    r"\b(?:if|whether|unless|suppose|assum\w+|not|never|example|usually|typically|said|thought|(?:are|is) there)\b"
    r"|n't\b"
)
_SUMMARY_CUE = re.compile(r", (?:for a total|so|making|giving)\b")  # earlier locations are those of the parts
_LOCATION = r"(?:left|right|top|bottom|upper|lower|middle|inner|outer|foreground|\d+(?:st|nd|rd|th))"
_PART_BEFORE = re.compile(
    rf"\b(?:(?:in|on|at) the {_LOCATION}\b(?! of)|(?:in|on|for|within) each\b)"
    rf"|^\W*(?:the )?(?:{_LOCATION}|each|every|(?:row|column|group|quadrant) \d)\b|\b(?:rows?|columns?|groups?) of $"
    r"|\bso far\b|\beach (?:\w+ )?(?:has|contains|holds)\b"
)
_PART_AFTER = re.compile(
    rf"(?: [a-z]+){{0,3}}? (?:each|apiece|per|every|as well|too|so far|(?:in|on|at) the {_LOCATION})\b"
    r"| (?:more|other|additional|extra|times (?:\d|as|[a-z]+er\b))"
)
_ADDS_ANOTHER = re.compile(
    r"(?:(?: [a-z]+){1,5}, \d+)*(?: [a-z]+){0,5}?,? ?(?:\band|\bplus|\bas well as|\+) ?\{?"
    r"(?:[1-9]\d*\b(?!\}? (?:of|are|is)\b)|(?:an?|some|several|many|more)\b)"
)
_OPERAND_SUFFIX = re.compile(r"(?: [a-z]+| \([a-z ]+\)){0,3} ?(?:[-+=×]|minus) ?\{?\d")
_LABEL = re.compile(r"(?:\bnumber of ([a-z ]+) (?:is|are)|([a-z][a-z ]*)\"? ?[:=]) ?\{?$")
_END_OF_NAME = re.compile(
    r"[^a-z ]|\b(?:in|on|at|of|with|that|which|who|and|or|is|are|was|were|have|has|left|visible|present|total)\b"
)
_COUNTS_THINGS = re.compile(r"[a-z]s\b|\b(?:people|men|women|children|number|result|value)\b")
_IS_INCIDENTAL = re.compile(r"\b(?:with|of|in|into|on|at|by|from|to|for|among|and|or|an?(?: \w+)?) (?:about )?$")


@dataclass(frozen=True)
class Mention:
    """One number of a reply, with its context."""

    count: int | None  # None for a range, a bound, a fraction, a negative number, or things left uncounted
    start: int
    before: str  # the text on each side, as far as its sentence goes
    after: str
    is_denial: bool = False  # "no circles"

    @property
    def clause_before(self) -> str:
        """The part of `before` that is in the same clause as the number."""
        return CLAUSE_END.split(self.before)[-1]


def create_mention(text: str, start: int, end: int, count: int | None, is_denial: bool = False) -> Mention:
    """Create the mention of `count` that spans `start` to `end` in `text`.

    A bound such as "more than 5" gets no count. `is_denial` is true for a phrase such as "no circles".
    """
    # A colon may stand on the line above what it announces.
    before = SENTENCE_END.split(text[max(0, start - CONTEXT_LENGTH) : start].replace(":\n", ": ") + "|")[-1][:-1]
    after = SENTENCE_END.split(text[end : end + CONTEXT_LENGTH], maxsplit=1)[0]
    is_bound = _BOUND_BEFORE.search(before) or _BOUND_AFTER.match(after)
    return Mention(None if is_bound else count, start, before, after, is_denial)


def find_mentions(text: str, noun: CountedNoun | None = None) -> list[Mention]:
    """Return the possible counts in `text`, in order. With `noun`, numbers that repeat the question are skipped."""
    mentions = _drop_thresholds(list(_iter_numeric_mentions(text, noun)), text)
    mentions += [create_mention(text, *match.span(), None) for match in _UNCOUNTED.finditer(text)]
    mentions += [create_mention(text, *match.span(), 0, is_denial=True) for match in _DENIAL.finditer(text)]
    return sorted(mentions, key=lambda mention: mention.start)


def _iter_numeric_mentions(text: str, noun: CountedNoun | None) -> Iterator[Mention]:
    masked = _NOT_COUNTS.sub(lambda match: " " * len(match[0]), text)
    markers = _find_list_markers(text)
    for match in _NUMBERS.finditer(masked):
        mention = create_mention(text, *match.span(), _parse_integer(match[0]))
        is_no_count = _MEASURES_OTHER_THINGS.match(mention.after) or _IS_NO_COUNT.search(mention.before)
        if noun and _is_before_noun(mention, noun):  # rows, sides and colours are counts when the question counts them
            is_no_count = _IS_NO_COUNT.search(mention.before)
        elif noun and _is_repeated_from_question(match[0], mention, noun):
            continue
        if not is_no_count and mention.start not in markers:
            yield mention


def _is_before_noun(mention: Mention, noun: CountedNoun) -> bool:
    phrase = read_noun_phrase(mention.after)
    return phrase is not None and phrase.head == noun.head


def _is_repeated_from_question(number: str, mention: Mention, noun: CountedNoun) -> bool:
    """Return whether the question has `number` beside the same word, as in "36 houses" or "than 9"."""
    neighbours = [f"{number} {word}" for word in mention.after.split()[:1]]
    neighbours += [f"{word} {number}" for word in mention.before.split()[-1:]]
    return any(f" {pair.rstrip(',;:')} " in f" {noun.question} " for pair in neighbours)


def _find_list_markers(text: str) -> set[int]:
    """Return the offsets of list item numbers. No list opens with 7, so "7. They are black." is a count."""
    return {match.start() for match in _LIST_MARKER.finditer(text) if match.start() > 0 or match[1] == "1"}


def _drop_thresholds(mentions: list[Mention], text: str) -> list[Mention]:
    """Drop each bound that qualifies an exact number in its clause: "4 towers with more than 3 windows"."""
    clauses: list[list[Mention]] = []
    for mention in mentions:
        if clauses and not CLAUSE_END.search(text, clauses[-1][-1].start, mention.start):
            clauses[-1].append(mention)
        else:
            clauses.append([mention])
    kept = []
    for clause in clauses:
        kept += [mention for mention in clause if not _BOUND_BEFORE.search(mention.before)] or clause
    return kept


def _parse_integer(text: str) -> int | None:
    whole = re.fullmatch(rf"(\d{{1,{MAX_DIGITS}}})(?:\.0+)?", re.sub(r",(?=\d{3})", "", text))
    return int(whole[1]) if whole else None


class Claim(IntEnum):
    """How strongly the context asserts that a number is the count."""

    PASSING = 0  # "a target with seven rings"
    STATED = 1  # "there are 7"
    TOTAL = 2  # "7 in total"
    CONCLUSION = 3  # "Therefore, there are 7"
    ANSWER = 4  # "the answer is 7"


def classify_claim(mention: Mention) -> Claim:
    """Return the strength of the claim that `mention` is the count."""
    if is_supposed(mention):
        return Claim.PASSING
    if _ANSWER.search(mention.before):
        return Claim.ANSWER
    if _TOTAL.search(mention.before) or _TOTAL_AFTER.match(mention.after):
        claim = Claim.TOTAL
    elif _STATED.search(mention.before) or _is_standalone_statement(mention):
        claim = Claim.STATED
    else:
        return Claim.PASSING
    return Claim.CONCLUSION if is_concluding(mention) else claim


def is_supposed(mention: Mention) -> bool:
    """Return whether the clause of `mention` is a supposition, a negation or a question."""
    return _SUPPOSED.search(mention.clause_before) is not None


def is_concluding(mention: Mention) -> bool:
    """Return whether the sentence of `mention` opens with a word such as "therefore"."""
    return _CONCLUDES.match(mention.before) is not None


def can_be_short_answer(mention: Mention) -> bool:
    """Return whether `mention` states a count in a short reply: "The curve has 4 zeros", "Dots: 4"."""
    if is_supposed(mention) or _IS_INCIDENTAL.search(mention.before):
        return False
    return _COUNTS_THINGS.search(_get_following_name(mention) or _get_label(mention)) is not None


def is_partial_count(mention: Mention) -> bool:
    """Return whether `mention` counts a subset: "5 on the left", "5 in each row", "5 red and 3 blue", "5 + 3"."""
    if _PART_BEFORE.search(_SUMMARY_CUE.split(mention.before)[-1]) or _PART_AFTER.match(mention.after):
        return True
    return bool(_ADDS_ANOTHER.match(mention.after) or _OPERAND_SUFFIX.match(mention.after))


def find_counted_nouns(mention: Mention) -> set[str]:
    """Return the words that name what `mention` counts, if any do."""
    name = _get_following_name(mention) or _get_label(mention)
    return {word.removesuffix("s") for word in name.split()} - {"count", "answer"}


def _get_label(mention: Mention) -> str:
    label = _LABEL.search(mention.before)
    return (label[1] or label[2]) if label else ""


def _get_following_name(mention: Mention) -> str:
    return " ".join(_END_OF_NAME.split(mention.after, maxsplit=1)[0].split()[:4])


def _is_standalone_statement(mention: Mention) -> bool:
    """Return whether the number opens the reply, or is nearly all of its sentence."""
    opens_reply = mention.start == len(mention.before)
    return bool(_OPENS_SENTENCE.fullmatch(mention.before) and (opens_reply or _STANDS_ALONE.match(mention.after)))
