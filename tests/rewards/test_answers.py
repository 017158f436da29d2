"""builtin:final_number compares maths as maths."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import align
from align.rewards import answers, symbolic
from align.rewards.built_in import final_number

# An answer, replies that are right, and replies that are wrong.
CASES = [
    ("3/4", ["0.75", "It is 6/8.", r"So $\frac{3}{4}$ is left", "#### 3/4 of 8", "75%"], ["1/4", "It is 4.", "3"]),
    (0.75, ["3/4", r"<answer>\dfrac34</answer>", "75%"], ["0.7", "75", "3/0"]),
    ("3:30", ["At 3:30 pm.", "03:30", r"\boxed{3:30 \text{ p.m.}}"], ["4:30", "6:60", "7:00", "30", "0.1", "1/10"]),
    ("2024-03-05", ["On 2024-03-05."], ["2024-04-04", "2016", "5"]),
    ("1.5", ["1 1/2 cups", r"\boxed{1\frac{1}{2}}"], ["1/2"]),
    ("-2 1/4", ["-2.25", "-9/4"], ["-1.75"]),
    (r"2\sqrt{5}", [r"It is \(\sqrt{20}\).", "2√5"], ["5", r"3\sqrt{5}", r"So 1 + 2\sqrt{5}"]),
    ("x^2+1", ["So it is 1 + x^2.", r"\boxed{x^2 + 1}"], ["1", "y^2+1", "x^3+1"]),
    ("2t", [r"\boxed{t + t}"], ["2", r"\boxed{2}"]),
    (r"\frac{1}{2} \text{ cup}", ["0.5 cups", r"\boxed{\frac12}", r"\boxed{0.5cm}"], ["2 cups"]),
    ("ab + 2", [r"\boxed{2 + ab}"], ["2", r"\boxed{cd + 2}"]),
    ("(1, 2)", ["The point is (1,2).", r"\boxed{\left(1, 2\right)}"], ["(3, 2)", "2", "(2, 1)"]),
    (r"\frac{\pi}{2}", ["π/2", r"\boxed{0.5\pi}"], ["2", r"\pi"]),
    (r"\text{Monday}", [r"\boxed{\text{Monday}}"], [r"\boxed{\text{Sunday}}"]),
    ("2x + y = 5", [r"\boxed{y + 2x = 5}"], [r"\boxed{x + y = 5}"]),
    (2, [r"\boxed{x = 2}", "**2**", "2 m^2", "It took 9. 2 are left!"], ["x^2", r"\sqrt{2}", "1/2", "9 cm^2", "1:2"]),
    (5, [r"\boxed{5 apples}", r"\boxed{\textbf{5}}", r"\boxed{5"], [r"\boxed{5, 6}", r"\boxed{5x}", r"\boxed{5^2}"]),
    (18, [r"$3 \times 6 = 18$", r"\boxed{\$18}", r"\boxed{18 \text{ eggs}}", "From $5 to $18"], ["-$18", "18/5"]),
    ("12,000", [r"\boxed{12{,}000}", r"\boxed{12,\!000}", "£12000.00", r"1.2 \times 10^4"], ["12", "0"]),
    ("25%", ["25", r"\boxed{25\%}", "0.25"], ["0.25%", "26%"]),
    (r"90^\circ", ["90 degrees", "90°"], ["9"]),
    (1e-07, ["0.0000001", "1e-7"], ["0.0000002", "7", "0"]),
]


@pytest.mark.parametrize(("answer", "right", "wrong"), CASES, ids=[str(case[0]) for case in CASES])
def test_replies_are_compared_as_maths(answer, right, wrong):
    assert [reply for reply in right + wrong if final_number(reply, answer)] == right


def test_rows_of_a_maths_data_set_get_their_right_scores():
    rows = align.score(reward="builtin:final_number", data=str(Path(__file__).with_name("maths-answers.jsonl")))
    assert [row["score"] for row in rows] == [row["right"] for row in rows]


@given(st.fractions(-9, 9, max_denominator=12), st.integers(1, 5))
def test_a_fraction_equals_its_multiples_and_not_its_neighbour(value, factor):
    top, bottom = value.numerator * factor, value.denominator * factor
    assert final_number(f"So it is {top}/{bottom}.", Fraction(value)) == 1
    assert final_number(f"So it is {top + 1}/{bottom}.", Fraction(value)) == 0


@given(st.integers(-(10**9), 10**9), st.sampled_from(["{}", "2 + 2 make ${:,}.", "#### {:,}\n1", r"\boxed{{{}}} in 3"]))
def test_plain_numbers_need_no_algebra(number, form):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(answers, "equivalent")
        assert final_number(form.format(number), f"1/2 of it\n#### {number:,}") == 1
        assert final_number(form.format(number + 1), number) == 0


def test_an_endless_sum_is_wrong_and_the_next_is_judged_even_in_a_thread(monkeypatch):
    with ThreadPoolExecutor(1) as thread:
        with monkeypatch.context() as patch:
            patch.setattr(symbolic, "SECONDS", 0.5)
            assert thread.submit(final_number, r"\boxed{9^{9^{9^9}}}", "1/7").result() == 0
        assert thread.submit(final_number, "2/14", "1/7").result() == 1
