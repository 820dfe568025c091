"""What the stored annotations add up to: the ledger, `why`, reports and comparisons."""
