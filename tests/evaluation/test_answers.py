import pytest

from opd_jax.evaluation.answers import contains_answer, exact_match, final_answer


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Paris", "Paris"),
        ("<think>Lyon?</think>\n\nParis\n", "Paris"),
        ("the prompt opened the thinking</think>Paris", "Paris"),
        ("<think>a</think>Lyon<think>b</think>Paris", "Paris"),
        ("<think>Paris", ""),
        ("<think>a</think>Paris<think>or is it", ""),
    ],
)
def test_final_answer_is_what_follows_the_thinking(response, expected):
    assert final_answer(response) == expected


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ('  **"new\n YORK".** ', "New York"),
        ("016", "16"),
        ("16.", "016"),
        ("0", "000"),
        ("1,000", "1000"),
        ("$1.50", "1.5"),
        (".5", "0.5"),
        ("(\N{MINUS SIGN}5)", "-5"),
        ("O\N{RIGHT SINGLE QUOTATION MARK}Neill", "O'Neill"),
        ("cafe\N{COMBINING ACUTE ACCENT}", "Café"),
        ("「北京」。", "北京"),
        ("?", "?"),
    ],
)
def test_exact_match_ignores_spelling_that_keeps_the_value(response, answer):
    assert exact_match(response, ["something else", answer])


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("711", "11"),
        ("-5", "5"),
        ("1.5", "15"),
        (".5", "5"),
        ("100", "1"),
        ("1.05", "1.5"),
        ("1 5", "15"),
        ("1,5", "15"),
        ("12345678901234567891", "12345678901234567890"),
        ("C++", "C"),
        ("C#", "C"),
        ("It is Paris", "Paris"),
        ("<think>Paris", "Paris"),
        ("", ""),
    ],
)
def test_exact_match_tells_values_apart(response, answer):
    assert not exact_match(response, [answer])


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("It is in **New** york, I think.", "New York"),
        ("There were 11.", "11"),
        ("About 1,000 of them", "1000"),
        ("From 1914-1918", "1918"),
        ("Paris's mayor", "Paris"),
        ("中国的首都是北京市。", "北京"),
        ("一共有11个", "11"),
        ("温度是-5度", "-5"),
        ("作者是Orwell先生", "Orwell"),
        ("서울입니다", "서울"),
    ],
)
def test_contains_answer_finds_whole_words(response, answer):
    assert contains_answer(response, ["something else", answer])


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        *[(f"It is {number} now", "11") for number in ("711", "11.5", "5.11", "-11", "11,000", "11/12", "v2.11")],
        ("一共有711个", "11"),
        ("A comparison", "Paris"),
        ("भारतीय", "भारत"),
        ("<think>Paris?</think>Lyon", "Paris"),
        ("", ""),
    ],
)
def test_contains_answer_rejects_fragments_and_thinking(response, answer):
    assert not contains_answer(response, [answer])
