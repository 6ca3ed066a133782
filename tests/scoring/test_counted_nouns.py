"""Reading a reply with its question. The examples are model-written and model-labelled."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataset_builder.questions import build_count_question
from eval import parse_count, rescore_run
from eval.scoring.parser import Parser, parse_replies
from eval.scoring.text import find_counted_noun, stem_word
from tests.helpers.fake_server import build_completion
from tests.helpers.reply_templates import REPLY_TEMPLATES

# For each counted noun, replies with the count that they give.
READABLE = {
    "apples": {
        "there is a rocket with two red apples": 2,
        "There is a plate with 3 apples.": 3,
        "A bowl with one apple.": 1,
        "A boy is holding 4 apples in his hands.": 4,
        "There are 3 apples and 2 pears.": 3,
        "There are 2 pears and 3 apples.": 3,
        "There are 3 apples and a banana.": 3,
        "There are 2 baskets with 9 apples in total.": 9,
        "There are 12 apples. 5 of them are red.": 12,
        "There are 9 apples: 4 red apples and 5 green apples.": 9,
        "There are no apples here. The bowl holds two pears.": 0,
        "There are 2 pears but no apples.": 0,
        "Apples: 3\nPears: 4": 3,
        "I see 6 apples. Two apples are bruised.": 6,
        "There is a plate with 3 apples. Wait, it has 4 apples.": 4,
        "There are 5 fruits.": 5,
        "There are two apples in this image. One is on a plate, and the other is behind it.": 2,
        "I see three apples. Two apples lie by the fence and another is in the shade.": 3,
        "There are 8 apples. 3 are ripe and the rest are green.": 8,
        "There are 2 trays. On them are 3 apples and 4 apples, so there are 7 apples.": 7,
    },
    "circles": {
        "10 shapes: 3 circles and 7 squares": 3,
        "There are 10 shapes: 3 circles and 7 squares.": 3,
        "There are 10 shapes in total: 3 circles, 5 squares and 2 stars.": 3,
        "There are 10 tokens in total: 7 squares and 3 circles.": 3,
        "3 circles, 7 squares. Total: 10": 3,
        "There are 10 shapes, of which 3 are circles.": 3,
        "There are 10 shapes. 3 of them are circles.": 3,
        "{3} circles and {7} squares": 3,
        '{"squares": 5, "circles": 4}': 4,
        "There are 12 dots.": 12,
        "There is a single object, which is a black circle.": 1,
        "There are 12 dots: 5 red circles and 7 blue circles.": 12,
        "3 circles on top and 4 circles below. Total: 7": 7,
        "There are 3 squares and no circles.": 0,
    },
    "shapes": {"There are 10 shapes: 3 circles and 7 squares.": 10},
    "red circles": {
        "There are 10 circles: 3 red circles and 7 blue circles.": 3,
        "There are 10 circles: 3 red and 7 blue.": 3,
        "There are 12 circles. 5 of them are red.": 5,
        "There are 4 blue circles and 2 red circles.": 2,
        "There are 6 circles.": 6,
    },
    "distinct objects": {"There are 5 black dots.": 5, "It has 3 bands. There are 8 distinct objects.": 8},
    "people": {"A street with 1 person.": 1, "There are 4 men.": 4},
    "rows": {"There are 5 rows of seats.": 5, "The grid has 4 rows and 6 columns.": 4},
    "red blood cells": {"There are 14 red blood cells and 2 white blood cells.": 14},
    "sheep": {"A field with 8 sheep and 2 dogs.": 8},
}
UNREADABLE = {
    "apples": [
        "There is a plate with 3 apples and a bowl with 2 apples.",
        "There is a plate with 3 apples. There is a bowl with 3 apples.",
        "There is a plate with 3 apples and an apple on the floor.",
        "There is a plate with 3 apples, and more on the floor.",
        "There is a plate with 3 apples next to a basket full of apples.",
        "There are 3 apples on the plate and 2 on the table.",
        "There are 3 apples on the plate. 2 are in the bowl.",
        "There are 3 apples. I see 2 more behind them.",
        "There are 3 apples. Another is on the floor.",
        "There are 3 apples. Two other apples are on the floor.",
        "There are 3 apples. 2 apples are also on the floor.",
        "There are 3 apples in the bowl. The rest are on the floor.",
        "There are 3 red apples and 2 green ones.",
        "There are 3 red apples and 2 green apples.",
        "There are 3 red apples and 3 green apples.",
        "There are many apples, with 2 apples in front.",
        "There are 3 plates with 4 apples each.",
        "There are 3 plates, each with 4 apples.",
        "There are 3 plates of 4 apples.",
        "There are 2 baskets of apples.",
        "There are 3 plates with 4 apples.",
        "There are 3 fruits, including apples and pears.",
        "So there are 1 red, 1 yellow, and 1 green apples.",
        "A table with 2 apples in a bowl and 2 in a bag.",
        "A table with 2 apples and 2 more apples.",
        "A table with 2 apples. Another one is on the floor.",
        "There are 2 apples and 3 pears. Behind them are apples too.",
        "There are 3 trees. The first tree has 4 apples.",
        "There are 3 trees. One tree has 4 apples.",
        "The sign says 3 apples for 2 dollars.",
        "I see 5 apples, 2 sliced apples and 1 pear.",
        "There are 2 apple trees with lots of apples.",
        "There is a plate with 3 or 4 apples.",
        "There is a plate with at least 3 apples.",
        "If there were a plate with 3 apples, I would say so.",
        "I cannot count them, but a bag usually holds 6 apples.",
        "There are 3 apples and 2 pears. No, that is wrong.",
        "The apples are piled up. One apple is cut in half.",
    ],
    "circles": [
        "The image shows 3 squares.",
        "There are 12 dots. 3 circles are bigger.",
        "There are 12 blobs. 3 circles are bigger.",
        "I see 3 circles near the edge. In total there are 7 blobs.",
        "The dots are arranged in 2 circles.",
        "The pattern repeats every 4 circles.",
        "There are 2 rows of 5 circles.",
        "The top row has 5 circles.",
        "There are 10 shapes. 3 of them are not circles.",
    ],
    "red circles": [
        "There are 3 blue circles.",
        "There are 12 circles. 5 of them are not red.",
        "There are 12 circles. 5 are blue.",
        "There are 12 circles, some of them red.",
    ],
    "objects": [
        "There are 2 cups and 3 plates.",
        "There is a rocket with two red apples.",
        "There are 20 dots with 1 large object in the middle.",
        "Each dot is a single object.",
        "There are no red objects.",
    ],
    "people": ["There are 2 people and 3 children."],
}


@pytest.mark.parametrize("noun", READABLE)
def test_counted_noun_selects_number(noun):
    for question in (
        build_count_question(noun, 10),
        f"How many {noun} are there?",
        f"How many {noun} are on the table?",
    ):
        assert {reply: parse_count(reply, question) for reply in READABLE[noun]} == READABLE[noun]


@pytest.mark.parametrize("noun", UNREADABLE)
def test_uncertain_noun_count_returns_none(noun):
    counts = {reply: parse_count(reply, build_count_question(noun)) for reply in UNREADABLE[noun]}
    assert counts == dict.fromkeys(UNREADABLE[noun])


@pytest.mark.parametrize(
    ("question", "reply", "count"),
    [
        ("How many sides does the polygon have?", "The polygon has 7 sides.", 7),
        ("How many sides does the polygon have?", "It is a heptagon, with seven sides and seven corners.", 7),
        ("How many legs does this animal have?", "This animal has 2 ears and 5 legs.", 5),
        ("How many jars hold exactly 20 sweets?", "There are 4 jars that hold exactly 20 sweets.", 4),
        ("How many jars hold exactly 20 sweets?", "Some jars hold exactly 20 sweets.", None),
        ("How many people wear hats?", "There are 9 people, and 2 of them wear hats.", 2),
        ("How many people wear hats?", "There are 9 people. 2 people do not wear hats.", None),
        ("How many people wear hats?", "There is a room with 9 people.", None),
        ("How many cats are on the sofa?", "There are 2 cats on the sofa and 1 cat on the floor.", 2),
        ("How many cats and dogs are there?", "There are 2 cats and 3 dogs.", None),
        ("How many more cats than dogs are there?", "There are 3 more cats than dogs.", 3),
        (
            "How many more cats has Ann than Bo?",
            "Bo has 2 cats, and she has 3 more cats. In total there are 7 cats.",
            None,
        ),
        ("How many seeds per pod are there?", "The plant has 6 seeds per pod.", 6),
        ("How many seeds are there?", "The plant has 6 seeds per pod.", None),
        ("How many people in the image are seated?", "There are 9 people. Two are smiling.", None),
        ("How many people wear hats?", "There are 3 people: one has a hat, one a scarf and one a tie.", None),
        ("Count the dots.", "There are 3 stars and 8 dots.", 8),
        ("Wie viele Punkte gibt es?", "{4}", 4),
    ],
)
def test_parse_with_custom_questions(question, reply, count):
    assert parse_count(reply, question) == count


@pytest.mark.parametrize("noun", ["circles", "distinct objects", "solid black color circles"])
def test_templates_parse_with_question(noun):
    forms = [
        form
        for form in REPLY_TEMPLATES
        if "THINK" not in form and not any(word in form for word in ("star", "triangle"))
    ]
    counts = {form: parse_count(form.replace("N", "13"), build_count_question(noun, 10)) for form in forms}
    assert counts == dict.fromkeys(forms, 13)


@pytest.mark.parametrize(
    "forms", ["box boxes", "berry berries", "knife knives", "woman women", "person people", "bus buses", "horse horses"]
)
def test_singular_and_plural_share_stem(forms):
    singular, plural = forms.split()
    assert stem_word(singular) == stem_word(plural)


def test_counted_noun_ignores_instruction():
    assert find_counted_noun("Answer the count within curly brackets.") is None
    assert find_counted_noun("Count the number of {kind}.") is None
    noun = find_counted_noun(build_count_question("blue and green color stars", 10))
    assert (noun.head, noun.modifiers, noun.condition) == ("star", {"blu", "green"}, set())


@given(st.text(), st.text() | st.text().map("How many {}".format))
def test_arbitrary_question_returns_count_or_none(reply, question):
    count = parse_count(reply, question)
    assert count is None or count >= 0


def test_rows_use_their_questions():
    questions = [build_count_question(noun) for noun in ("circles", "squares", "shapes")]
    rows = pd.DataFrame({"reply": "10 shapes: 3 circles and 7 squares", "question": questions})
    assert list(parse_replies(rows, [False] * 3)["prediction"]) == [3, 7, 10]
    assert list(parse_replies(rows, [False] * 3, Parser.from_spec(lambda reply: 1))["prediction"]) == [1, 1, 1]


def test_follow_up_and_rescore_use_question(server, evaluate_served):
    """P1 and P2 ask for objects, and the other three for circles."""
    server.reply = lambda request: build_completion(
        "{9}" if len(request["messages"]) > 1 else "3 squares and 6 solid black circles"
    )
    options = {"limit": 1, "filters": ["factor=baseline"], "assume_same_model": True}
    stored = evaluate_served(**options)
    assert list(stored.predictions["prediction"]) == [9, 9, 6, 6, 6]
    assert len(server.requests) == 7
    assert evaluate_served(**options).run == stored.run
    assert list(rescore_run(stored).predictions["prediction"]) == [9, 9, 6, 6, 6]
    assert len(server.requests) == 7


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ("The median of the scores is 6.", 6),
        ("The median of the scores in the table is 6, since it is the middle one of 9 values.", 6),
        ("The mode of the scores is 6.", None),
        ("The median of the scores is 6.5.", None),
        ("The median of the scores is 6 or 7.", None),
        ("The median of the scores is 6 less than the largest.", None),
        ("The median of the scores is 6. Wait, that is wrong.", None),
    ],
)
def test_reply_completes_quantity_question(reply, count):
    assert (
        parse_count(reply, "The table shows how many points each team scored. What is the median of the scores?")
        == count
    )
