"""Selecting a reply's count among its mentions. If two interpretations are possible, there is no count."""

import re

from eval.scoring.mentions import (
    SENTENCE_END,
    Claim,
    Mention,
    can_be_short_answer,
    classify_claim,
    find_counted_nouns,
    is_concluding,
    is_partial_count,
)

MAX_SHORT_REPLY_SENTENCES = 2
RETRACTS = re.compile(r"\b(?:wrong|incorrect|mistaken?|miscounted|missed|oops)\b")
CORRECTS = re.compile(
    r"\b(?:actually|wait|correction|(?:second|2nd|closer) (?:look|thought)|recount\w*|make that|i mean"
    rf"|(?:look|count|check)(?:ing)? again)\b|{RETRACTS.pattern}"
)
DECLINES = re.compile(
    r"\b(?:cannot|can't|can not|unable|not able|impossible|not possible|too many|not enough|not sure|not clear"
    r"|unclear|sorry)\b"
)
_QUANTITY_QUESTION = re.compile(r"\bwhat is (the [a-z ]+)\?")
_LIST_CONTINUATION = re.compile(r",? ?\d|, ?(?:\{|$)")


def choose_in_text(mentions: list[Mention], text: str) -> int | None:
    """Return the count that the unbracketed `mentions` of `text` assert, or None."""
    mentions = drop_corrected(mentions, text)
    claims = {mention: classify_claim(mention) for mention in mentions}
    if DECLINES.search(text) and Claim.ANSWER not in claims.values():
        return None
    if _is_short(text) and all(map(can_be_short_answer, mentions)):
        claims = {mention: max(claim, Claim.STATED) for mention, claim in claims.items()}
    # Descriptions deny all sorts of things, so only a denial that opens the reply states a count.
    for mention in mentions:
        if mention.is_denial and claims[mention] <= Claim.STATED:
            claims[mention] = Claim.STATED if _is_opening_denial(mention) else Claim.PASSING
    return _choose_by_claim(claims, text)


def choose_in_brackets(mentions: list[Mention], text: str) -> int | None:
    """Return the count among the bracketed `mentions` of `text`, or None.

    The question requests brackets, so candidate such mention is at least a stated count.
    """
    mentions = drop_corrected(mentions, text)
    if len(mentions) == 1:
        return mentions[0].count
    return _choose_by_claim({mention: max(classify_claim(mention), Claim.STATED) for mention in mentions}, text)


def choose_for_quantity(mentions: list[Mention], text: str, question: str) -> int | None:
    """Return the number with which `text` completes a `question` of the form "What is the X?", or None.

    The first of `mentions` must be in the opening sentence "The X is N", and no later one may assert another count.
    """
    quantity = _QUANTITY_QUESTION.search(question.lower())
    if not quantity or not mentions or CORRECTS.search(text) or DECLINES.search(text):
        return None
    first, *others = mentions
    if not re.fullmatch(rf"{quantity[1]}(?: in the \w+)? is ['\"]?", text[: first.start]):
        return None
    is_contradicted = any(other.count != first.count and classify_claim(other) > Claim.PASSING for other in others)
    return (
        first.count if re.match(r"['\"]?(?:$|, (?:as|because|since) )", first.after) and not is_contradicted else None
    )


def drop_corrected(mentions: list[Mention], text: str) -> list[Mention]:
    """Return the `mentions` after the last correction in `text`."""
    if not mentions or RETRACTS.search(text, mentions[-1].start):
        return []
    corrected = max((cue.end() for cue in CORRECTS.finditer(text, mentions[0].start, mentions[-1].start)), default=0)
    standing = [mention for mention in mentions if mention.start >= corrected]
    # "Actually, there are 2 ovals" does not correct a count of circles.
    return standing if _have_same_noun([mentions[0], standing[-1]]) else mentions


def _is_short(text: str) -> bool:
    return len(SENTENCE_END.split(text.rstrip(".!"))) <= MAX_SHORT_REPLY_SENTENCES


