import json

import pytest

from opd_jax.errors import UserError
from opd_jax.evaluation.ifeval import CHECKS, check_instructions, follows

ENGLISH = "The weather is lovely today and we are going for a walk in the park."
GERMAN = "Das Wetter ist heute schön und wir gehen im Park spazieren."

# Each instruction's arguments, a response that follows it, and responses that do not.
CASES = {
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH, GERMAN.upper()),
    "change_case:english_lowercase": ({}, ENGLISH.lower(), ENGLISH, GERMAN.lower()),
    "change_case:capital_word_frequency": (
        {"capital_relation": "at least", "capital_frequency": 2},
        "It is VERY, VERY big",
        "It is WELL-KNOWN",
    ),
    "keywords:existence": ({"keywords": ["cat", "c++"]}, "Cats like C++", "Cats like C"),
    "keywords:frequency": ({"keyword": "tea", "relation": "less than", "frequency": 2}, "Tea", "Tea, tea"),
    "keywords:letter_frequency": (
        {"letter": "#", "let_relation": "at least", "let_frequency": 2},
        "#a #b",
        "#a b",
    ),
    "keywords:forbidden_words": ({"forbidden_words": ["cat", "dog"]}, "A catalogue", "A Dog."),
    "length_constraints:number_sentences": (
        {"relation": "less than", "num_sentences": 3},
        "Dr. J. Smith paid 1.50, e.g. for tea... in the U.S. today. Why?!",
        'One. "Two!" Three',
    ),
    "length_constraints:number_words": ({"relation": "at least", "num_words": 3}, "a b c", "a - b"),
    "length_constraints:number_paragraphs": (
        {"num_paragraphs": 2},
        "a\n***\nb\n***",
        "a\n\nb",
        "a *** *** b",
        "a *** b *** c",
    ),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'First.\n\n"Then, more."',
        "Then.\n\nMore.",
        "First.\n\nThen.\n\nMore.",
        "Then.",
    ),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] at [place]", "[name] at ["),
    "detectable_content:postscript": ({"postscript_marker": "P.P.S"}, "Hi\np. p. s. Bye", "Hi\nP.S. Bye"),
    "detectable_format:number_bullet_lists": (
        {"num_bullets": 2},
        "**List**\n* a\n  - b",
        "* a",
        "* a\n* b\n* c",
    ),
    "detectable_format:constrained_response": ({}, "My answer is maybe.", "Maybe."),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a** * *"),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1\na\nDay 2\nb",
        "Day 1\na\nDay two",
    ),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', "{a: 1}", "[" * 100_000),
    "detectable_format:title": ({}, "<<Rain>>\nIt falls.", "<< >>", "<<Rain\n>>"),
    "punctuation:no_comma": ({}, "a and b", "a, b"),
    "combination:two_responses": ({}, "a\n******\nb", "a\n******\na", "a", "a ****** b ****** c"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Say hi."}, "say hi. Hi!", "Hi! Say hi."),
    "startend:end_checker": (
        {"end_phrase": "Any questions?"},
        '"Done. any questions?"',
        "Any questions? No.",
    ),
    "startend:quotation": ({}, ' "Hi"\n', '"Hi" I said', '"'),
}
ALL_KWARGS = [kwargs for kwargs, *_ in CASES.values()]


def test_all_25_instructions_have_cases():
    assert CASES.keys() == CHECKS.keys()
    assert len(CHECKS) == 25


@pytest.mark.parametrize("name", CASES)
def test_instruction(name):
    kwargs, good, *bad = CASES[name]
    assert follows(good, [name], [kwargs]) == ([True], [True])
    for response in bad:
        assert follows(response, [name], [kwargs])[0] == [False], response


@pytest.mark.parametrize("response", ['Sure:\n"Hi"', '"Hi"\nEnjoy!', 'Sure:\n**"Hi"**\nEnjoy!'])
def test_loose_forgives_outer_lines_and_asterisks(response):
    assert follows(response, ["startend:quotation"], [{}]) == ([False], [True])


