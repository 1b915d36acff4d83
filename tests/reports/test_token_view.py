import re
from html import unescape

import pytest

from opd_jax import TokenView, UserError

MARKUP = "<script>window.ran = 1</script><img src=x>"


def scored_row(tokens, penalties=None, prompt="What is 5 + 2?", finished=True, favourite=" seven"):
    penalties = penalties or [1.0] * len(tokens)
    return {
        "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": "the reply"}],
        "finished": finished,
        "tokens": tokens,
        "student_logprobs": [-0.25] * len(tokens),
        "teacher_logprobs": [-0.25 - penalty for penalty in penalties],
        "penalty": penalties,
        "reverse_kl": [0.125 * (index + 1) for index in range(len(tokens))],
        "teacher_top": [[{"token": favourite, "logprob": -0.5 * (index + 1)}] for index in range(len(tokens))],
    }


def spans(row):
    """Each span's classes, opacity from 0 to 255, tooltip and text."""
    pattern = r'<span class="(opd-token[^"]*)"[^>]*#\w{6}(\w\w)"><span[^>]*>([^<]*)</span>([^<]*)</span>'
    return [
        (classes, int(opacity, 16), " ".join(unescape(tip).split()), unescape(text))
        for classes, opacity, tip, text in re.findall(pattern, TokenView([row]).html())
    ]


def test_shading_has_a_fixed_scale():
    penalties = [-3.0, 0.0, 2.5, 5.0, 50.0, float("inf"), float("nan")]
    assert [opacity for _, opacity, _, _ in spans(scored_row(list("abcdefg"), penalties))] == [
        0,
        0,
        102,
        204,
        204,
        204,
        0,
    ]
    assert spans(scored_row(["a"], [2.5]))[0][1] == 102


def test_tooltip_holds_the_tokens_numbers():
    assert spans(scored_row([" 8", "."], [3.0, 0.0]))[0][2] == (
        '" 8" student log p -0.250 teacher log p -3.250 penalty 3.000 exact KL 0.125 '
        'The teacher would write 60.7% " seven"'
    )


def test_tokens_of_one_character_are_summed():
    _, (_, opacity, tip, text), _ = spans(scored_row(["a", "", "", "🦊", "b"], [0.0, 0.5, 1.5, 0.5, 0.0]))
    assert (text, opacity) == ("🦊", 102)
    assert tip == (
        '"🦊" (3 tokens, summed) student log p -0.750 teacher log p -3.250 penalty 2.500 exact KL 1.125 '
        'The teacher would write 36.8% " seven"'
    )


def test_invisible_tokens_are_shown():
    shown = spans(scored_row(["\n\n", "\x00", "<|im_end|>"]))
    assert [text for *_, text in shown] == ["↵\n↵\n", "\\x00", "<|im_end|>"]
    assert ["opd-stop" in classes for classes, *_ in shown] == [False, False, True]


def test_an_unfinished_answer_has_no_stop_token():
    row = scored_row(["a", ""], finished=False)
    assert [(classes, text) for classes, _, _, text in spans(row)] == [("opd-token", "a"), ("opd-token", "∅")]
    assert "mean KL 0.188 over 2 tokens, cut off" in TokenView([row]).html()


def test_markup_stays_text():
    view = TokenView([scored_row([MARKUP], prompt=MARKUP, favourite=MARKUP)], title=MARKUP)
    for html in (view.html(), view._repr_html_()):
        assert "<script" not in html and "<img" not in html
    assert unescape(view._repr_html_()).count(MARKUP) == 5


def test_notebook_styles_reach_nothing_else():
    fragment = TokenView([scored_row(["a"])])._repr_html_()
    css = re.sub(r"/\*.*?\*/", "", re.search(r"<style>(.*)</style>", fragment, re.DOTALL)[1])
    selectors = [re.sub(r"\(.*\)", "", selector).strip() for selector in re.findall(r"([^{}]+)\{", css)]
    assert {selector.split()[0] for selector in selectors} == {".opd-tokens", "@supports"}
    assert not any("," in selector for selector in selectors)
    assert "<body" not in fragment


def test_size_is_linear_in_tokens():
    small, large = (len(TokenView([scored_row([" word"] * length)]).html()) for length in (200, 2000))
    assert large < 10 * small


def test_terminal_is_shaded_and_safe(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    row = scored_row(["fine", "[bold]\x1b[2J", "<eos>"], [0.0, 5.0, 0.0], prompt="\x1b]0;x\x07 :smile:")
    TokenView([row], title="\x9b2J").print()
    out = capsys.readouterr().out
    assert "48;2;255;255;255mfine" in out and "48;2;239;91;83m[bold]\\x1b[2J" in out
    assert re.sub(r"\x1b\[[\d;]*m", "", out).splitlines() == [
        "\\x9b2J",
        "Teacher's penalty, in nats:  ≤0  1  2  3  4  ≥5 ",
        "",
        "user: \\x1b]0;x\\x07 :smile:",
        "student: fine[bold]\\x1b[2J<eos>",
        "mean KL 0.250 over 3 tokens",
    ]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"messages": [], "finished": True}], "Row 1 has no tokens"),
        (scored_row(["a"]), "Row 1 has no messages"),
        ([scored_row(["a"]), scored_row(["a"]) | {"penalty": []}], "Row 2 .* not one score for each"),
    ],
)
def test_other_rows_are_refused(rows, cause):
    with pytest.raises(UserError, match=cause):
        TokenView(rows)


def test_the_figure_wraps_between_tokens_and_shades_each():
    row = scored_row(["$x$", " one\n", "two", " three" * 5, " four"], [0, 5, 0, 2.5, 0])
    (axes,) = TokenView([row]).figure(columns=36).axes
    drawn = {
        text.get_text(): (text.get_position(), bar.get_facecolor()[3])
        for text, bar in zip(axes.texts, axes.patches, strict=True)
    }
    (_, first_line), clear = drawn["$x$"]
    assert clear == 0
    assert drawn[" one↵"] == ((len("student: $x$"), first_line), pytest.approx(0.8))
    assert drawn[" three" * 5] == ((3, first_line + 1), pytest.approx(0.4))
    assert drawn[" four"][0] == (0, first_line + 2)
