"""The examples here are model-written and model-labelled."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from num2words import num2words

from eval import parse_count
from eval.scoring.parser import find_count_span
from eval.scoring.replies import ParsedCount, find_example_number, read_count
from tests.helpers.reply_templates import REPLY_TEMPLATES


@pytest.mark.parametrize("form", REPLY_TEMPLATES)
@pytest.mark.parametrize("count", [0, 1, 7, 10, 13, 21, 50, 105])
def test_templates_parse_digits_and_words(form, count):
    assert parse_count(form.replace("N", str(count)).replace(f"THI{count}K", "THINK")) == count
    assert (
        parse_count(form.replace("THINK", "think!").replace("N", num2words(count)).replace("think!", "THINK")) == count
    )


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ("{008}", 8),
        ("9.0", 9),
        ("１２", 12),
        ("٣", 3),
        ("2,048", 2048),
        ("Thirty Two", 32),
        ("a dozen eggs", 12),
        ("The picture holds a single red star.", 1),
        ("There is only one object.", 1),
        ("There are 4 dots in a single row.", 4),
        ("There are 3 circles, one in each corner.", 3),
        ("There are 9 circles: 4 red and 5 blue.", 9),
        ("There are no red squares here.", 0),
        ("I don't see any circles.", 0),
        ("There is no circle in the image.", 0),
        ("None.", 0),
        ("There are 8 circles: 4 red and 4 blue.", 8),
        ("4 red and 4 blue, so 8.", 8),
        ("There are 6 circles and 6 of them are black.", 6),
        ("There are 6 dots and 6 objects in total.", 6),
        ("Count: 6\nAnswer: 6", 6),
        ("Circles: 6\nCircles: 6", 6),
        ("0 red and 0 blue", 0),
        ("Total: 12 circles, 5 red and 7 blue", 12),
        ("Total: 7 circles and 0 squares", 7),
        ("image_1.png shows _4_ dots.", 4),
        ("1, 2, 3, 4. The count is 4.", 4),
        ("The total is {7}: {3} red and {4} blue.", 7),
        ("Top row: 3\nBottom row: 4\n\n**7**", 7),
        ("There are 2 frames: one frame around a smaller frame.", 2),
        ("8. They are all red.", 8),
        ("There are 3 on the left and 4 on the right, for a total of 7.", 7),
        ("There are 6 dots, counting the faint ones.", 6),
        ("The wire touches the rail twice.", 2),
        ("The shelf holds 6 mugs.", 6),
        ("There are 3 red dots out of 10 shapes.", 3),
        ("\\frac{24}{2} = 12", 12),
        ("I cannot be certain. {40}", 40),
    ],
)
def test_parse_miscellaneous_replies(reply, count):
    assert parse_count(reply) == count


@pytest.mark.parametrize(
    "reply",
    [
        *("", "{}", "{number}", "I am not sure.", "None of them is clear enough to count.", "No."),
        *("7 or 8", "seven or eight", "{20-25}", "20 to 25", "between 4 and 6", "more than 50", "50+", "at least 9"),
        *("-4", "minus four", "2.5", ".5", "1/2", "9" * 40, "1e9", "2 million", "1,2,3", "{1, 2, 3}"),
        *("3 red and 4 blue", "{3} red and {4} blue", "The dots form 3 rows.", "3 rows of 4", "A 512x512 image."),
        *("<think>so far 4", "<think>4</think>", "There is no way to count them.", "There are no curly brackets."),
        *("5 on the left and 5 on the right", "{5} red and {5} blue", "5 + 5", "2 red, 2 blue, and 2 green"),
        *("Row 1: 5 dots\nRow 2: 5 dots", "Left: 5. Right: 5.", '{"circles": 5, "squares": 5}'),
        *("The image contains 10 blue and 10 green color circles.", "white_3 on a white shape."),
        *("The total is 3 red and 4 blue.", "The answer is 3 + 4", "The pattern repeats every 4 circles."),
        *('It is marked with the number "10". The number "10" is black.', "The target is divided into four quadrants."),
        "The total is 3 red, 4 blue and 5 green.",
        *("\\{0,0,0,0,0,0\\}", "5, 5, 5"),
        "Answer the count within curly brackets, eg.{10}",
        "1. Look at the image\n2. Count the dots",
    ],
)
def test_underdetermined_reply_returns_none(reply):
    assert parse_count(reply) is None


AMBIGUOUS_REPLIES = {
    "a refusal": [
        "I can't make out the dots in this 1080 frame.",
        "There are 2 trays, but it is impossible to tell how many beads they hold.",
        "No picture came through. Could you send one?",
    ],
    "a number in passing": [
        "The image shows a target with a dark centre and six rings. Dots lie on it. They are black.",
        "This is an Airbus 380 with many windows.",
        "Image 1 shows many dots.",
        "One moment please.",
        "There are ones that overlap.",
        "The number of rows is 5.",
        '{"count": null, "confidence": 90}',
    ],
    "a number that is not asserted": [
        "Are there 7 dots?",
        "I thought there were 7.",
        "If there are 7, say so.",
        "not {7}",
    ],
    "two candidates": [
        "There are 12 shapes. 5 of them are red.",
        "There are 12 shapes, but none of them are red.",
        "There are 3 red dots. In total there are 10 shapes.",
        "There are no stars. The image shows 3 squares.",
        "There are 3 squares and no stars.",
        "There are 30 stars, so 15 are in each half.",
        "There are {3} red dots. There are {4} blue dots.",
        "The answer is 2. There are 3 cubes and 4 balls, so there are 7 objects.",
        "{5} or 6",
    ],
    "parts with no whole": [
        "There are 5 red dots. There are 5 blue dots.",
        "There are 5 red dots. There are 2 blue dots. There are 3 green dots.",
        "There are 2 red dots and a blue dot.",
        "There are 5 dots on the left.",
        "There are 3 rows, and each row has 4 dots.",
        "Total red: 3. Total blue: 4.",
        '[{"color": "red", "count": 3},\n{"color": "blue", "count": 3}]',
        "Top: 2 + 3 = 5. Bottom: 1 + 3 = 4.",
    ],
    "a count taken back": [
        "There are 7 dots. Wait, there is one more.",
        "There are 7 dots. No, that is wrong.",
        "There are 7 dots. Actually, there are 2 ovals.",
        "{7} Oops, I mean 8.",
    ],
    "a denial of something else": [
        "The dots are many and there are no stripes.",
        "There is no doubt that dots are present.",
        "I see nothing unusual.",
    ],
    "no whole number": [
        *("There are hundreds of dots.", "There are a few hundred dots.", "There are tens of dots."),
        *("There are 10² dots.", "There are $10^{2}$ dots.", "There are 3½ cakes.", "twenty\none", "**5****5**"),
    ],
}


@pytest.mark.parametrize("kind", AMBIGUOUS_REPLIES)
def test_ambiguous_reply_returns_none(kind):
    assert {reply: parse_count(reply) for reply in AMBIGUOUS_REPLIES[kind]} == dict.fromkeys(AMBIGUOUS_REPLIES[kind])


def build_coordinates(count):
    return [(number, 100 + 7 * number, 300 + number) for number in range(1, count + 1)]


def format_named_points(count):
    return (
        "<points "
        + " ".join(f'x{n}="{x}.5" y{n}="{y}"' for n, x, y in build_coordinates(count))
        + ' alt="dots">dots</points>'
    )


def format_numbered_points(count):
    return '<points coords="1 ' + " ".join(f"{n} {x} {y}" for n, x, y in build_coordinates(count)) + '">dots</points>'


def format_single_points(count):
    return "\n".join(f'<point x="{x}" y="{y}" alt="dot">dot</point>' for _, x, y in build_coordinates(count))


def format_json_points(count):
    return json.dumps([{"point_2d": [x, y], "label": f"dot {n}"} for n, x, y in build_coordinates(count)])


def format_json_boxes(count):
    boxes = [{"bbox_2d": [x, y, x + 5, y + 5], "label": "dot"} for _, x, y in build_coordinates(count)]
    return f"```json\n{json.dumps(boxes, indent=2)}\n```"


def format_box_tokens(count):
    boxes = "".join(f"<|box_start|>({x},{y}),({x + 5},{y + 5})<|box_end|>" for _, x, y in build_coordinates(count))
    return f"<|object_ref_start|>dot<|object_ref_end|>{boxes}"


POINT_FORMATTERS = [
    format_named_points,
    format_numbered_points,
    format_single_points,
    format_json_points,
    format_json_boxes,
    format_box_tokens,
]


@pytest.mark.parametrize("point", POINT_FORMATTERS)
@pytest.mark.parametrize("count", [1, 2, 13])
def test_stated_count_overrides_points(point, count):
    assert read_count(point(count)) == read_count(f"Here they are:\n{point(count)}") == ParsedCount(count, "points")
    assert find_count_span(point(count)) is None
    assert read_count(f"There are 20 dots. {point(count)}") == ParsedCount(20, "text")
    assert read_count(f"Counting the {point(count)} shows a total of 20.") == ParsedCount(20, "text")
    assert read_count(f"{point(count)} {{20}}") == ParsedCount(20, "brackets")
    assert read_count(f"Here are the 20 dots: {point(count)}") is None


@pytest.mark.parametrize("point", [format_named_points, format_numbered_points, format_json_points, format_json_boxes])
def test_truncated_list_returns_none(point):
    reply = point(3).removesuffix("\n```")
    assert {parse_count(reply[:end]) for end in range(len(reply))} == {None}


@pytest.mark.parametrize("point", [format_single_points, format_box_tokens])
def test_truncated_tag_returns_none(point):
    assert {parse_count(point(3)[:end]) for end in range(len(point(2)) + 3, len(point(3)))} == {None}


@pytest.mark.parametrize(
    "reply",
    [
        '<points x1="1" y1="2" x2="3">dots</points>',
        '<points x1="1" y1="2" x3="3" y3="4">dots</points>',
        '<points coords="1 1 100 200 2 300">dots</points>',
        '<points coords="1 1 100 200;2 1 300 400">dots</points>',
        '[{"point_2d": [1, 2]}, {"point_2d": [3]}]',
        '[{"point_2d": [1, 2]}, {"label": "dot"}]',
        '[{"point_2d": [1, 2]}, {"point_2d": [1, 2]}]',
        '[{"point_2d": [1, 2], "label": "dot"}, {"point_2d": [3, 4], "label": "star"}]',
        '[{"bbox_2d": [1, 2, 3, 4], "label": "all the dots"}]',
        '[{"point_2d": [1, 2], "count": 5}]',
        "<|box_start|>(1,2)<|box_end|>",
        "dot(10,20),(30,40)",
    ],
)
def test_invalid_points_return_none(reply):
    assert parse_count(reply) is None


@pytest.mark.parametrize(
    "marked",
    [
        "There are «2» dots. " + format_numbered_points(40),
        format_numbered_points(40) + " There are «2» dots.",
        "1. Look.\n2. Count.\nThere are «2» dots. Yes, 2.",
        "They cross «twice».",
    ],
)
def test_span_covers_stated_count(marked):
    assert find_count_span(marked.replace("«", "").replace("»", "")) == (marked.index("«"), marked.index("»") - 1)


def test_pathological_input_does_not_raise():
    assert parse_count("1 wait " * 1500 + "there are 2") == 2
    assert parse_count('{"point_2d": ' + "[" * 100_000 + "}") is None
    assert parse_count("9" * 10_000) is None
    assert parse_count("\ud800 {4}") == 4


@given(st.lists(st.sampled_from([*"{}0123456789 .,-x\n=", "one", "total", "or", "so", "no", "</think>"])) | st.text())
def test_arbitrary_text_returns_count_or_none(parts):
    count = parse_count("".join(parts))
    assert count is None or 0 <= count < 10**9


@given(st.text().filter(lambda text: "think" not in text.lower()), st.integers(0, 10**6))
def test_thinking_is_ignored(thought, count):
    assert parse_count(f"<think>{thought}</think>{{{count}}}") == count


def test_find_example_number():
    assert find_example_number("Count the 3 kinds. Answer the count within curly brackets, eg.{27}") == 27
    assert find_example_number("Reply like {5}.") == 5
    assert find_example_number("Count the objects.") is None
