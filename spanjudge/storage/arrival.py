"""When stored rows arrived, even if the clock was ahead for a while.

`seq` is never behind the clock in microseconds, so it can narrow a search by time. It cannot tell the time: after the
clock is set back, `seq` stays ahead.
"""

from spanjudge.storage.reader import Reader
from spanjudge.storage.within import Between

LOOK_BACK_SEQ = 3_600 * 10**6  # an hour: how long before some spans their log records are looked for


def arrived_s(reader: Reader, seq: int) -> float:
    """When the first span from this `seq` on arrived, which is no later than any after it did, or than now."""
    rows, now_s = Between(seq), reader.folder.inbox.clock()
    if not reader.may_have("spans", rows):
        return now_s
    (row,) = reader.rows("SELECT epoch(min(received_at)) AS at_s FROM span_rows", within={"spans": rows})
    return now_s if row["at_s"] is None else min(float(row["at_s"]), now_s)
