from spanjudge.evaluators.judge.chance import ChanceRefusals


def trials(chance, *, every_s, successes, rounds=10, start=0):
    """The rounds of 429s at which a trial begins."""
    begun = []
    for number in range(1, rounds + 1):
        for _ in range(successes):
            chance.succeeded()
        if chance.begins_trial(start + number * every_s, pace=5):
            begun.append(number)
    return begun


def test_only_429s_that_keep_coming_between_successes_are_excused():
    limited, spent, erratic = ChanceRefusals(), ChanceRefusals(), ChanceRefusals()

    assert trials(limited, every_s=10, successes=500) == trials(spent, every_s=1, successes=0) == []
    assert trials(erratic, every_s=1, successes=9) == [4]
    assert [each.excuse() for each in (limited, spent, erratic)] == [False, False, True]


def test_excuses_run_out_and_a_quiet_spell_ends_them():
    flooded, calm = ChanceRefusals(), ChanceRefusals()
    for each in (flooded, calm):
        trials(each, every_s=1, successes=9)

    trials(calm, every_s=10, successes=500, rounds=1, start=10)

    assert [sum(each.excuse() for _ in range(100)) for each in (flooded, calm)] == [8, 0]


def test_a_trial_that_gains_no_speed_is_not_repeated_for_a_while():
    gained, stuck = ChanceRefusals(), ChanceRefusals()
    for each, rate in ((gained, 50), (stuck, 6)):
        trials(each, every_s=1, successes=9)
        each.held_back(11, rate)

    assert (gained.excuse(), stuck.excuse()) == (True, False)
    assert trials(stuck, every_s=1, successes=9, start=11) == []
    assert trials(stuck, every_s=1, successes=9, start=200) == [1]
