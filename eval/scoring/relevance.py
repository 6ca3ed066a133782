"""Revising a reply's count with the noun that the question counts."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from eval.scoring.mentions import (
    SENTENCE_END,
    Claim,
    Mention,
    classify_claim,
    is_concluding,
    is_partial_count,
    is_supposed,
)
from eval.scoring.selection import DECLINES, add_up_to, drop_corrected
from eval.scoring.text import CountedNoun, NounPhrase, find_content_words, read_noun_phrase

MIN_CONDITION_OVERLAP = 0.7  # the fraction of the condition's words that a reply must repeat
# Nouns that other nouns may be instances of.
_HYPERNYMS = find_content_words(
    "object thing item shape element instance entity piece animal people vehicle fruit vegetable food"
)
_ROUND_SHAPES = find_content_words("circle dot disc disk spot point ball sphere")
_ANGULAR_SHAPES = find_content_words("square triangle hexagon pentagon star")
_COLOURS = find_content_words("black white gray red orange yellow green blue purple pink brown cyan")
_LABEL = re.compile(
    r"\b(?:number|count) of (?:the )?([^,;:]+?)(?: is| are| was| ?[:=])[ \"{]*(?:about |approximately )?$"
    r"|(?:^|[,;{\"] ?|- )([a-z][a-z ]*)\"? ?[:=] ?$"
)
_PARENTHESIS = re.compile(r" \([^()]*\)")
_PARTITIVE = re.compile(r" of (?:them|which|these|those|the)\b")
_PREDICATE = re.compile(r"(?: of (?:them|these|those))? (?:is|are)(?: an?)?(?= )")  # "3 of them are circles"
_APPOSITION = re.compile(r", (?:which|each|all)(?: of them| of which)?(?: is| are)?(?: an?)?( [a-z ]+)$")
_VAGUE_SUBSET = re.compile(r"\b(?:some|most|several|many|few|half) (?:of (?:them|which|these|those)|are)\b")
_PER_GROUP = re.compile(r"\beach\b|\b(?!1\b)\d+ [a-z ]+s,? (?:of|with|(?:hold|contain|hav|has)\w*) $")
_NEGATION = re.compile(r"\b(?:not|no|non|without|except)\b|n't\b")
_ADDITION = re.compile(r"(?<!no )\b(?:another|others?|more(?! than)|also|too|additional|extra|plus|rest)\b")
_ARRANGEMENT = re.compile(r"\b(?:form(?:s|ing)?|arranged (?:in|as)|into|like|as|every) $")
_UNCOUNTED = re.compile(
    r"\b(?:an?|some|several|(?<!how )many|few|multiple|numerous|other|more|(?<!number )(?<!count )of)(?= (.{1,60}))"
)
_CONJUNCTION = re.compile(r",| (?:and|plus|as well as) ")


class Relation(Enum):
    """How the noun of a mention relates to the counted noun, which is "red circles" in the examples."""

    EXACT = auto()  # "3 red circles", "3 of them are red"
    BROADER = auto()  # "3 circles"
    SYNONYM = auto()  # "3 dots"
    OTHER = auto()  # "3 squares", "3 blue circles", "3 shapes"
    UNNAMED = auto()  # "3"


@dataclass(frozen=True)
class Candidate:
    """A mention with its relation to the counted noun."""

    mention: Mention
    claim: Claim
    relation: Relation
    phrase: NounPhrase | None
    extra_words: frozenset[str]  # those after its noun that the question lacks, as in "3 circles at the edge"


def choose_for_noun(mentions: list[Mention], text: str, noun: CountedNoun, default: int | None) -> int | None:
    """Return the count of `noun` that a reply gives.

    Args:
        mentions: The possible counts.
        text: The normalised reply.
        noun: The noun that the question counts.
        default: The count that the reply gives when the question is unknown.
    """
    candidates = _classify_mentions(drop_corrected(mentions, text), noun)
    exact = [candidate for candidate in candidates if candidate.relation is Relation.EXACT]
    sources = [candidate for candidate in candidates if default is not None and candidate.mention.count == default]
    if any(candidate.claim is Claim.ANSWER for candidate in candidates):
        return default
    if not exact and (
        _is_missing_modifiers(sources, candidates, noun) or _is_missing_condition(sources, candidates, noun)
    ):
        return None
    if not exact or any(_supports_default(candidate, candidates) for candidate in sources):
        return None if all(_is_other_noun(candidate, noun, text) for candidate in sources) else default
    if (
        DECLINES.search(text)
        or not (best := _select_best_candidate(exact))
        or not _is_complete_count(best, candidates, noun, text)
    ):
        return None
    competitors = [candidate for candidate in candidates if candidate.mention.count != best.mention.count]
    competitors = [candidate for candidate in competitors if not _is_elaboration(candidate, best, noun, text)]
    if any(candidate.mention.count is None and text[candidate.mention.start].isalpha() for candidate in competitors):
        return None  # "another", "the rest"
    return (
        None
        if any(_is_conflicting(candidate, best, candidates, noun) for candidate in competitors)
        else best.mention.count
    )


def _classify_mentions(mentions: list[Mention], noun: CountedNoun) -> list[Candidate]:
    candidates = [_classify_mention(mention, noun, noun.condition) for mention in mentions]
    if noun.condition_is_scope and not any(candidate.relation is Relation.EXACT for candidate in candidates):
        return [_classify_mention(mention, noun, frozenset()) for mention in mentions]
    return candidates


def _classify_mention(mention: Mention, noun: CountedNoun, condition: frozenset[str]) -> Candidate:
    description = _truncate_to_clause(_PARENTHESIS.sub("", mention.after), noun)
    phrase = _read_counted_phrase(mention, description, noun)
    if not phrase and (label := _LABEL.search(mention.before)):
        labelled = read_noun_phrase(label[1] or label[2])
        if labelled and (labelled.is_plural or labelled.head == noun.head):
            phrase, description = labelled, label[1] or label[2]
    words = find_content_words(description)
    # Words before the number describe it only if they follow no other number.
    context = words if re.search(r"\d(?![\d.]* ?%)", mention.before) else words | find_content_words(mention.before)
    meets_question = (
        noun.modifiers <= words
        and len(condition & context) >= MIN_CONDITION_OVERLAP * len(condition)
        and bool(_NEGATION.search(description)) == bool(_NEGATION.search(noun.question))
    )
    if phrase is None:
        repeats_question = noun.modifiers | condition and len(condition & words) >= MIN_CONDITION_OVERLAP * len(
            condition
        )
        relation = Relation.EXACT if meets_question and repeats_question else Relation.UNNAMED
        relation = Relation.OTHER if _has_other_colour(words, noun) else relation
    elif _has_other_colour(phrase.modifiers, noun):
        relation = Relation.OTHER
    elif phrase.head == noun.head:
        relation = Relation.EXACT if meets_question else Relation.BROADER
    else:
        relation = Relation.SYNONYM if {phrase.head, noun.head} <= _ROUND_SHAPES else Relation.OTHER
    extra_words = find_content_words(phrase.rest if phrase else description) - find_content_words(noun.question)
    return Candidate(mention, classify_claim(mention), relation, phrase, extra_words)


def _truncate_to_clause(text: str, noun: CountedNoun) -> str:
    """Return `text` up to the end of its first clause. A conjunction that the question has too does not end it."""
    conjunctions = [word for word in ("and", "but", "while", "or") if f" {word} " not in noun.question]
    return re.split("|".join([r"[,;:(]| (?:and|but|or) \{?\d", *(f" {word} " for word in conjunctions)]), text)[0]


def _read_counted_phrase(mention: Mention, description: str, noun: CountedNoun) -> NounPhrase | None:
    """Return the phrase after the number, or None if it has no noun, as in "4 blue"."""
    if predicate := _PREDICATE.match(description):
        phrase = read_noun_phrase(description[predicate.end() :])
        return phrase if phrase and phrase.head == noun.head else None
    phrase = read_noun_phrase(description)
    if phrase and phrase.head == "thing" != noun.head:  # `normalise` writes "green ones" as "green things"
        return None
    if phrase is None or phrase.is_plural or phrase.head == noun.head:
        return phrase
    return phrase if mention.count == 1 and phrase.head not in _COLOURS | noun.modifiers | noun.condition else None


def _has_other_colour(words: frozenset[str], noun: CountedNoun) -> bool:
    named, requested = words & _COLOURS, noun.modifiers & _COLOURS
    return bool(named and requested and named.isdisjoint(requested))


def _is_other_noun(candidate: Candidate, noun: CountedNoun, text: str) -> bool:
    """Return whether `candidate` counts another noun. An unknown noun may be a synonym, unless `text` has both."""
    phrase = candidate.phrase
    if candidate.mention.is_denial and _is_narrower(candidate, noun):  # "no red objects", of all objects
        return True
    if phrase is None or candidate.claim >= Claim.CONCLUSION:
        return False
    if candidate.relation is not Relation.OTHER:
        return candidate.relation is Relation.BROADER and _VAGUE_SUBSET.search(text) is not None
    if (apposition := _APPOSITION.search(candidate.mention.after)) and " and " not in apposition[1]:
        return noun.head not in find_content_words(apposition[1])  # "1 object, which is a circle"
    if _has_other_colour(phrase.modifiers, noun) or {phrase.head, noun.head} <= _ROUND_SHAPES | _ANGULAR_SHAPES:
        return True
    return noun.head not in _HYPERNYMS and noun.head in find_content_words(text)


def _is_missing_modifiers(sources: list[Candidate], candidates: list[Candidate], noun: CountedNoun) -> bool:
    """Return whether the default count's noun lacks the question's modifiers, while another count's has them."""
    modified = [
        candidate
        for candidate in candidates
        if candidate.phrase and frozenset() < noun.modifiers <= candidate.phrase.modifiers
    ]
    return bool(modified) and all(
        candidate.relation is Relation.BROADER and candidate not in modified for candidate in sources
    )


