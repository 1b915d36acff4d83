"""Pairs that math-verify's own normalisation confuses, and pairs that must stay equal without it: response | gold."""

from opd_jax.evaluation.maths import grade_maths

WRONG_IN_A_BOX = r"""
3 | 3t
3t | 3
x=3 \quad y=5 | 5
3 t | 3
3s | 3t
2ab | 2
2bc | 2
x+2h | x+2
\frac{1}{2}m | \frac12
\pi r^2 h | \pi r^2
x^2 + c | x^2 + d
5 \text{ million} | 5
5 | 5 \text{ million}
5 \text{ million} | 5 \text{ billion}
5 \text{ million dollars} | 5 \text{ dollars}
\$5\text{M} | 5
5\text{k} | 5
2 \text{ dozen} | 2
3 \text{ tenths} | 3
2 \text{ thirds} | 2
5 \text{ squared} | 5
5 \text{ and a half} | 5
5 \text{ or more} | 5
4:30 \text{ a.m.} | 4:30 \text{ p.m.}
4 am | 4 pm
4\text{ AM} | 4\text{ PM}
4 | 4 \text{ p.m.}
2:15 \text{ p.m.} | 4:30 \text{ p.m.}
2:15 | 4:30
5 \text{ cm} | 5 \text{ m}
5 cm | 5 km
5 \text{ cm}^2 | 5 \text{ cm}^3
5 \text{ cm}^2 | 5 \text{ cm}
5 \text{ m/s} | 5 \text{ km/h}
5 \text{ hours} | 5 \text{ minutes}
3 \text{ hours } 20 \text{ minutes} | 3 \text{ hours}
3 \text{ hours } 20 \text{ minutes} | 3
5 \text{ cents} | \$5
5 \text{ miles east} | 5 \text{ miles west}
20\% \text{ increase} | 20\% \text{ decrease}
5 \text{ apples} | 5 \text{ oranges}
30^\circ \text{C} | 30^\circ \text{F}
30^\circ | 30 \text{ radians}
\pi^\circ | \pi \text{ rad}
\sin 30^\circ | \sin 30
44 \text{ BC} | 44 \text{ AD}
3\mathrm{i} | 3
2\mathbf{v} | 2
2\mathrm{e}^2 | 2
2\mathbf{i}+3\mathbf{j} | 2
2\mathbf{i}+3\mathbf{j} | 2\mathbf{i}+4\mathbf{j}
f'(x) | f(x)
y'' | y'
5' | 5"
R-r | r-R
2R | 2r
1,2,3,\ldots | 1,2,3
1,2,\ldots,9 | 1,2,9
x<1 \text{ or } x>0 | x<1 \text{ and } x>0
52_8 | 52_9
52_{10} | 52_8
101_2 | 101_3
2x+1=5 | 5
x^2=4 | 4
seat | east
1 2 | 3
2\ 3 | 5
1,1,2 | 1,2
\{1,2\} | (1,2)
(1,2) | \{1,2\}
5 \oplus 7 | 7
5 \text{万} | 5
5\text{‰} | 5
\angle ABC | \angle ACB
5\% | 5 \text{ cm}
2(3) | 5
5 \text{ red balls} | 5 \text{ blue balls}
5 \text{ mW} | 5 \text{ MW}
\$5\text{K} | 5
2mg | 2
"""

