import json
import shlex
from dataclasses import replace

from phasesplit_app.planner import summary
from phasesplit_app.planner.overheads import RouterLoad
from phasesplit_app.planner.plan import Plan
from phasesplit_app.planner.search import Candidate, SearchResult
from phasesplit_app.planner.trial import Layout
from tests.tools.test_planner import scenario


def test_the_limit_is_where_a_process_reaches_70_percent_of_a_core():
    load = RouterLoad(gpus=8, one_process_cores=2.5, front_end_cores=2.2, scheduler_cores=0.25)
    assert (load.frontends, load.max_gpus_one_process, load.max_gpus_with_frontends) == (4, 2, 22)
    assert RouterLoad(8, 0.69, 0.6, 0.1).frontends == 0


def test_a_plan_asks_for_front_ends_only_at_a_rate_that_needs_them():
    case, layout = scenario(40, output=4), Layout(2, 2)
    trial, plans = case.run(layout, 1), []
    for rate in (1, 150, 1000):
        outcome = Candidate(layout, replace(trial, rate=rate), None, 4)
        plans.append(Plan(case, SearchResult(outcome, outcome, outcome, [outcome], False), None))
    assert ["--frontends" in shlex.split(each.serve_command) for each in plans] == [
        False,
        True,
        True,
    ]
    assert ["smaller clusters" in str([*each.warnings()]) for each in plans] == [False, False, True]
    limit = json.loads(plans[1].as_json())["projected_router_limit"]
    assert limit["max_gpus_one_process"] < 4 <= limit["max_gpus_with_frontends"]
    assert "Router's limit, projected" in dict(summary.settings_table(plans[1]).rows)
