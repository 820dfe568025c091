"""Eval suites: the runs of an experiment, held against gates and reported to CI."""