def test_loose_does_not_pass_by_removing_everything():
    assert follows("a, b", ["punctuation:no_comma"], [{}]) == ([False], [False])


def test_thinking_is_not_graded():
    assert follows("<think>a, b</think>Fine", ["punctuation:no_comma"], [{}]) == ([True], [True])
    assert follows("<think>unfinished", list(CASES), ALL_KWARGS) == ([False] * 25, [False] * 25)


def test_arguments_as_arrow_gives_them():
    kwargs = {"num_paragraphs": 1.0, "nth_paragraph": 1.0, "first_word": "hi", "keywords": None}
    assert follows("Hi you", ["length_constraints:nth_paragraph_first_word"], [kwargs]) == ([True], [True])


def test_chinese_is_one_language():
    verdicts = follows("今天天气很好。我们去公园散步吧。", ["language:response_language"], [{"language": "zh"}])
    assert verdicts == ([True], [True])


def test_an_ambiguous_language_always_gets_the_same_verdict():
    verdicts = {follows("a die", ["change_case:english_lowercase"], [{}])[0][0] for _ in range(30)}
    assert len(verdicts) == 1


@pytest.mark.slow
@pytest.mark.parametrize("junk", ["[", "<<", "*", "\n", " ", ".", "a.", "A-", "1", "```"])
def test_long_junk_is_graded(junk):
    """A quadratic check would not finish on these."""
    strict, _ = follows(f"x {junk * 500_000}x", list(CASES), ALL_KWARGS)
    verdicts = dict(zip(CASES, strict, strict=True))
    assert verdicts["punctuation:no_comma"]
    assert not verdicts["detectable_format:title"]


@pytest.mark.parametrize(
    ("ids", "kwargs", "message"),
    [
        (["punctuation:no_colon"], [{}], "Unknown.*no_colon"),
        (["punctuation:no_comma"], [], "1 IFEval instructions came with 0"),
        (["keywords:existence"], [{}], "needs the argument 'keywords'"),
        (["keywords:existence"], [{"keywords": None}], "needs the argument 'keywords'"),
        (["keywords:existence"], [{"keywords": "cat"}], "valid list"),
        (["length_constraints:number_words"], [{"relation": "about", "num_words": 3}], "'at least'"),
        (["length_constraints:number_paragraphs"], [{"num_paragraphs": 2.5}], "num_paragraphs=2.5"),
        (["language:response_language"], [{"language": "German"}], "can be detected.* de,"),
    ],
)
def test_bad_instructions_are_refused(ids, kwargs, message):
    with pytest.raises(UserError, match=message):
        check_instructions(ids, kwargs)


def read_jsonl(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.slow
def test_scores_gpt4_as_published(public_data):
    prompts, responses, reference = (
        read_jsonl(public_data / f"ifeval/{name}.jsonl")
        for name in ("prompts", "gpt4_responses", "gpt4_strict_verdicts")
    )
    verdicts = [
        follows(row["response"], prompt["instruction_id_list"], prompt["kwargs"])
        for prompt, row in zip(prompts, responses, strict=True)
    ]
    strict, loose = zip(*verdicts, strict=True)
    by_prompt = [100 * sum(map(all, mode)) / 541 for mode in (strict, loose)]
    by_instruction = [100 * sum(map(sum, mode)) / 834 for mode in (strict, loose)]
    assert by_prompt == pytest.approx([76.89, 79.30], abs=0.5)
    assert by_instruction == pytest.approx([83.57, 85.37], abs=0.5)

    ours = {prompt["prompt"]: verdict for prompt, verdict in zip(prompts, strict, strict=True)}
    agreements = [
        mine == theirs
        for row in reference
        for mine, theirs in zip(ours[row["prompt"]], row["follow_instruction_list"], strict=True)
    ]
    assert len(agreements) == 832
    assert sum(agreements) >= 828