RIGHT_IN_A_BOX = r"""
3t | 3t
t \cdot 3 | 3t
3 t | 3t
\frac{t}{2} | \frac{1}{2}t
5 \text{ million} | 5000000
5,000,000 | 5 \text{ million}
5 million | 5\text{ million}
\$2.5 \text{ billion} | 2500000000
5 \text{ cm} | 5
5 | 5\text{ cm}
5 cm | 5
5cm | 5
5\,\mathrm{m} | 5
5 m | 5 \text{ m}
5\ \text{m/s}^2 | 5
5 \text{ centimeters} | 5 \text{ cm}
5 \text{ square inches} | 5 \mbox{ inches}^2
5 \text{ cm}^2 | 5
5 \text{ cm}^{2} | 5
5 \text{ mph} | 5 \text{ miles per hour}
5 apples | 5
5 \text{ red apples} | 5
5 \text{ more apples} | 5
5 \text{ apples in total} | 5
5 \text{ times} | 5
5 \text{ dollars} | \$5
\text{5} | 5
\textbf{5} | 5
\mathbf{5} | 5
\text{5 apples} | 5
\textbf{(5)} | 5
x = 5 \text{ cm} | 5
2x = 10 \quad x = 5 | 5
\text{Area} = 5 | 5
\angle A = 30^\circ | 30
\sin x = \frac12 | 0.5
30^\circ | 30
30 | 30^\circ
30° | 30^{\circ}
30 \text{ degrees} | 30^\circ
25 \text{ percent} | 25\%
4:30 \text{ PM} | \text{4:30 p.m.}
4 \text{ p.m.} | 4
4pm | 4 \text{ p.m.}
3:4 | \frac34
12^{\text{th}} | 12
12th | 12
12 | 12^{\mathrm{th}}\text{ grade}
\text{East} | east
Evelyn | \text{Evelyn}
ba | ab
1 \text{ and } 2 | 2,1
x=1 \text{ or } x=2 | 1,2
1\frac12 | 1.5
1 \frac{1}{2} \text{ hours} | 1.5
3\mathrm{i} | 3i
\dfrac{\sqrt3}{2} | \frac{\sqrt{3}}{2}
x<1 \text{ or } x>2 | x<1 \text{ or } x>2
x \in [1,2] | [1,2]
\displaystyle \frac12 | 0.5
5 | So it is $\boxed{5}$.
3 \text{ hours } 20 \text{ minutes} | 3\text{ hours }20\text{ minutes}
\approx 5 | 5
2\sqrt{3} \text{ units} | \sqrt{12}
2\pi | 2 \pi
3 \sin x | 3\sin(x)
x = \frac{1}{2} = 0.5 | 0.5
\frac{1}{3} \approx 0.33 | \frac13
\angle ABC = 30^\circ | 30
\frac{1}{2}mg | \frac{mg}{2}
5\,\mathrm{m\,s^{-1}} | 5
"""

WRONG_IN_PROSE = r"""
The answer is 5 million. | 5
The answer is $5$ million. | 5
The answer is 3t. | 3
The answer is $3t$. | 3
The answer is 3. | 3t
It leaves at 4 a.m. | 4 \text{ p.m.}
It leaves at 4:30. | 4
The answer is 5 km. | 5 \text{ cm}
The answer is 5 or 6. | 5
The answer is negative 5. | 5
The answer is 5π. | 5
The answer is 1e5. | 1
It is 5². | 5
The answer is 2 1/2. | 2
"""

RIGHT_IN_PROSE = r"""
The answer is 5 million. | 5000000
The answer is **5** apples. | 5
The answer is $3t$. | 3t
It leaves at 4 p.m. | 4 \text{ p.m.}
It leaves at 4:30 p.m. | \text{4:30 p.m.}
The answer is 5 km. | 5
The answer is 5m. | 5 \text{ m}
The answer is 5 in total. | 5 \text{ cm}
The answer is 1/2. | 0.5
The answer is 25%. | 25
The answer is $1$ and $2$. | 1,2
She has 5! | 5
He pays $5/hour. | 5
The answer is 2^10 | 1024
"""


def graded(verdict, table, form="%s"):
    """The table's lines that get this verdict."""
    lines = table.strip().splitlines()
    responses, answers = zip(*(line.split(" | ") for line in lines), strict=True)
    verdicts = grade_maths([form % response for response in responses], answers)
    return [line for line, given in zip(lines, verdicts, strict=True) if given == verdict]


def test_no_part_of_an_answer_is_thrown_away():
    assert graded(True, WRONG_IN_A_BOX, r"\boxed{%s}") == []
    assert graded(True, WRONG_IN_PROSE) == []


def test_units_and_other_spellings_are_still_accepted():
    assert graded(False, RIGHT_IN_A_BOX, r"\boxed{%s}") == []
    assert graded(False, RIGHT_IN_PROSE) == []