def _is_missing_condition(sources: list[Candidate], candidates: list[Candidate], noun: CountedNoun) -> bool:
    """Return whether the default counts all of the noun, and other numbers may count those that meet the condition."""
    if not noun.condition or noun.condition_is_scope or len(sources) == len(candidates):
        return False
    return all(
        candidate.relation is Relation.BROADER
        and candidate.claim < Claim.CONCLUSION
        and not candidate.extra_words
        and noun.condition.isdisjoint(find_content_words(_truncate_to_clause(candidate.mention.after, noun)))
        for candidate in sources
    )


def _supports_default(source: Candidate, candidates: list[Candidate]) -> bool:
    """Return whether the mention that gave the default count can stand for the counted noun."""
    if source.relation is Relation.EXACT:
        return True
    if add_up_to(
        [candidate.mention for candidate in candidates if candidate.relation is Relation.EXACT], source.mention
    ):
        return True
    relations = {candidate.relation for candidate in candidates}
    if source.relation is Relation.UNNAMED:
        return source.claim is Claim.CONCLUSION or relations <= {Relation.EXACT, Relation.UNNAMED}
    return False


def _select_best_candidate(exact: list[Candidate]) -> Candidate | None:
    if is_concluding(exact[-1].mention):
        return exact[-1]
    stated = [candidate for candidate in exact if candidate.claim > Claim.PASSING]
    if len({candidate.mention.count for candidate in stated}) > 1 or (not stated and len(exact) > 1):
        return None
    # "3 apples on the plate. 3 apples in the bowl." are two parts, though their counts are equal.
    descriptions = {
        candidate.extra_words | (candidate.phrase.modifiers if candidate.phrase else set()) for candidate in stated
    }
    if not all(first <= second or second <= first for first in descriptions for second in descriptions):
        return None
    return (stated or exact)[0]


