import shutil
from pathlib import Path

from spanjudge import get_dataset, get_experiment
from tests.otlp import span

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


def test_a_folder_of_format_1_is_read_whole_and_work_on_it_goes_on(project):
    shutil.copytree(FORMAT_1 / "data", ".spanjudge")
    shutil.copy(FORMAT_1 / "spanjudge.yaml", ".")
    project.send(span(trace_id=9, output="was erased"))

    assert project.sql("SELECT input, output FROM spans WHERE project = 'tests' ORDER BY trace_id") == [
        ("Can I return it?", "Yes, for a refund."),
        ("Where is it?", "It ships today."),  # the input came as a log record
        ("I am [REDACTED:email]", "No refund."),  # this waited in the inbox
    ]
    assert project.sql("SELECT name, label FROM annotations ORDER BY name, trace_id") == [
        ("mentions_refund", "true"),
        ("mentions_refund", "false"),
        ("tone", "kind"),
    ]
    assert [(each.input, each.expected) for each in get_dataset("sums").examples] == [("1+1", "2")]
    assert [run.output for run in get_experiment("baseline").runs.values()] == ["2"]
    project.monitor(after_s=10**9)  # whatever the clock said when the folder was made
    assert project.sql(f"SELECT label FROM annotations WHERE trace_id = '{3:032x}'") == [("true",)]
