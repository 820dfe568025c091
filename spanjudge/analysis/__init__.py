"""What the stored annotations add up to: the ledger, `why`, reports, agreement, comparisons, `explain` and topics.

Figures are worked out from the stored rows on each call, so no counter can drift. A monitor's figures all start from
`target_status`, count each result by its sampling weight, and never average two versions together.
"""