def _is_complete_count(best: Candidate, candidates: list[Candidate], noun: CountedNoun, text: str) -> bool:
    """Return whether `best` asserts how many there are in all."""
    # "Per" and "more" mark a part, unless the question asks for "miles per gallon" or "how many more".
    question_words = {"per", "more"}.intersection(noun.question.split())
    mention = replace(best.mention, after=" ".join(w for w in best.mention.after.split(" ") if w not in question_words))
    if is_supposed(mention) or _ARRANGEMENT.search(mention.before) or _ADDITION.search(mention.clause_before):
        return False
    if mention.is_denial and (best.extra_words or _is_narrower(best, noun)):
        return False
    if best.claim < Claim.TOTAL and _PER_GROUP.search(mention.before):
        return False
    if _is_narrower(best, noun) and any(candidate.relation is Relation.UNNAMED for candidate in candidates):
        return False
    # In "3 circles and 7 squares" the second number is no part of the first's whole.
    has_other_nouns = any(candidate.relation is Relation.OTHER for candidate in candidates)
    ignores_conjunction = noun.head not in _HYPERNYMS and (has_other_nouns or not _is_narrower(best, noun))
    first_clause = replace(mention, after=_CONJUNCTION.split(mention.after)[0])
    if is_partial_count(first_clause if ignores_conjunction else mention):
        return False
    if best.claim > Claim.PASSING and not is_partial_count(mention):
        return True
    if _has_uncounted_noun(noun, text) or set(_ADDITION.findall(text, mention.start)) - question_words:
        return False
    is_only_sentence = len(SENTENCE_END.split(text.rstrip(".!"))) == 1
    return best.claim > Claim.PASSING or not best.extra_words or (is_only_sentence and len(candidates) == 1)