def _is_opening_denial(mention: Mention) -> bool:
    if mention.start != len(mention.before) or re.search(r"\b(?:and|but|with)\b", mention.before):
        return False
    return re.search(r"(?:^\W*|\b(?:are|is|see|contains?|has|shows?|do|does) ?)$", mention.before) is not None


def _choose_by_claim(claims: dict[Mention, Claim], text: str) -> int | None:
    mentions = list(claims)
    wholes = [mention for mention in mentions if claims[mention] > Claim.PASSING and not is_partial_count(mention)]
    results = [mention for mention in wholes if claims[mention] >= Claim.TOTAL]
    if answers := [mention for mention in results if claims[mention] == Claim.ANSWER]:
        # The reply must also end on that answer, and not work its way to another.
        ending = [mentions[-1]] if is_concluding(mentions[-1]) and not mentions[-1].after else []
        return answers[0].count if len({mention.count for mention in [*answers, results[-1], *ending]}) == 1 else None
    if results:
        return results[-1].count if _is_decisive(results, claims) else None
    if wholes and _are_repetitions(mentions):
        return wholes[0].count
    if not mentions:
        return None
    first, *rest = mentions
    if wholes == [first] and (add_up_to(rest, first) or _are_listed_by(rest, first, text)):
        return first.count
    *parts, last = mentions
    if last in wholes and not find_counted_nouns(last) and add_up_to(parts, last):
        return last.count
    # "Total: 12 dots, 5 red and 7 blue" reads like a list of three parts, but for its cue and its sum.
    return first.count if claims[first] >= Claim.TOTAL and add_up_to(rest, first) else None


def _is_decisive(results: list[Mention], claims: dict[Mention, Claim]) -> bool:
    """Return whether the last total or conclusion excludes every other number."""
    *subtotals, result = results
    others = [mention for mention in claims if mention.count != result.count]
    later = [mention for mention in others if mention.start > result.start and mention.count != 0]
    if later and not add_up_to(later, result):
        return False
    competitors = [mention for mention in subtotals if mention.count != result.count]
    if any(claims[competitor] >= claims[result] for competitor in competitors) and not add_up_to(competitors, result):
        return False
    # A total needs parts. After one other count, as in "3 are red, and there are 10 in total", either may be meant.
    earlier = [mention for mention in others if mention.start < result.start]
    return (
        claims[result] == Claim.CONCLUSION
        or len(earlier) != 1
        or earlier[0].count is None
        or is_partial_count(earlier[0])
    )


def _are_repetitions(mentions: list[Mention]) -> bool:
    """Return whether all mentions repeat one count, unlike "5 red. 5 blue." or "5, 5, 5"."""
    if len({mention.count for mention in mentions}) > 1:
        return False
    if any(_LIST_CONTINUATION.match(mention.after) for mention in mentions[:-1]):
        return False
    if mentions[0].count == 0:  # then the whole is 0 too
        return True
    return not any(map(is_partial_count, mentions)) and _have_same_noun(mentions)


def _have_same_noun(mentions: list[Mention]) -> bool:
    names = [find_counted_nouns(mention) for mention in mentions]
    fullest = max(names, key=len)
    return all(name <= fullest for name in names)


def add_up_to(parts: list[Mention], whole: Mention) -> bool:
    """Return whether `parts` has at least two positive counts whose sum is the count of `whole`."""
    counts = [part.count for part in parts if part.count]
    return len(counts) == len(parts) > 1 and sum(counts) == whole.count


def _are_listed_by(parts: list[Mention], whole: Mention, text: str) -> bool:
    """Return whether a colon introduces `parts` as a breakdown of `whole`: "2 hoops: 1 in a bigger hoop"."""
    if not parts or not re.match(r"[a-z ]*:", whole.after) or SENTENCE_END.search(text, whole.start, parts[-1].start):
        return False
    counts = [part.count for part in parts if part.count and not re.match(r" (?:are|is|of)\b", part.after)]
    return len(counts) == len(parts) and sum(counts) <= (whole.count or 0)
