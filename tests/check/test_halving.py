from hypothesis import given
from hypothesis import strategies as st

from samebits.check.halving import fewest


@given(st.lists(st.booleans(), min_size=1, max_size=40).filter(any))
def test_exactly_the_needed_remedies_are_found_in_few_trials(flags):
    remedies = [str(number) for number in range(len(flags))]
    needed = {remedy for remedy, flag in zip(remedies, flags, strict=True) if flag}
    trials = []

    def cures(tried):
        trials.append(tried)
        return needed <= set(tried)

    assert set(fewest(remedies, cures)) == needed
    assert len(trials) <= 2 * len(needed) * len(remedies).bit_length()