def _is_narrower(candidate: Candidate, noun: CountedNoun) -> bool:
    return bool(candidate.phrase and candidate.phrase.modifiers - noun.modifiers - noun.condition)


def _has_uncounted_noun(noun: CountedNoun, text: str) -> bool:
    """Return whether the reply names more of the noun without a number: "an apple", "several apples"."""
    phrases = (read_noun_phrase(match[1]) for match in _UNCOUNTED.finditer(text))
    return any(phrase and phrase.head == noun.head for phrase in phrases)


def _is_elaboration(competitor: Candidate, best: Candidate, noun: CountedNoun, text: str) -> bool:
    """Return whether `competitor` describes part of a stated whole: "There are 2 cats. One is asleep"."""
    mention = competitor.mention
    is_whole = best.claim > Claim.PASSING and not (best.extra_words or _is_narrower(best, noun))
    if (
        not is_whole
        or competitor.claim > Claim.PASSING
        or not SENTENCE_END.search(text, best.mention.start, mention.start)
    ):
        return False
    if mention.count is None:  # "another" adds to the whole, unless it continues a list of parts
        continues_list = text.startswith("another", mention.start) and re.search(r"\d", mention.before) is not None
        return continues_list or text.startswith(("the others", "the rest"), mention.start)
    sentence = re.sub(r"\b(?:the others?|the rest|and another)\b", "", mention.before + mention.after)
    return mention.count < (best.mention.count or 0) and not _ADDITION.search(sentence)


def _is_conflicting(competitor: Candidate, best: Candidate, candidates: list[Candidate], noun: CountedNoun) -> bool:
    """Return whether a mention with another count leaves the count of `best` in doubt."""
    mention, is_later = competitor.mention, competitor.mention.start > best.mention.start
    if is_concluding(best.mention) and not is_later:
        return False
    if competitor.claim is Claim.CONCLUSION and is_later and not _is_total_of_all(competitor, candidates):
        return True
    may_be_part = bool(best.extra_words) or _is_narrower(best, noun)
    match competitor.relation:
        case Relation.BROADER:
            is_elsewhere = noun.condition_is_scope and bool(competitor.extra_words) and not may_be_part
            return not is_elsewhere and (mention.count is None or mention.count < (best.mention.count or 0))
        case Relation.OTHER if noun.head in _HYPERNYMS:
            return (
                may_be_part or (best.claim is Claim.PASSING and not noun.condition) or competitor.claim >= Claim.TOTAL
            )
        case Relation.OTHER if competitor.phrase and competitor.phrase.head in find_content_words(
            best.mention.clause_before
        ):
            return best.claim is Claim.PASSING and (mention.count or 0) > 1  # "3 trees. One tree has 4 apples."
        case Relation.OTHER:
            is_hypernym = competitor.phrase is not None and competitor.phrase.head in _HYPERNYMS
            return competitor.claim >= Claim.TOTAL and not (
                is_hypernym or is_partial_count(mention) or _is_total_of_all(competitor, candidates)
            )
    if _is_total_of_all(competitor, candidates):
        return False
    if (
        competitor.claim > Claim.PASSING
        or best.claim is Claim.PASSING
        or _ADDITION.search(mention.before + mention.after)
    ):
        return True
    if _PARTITIVE.match(mention.after):
        return False
    is_larger = competitor.phrase is not None and (mention.count is None or mention.count > (best.mention.count or 0))
    return may_be_part or is_larger or is_partial_count(best.mention)


def _is_total_of_all(total: Candidate, candidates: list[Candidate]) -> bool:
    """Return whether `total` includes other nouns, as 10 does in "3 circles and 7 squares, 10 in all"."""
    parts = [candidate for candidate in candidates if candidate is not total]
    has_other_noun = any(candidate.relation is Relation.OTHER for candidate in parts)
    return has_other_noun and add_up_to([candidate.mention for candidate in parts], total.mention)
