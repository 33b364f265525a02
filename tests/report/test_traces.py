"""The two op traces, side by side."""

from forked import run_script

from samebits.analysis.compare import differences
from samebits.check.locate import contrast_traced, explain_traced
from samebits.model.plan import Window

TRAINER = """
import torch
torch.manual_seed(0)
weight = torch.randn(8, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(2):
    x = (weight * 2).tanh().exp()
    %s
    x.sin().sum().backward()
    optimizer.step()
"""


def rows_of(folder, lines, explain):
    records = [run_script(folder, TRAINER % line, window=Window(0, 2), RUN=n) for n, line in enumerate(lines)]
    excerpt = explain(differences(records[:1], records[1:]), str(folder), ("one", "other")).traces
    assert excerpt.runs == ("one", "other")
    culprit = next(place for place, row in enumerate(excerpt.rows) if row.is_culprit)
    return excerpt.rows[culprit - 1 : culprit + 2]


def names(rows):
    return [tuple(op and op.name.removeprefix("aten.") for op in row.ops) for row in rows]


def test_the_ops_agree_up_to_the_culprit(tmp_path):
    rows = rows_of(tmp_path, ["x = x + (RUN + 0.5)"] * 2, explain_traced)
    assert names(rows) == [("exp", "exp"), ("add", "add"), ("sin", "sin")]
    assert [row.differs for row in rows] == [False, True, True]
    assert [(op.arguments, op.result) for op in rows[1].ops] == [("0.5", "float32[8]"), ("1.5", "float32[8]")]


def test_an_op_of_one_run_only_stands_on_its_own_side(tmp_path):
    rows = rows_of(tmp_path, ["if RUN: x = x.cos()"] * 2, explain_traced)
    assert names(rows) == [("exp", "exp"), (None, "cos"), ("sin", "sin")]


def test_each_program_keeps_its_side(tmp_path):
    rows = rows_of(tmp_path, ["x = x.sqrt()", "x = x.log()"], contrast_traced)
    assert names(rows) == [("exp", "exp"), ("sqrt", "log"), ("sin", "sin")]
