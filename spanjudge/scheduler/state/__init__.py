"""What the scheduler remembers between runs, and shares between processes, in `scheduler.db`.

Only this package changes that file. `storage.sampling` and `storage.samples` read its coverage and probabilities.
"""

from collections.abc import Sequence

from spanjudge.scheduler.monitor_evaluator import MonitorEvaluator
from spanjudge.scheduler.state.coverage import Coverage
from spanjudge.scheduler.state.edits import make_live
from spanjudge.scheduler.state.probabilities import Probabilities
from spanjudge.scheduler.state.queue import Queue, Shed
from spanjudge.scheduler.state.schema import open_database
from spanjudge.scheduler.state.spend import Spend
from spanjudge.scheduler.state.values import StoredValue
from spanjudge.storage.folder import Folder


class State:
    def __init__(self, folder: Folder, *others: Folder) -> None:
        """`others` are read as one with the folder. Each has a state of its own."""
        self.others = [State(other) for other in others]
        self.folder = folder
        self.database = database = open_database(folder)
        self.coverage = Coverage(database)
        self.probabilities = Probabilities(database)
        self.spend = Spend(database, folder.inbox)
        self.paused = StoredValue(database, "paused", bool)  # by monitor
        self.held = StoredValue(database, "held", str)  # by queue: why none of its work can go on
        self.shed = StoredValue(database, "shed", Shed)  # by coverage id: the last time
        self.behind = StoredValue(database, "behind", float)  # by judge: when live evaluation last had a backlog
        self.config_error = StoredValue(database, "config_error", str)
        self.forwarded = StoredValue(database, "forwarded", int)  # the `seq` of the last result that was sent on
        # By trial, as JSON: the first and last `seq` of its results that wait for it to be adopted.
        self.withheld = StoredValue(database, "withheld", tuple[int, int])
        self.forward_error = StoredValue(database, "forward_error", str)

    def queue(self, evaluator: MonitorEvaluator) -> Queue:
        return Queue(self.database, evaluator)

    def start(self, evaluators: Sequence[MonitorEvaluator]) -> None:
        """Make these the live evaluators, all or nothing. A new one starts with the next spans."""
        make_live(self.folder, self.database, evaluators)
