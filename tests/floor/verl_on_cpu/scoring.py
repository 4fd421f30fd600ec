"""A reward whose details hold what only pickle stores. A refused put would lose the group."""

import datetime

from verdicts import Verdict


def compute_score(solution_str, **_):
    score = solution_str.count("1") / 10
    verdict = Verdict.GOOD if score > 0.2 else Verdict.POOR
    return {"score": score, "verdict": verdict, "day": datetime.date(2026, 1, 1)}
