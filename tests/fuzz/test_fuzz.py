"""A slice of what `python -m tests.fuzz` runs."""

import sys

import pytest

import ortlite
from tests.fuzz.cases import judge, write_model
from tests.fuzz.seeds import own_seeds
from tests.support.models import parse_model

SEEDS = own_seeds()


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: seed[0])
def test_undamaged_seed_runs(seed, tmp_path):
    session = ortlite.InferenceSession(write_model(seed, tmp_path))
    assert len(session.run(None, seed[2])) == len(seed[1].graph.output)


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
@pytest.mark.parametrize("seeds", [SEEDS, None], ids=["model", "identifier"])
def test_damage_gives_results_or_a_clear_error(seeds):
    from tests.fuzz.campaign import fuzz

    outcomes = dict(fuzz(range(400), seeds))
    assert {n: outcome for n, outcome in outcomes.items() if outcome.startswith("finding")} == {}
    assert sum(outcome != "refused" for outcome in outcomes.values()) >= len(outcomes) // 5


@pytest.mark.parametrize(
    "error",
    [
        KeyError("axis"),
        ortlite.Error(ortlite.StatusCode.FAIL, "Add node 'a': tuple index out of range"),
    ],
)
def test_an_internal_error_is_a_finding_even_when_wrapped(error):
    def case(stage):
        raise error

    assert judge(case).startswith("finding")


def test_an_endless_skip_count_is_refused():
    model = parse_model(
        """g (int64[4] x) => (y) {
            y = TfIdfVectorizer<max_skip_count=9000000000000, min_gram_length=1, max_gram_length=2,
                mode="TF", ngram_counts=[0], ngram_indexes=[0], pool_int64s=[2]>(x) }"""
    )
    with pytest.raises(ortlite.Error, match="max_skip_count over 4096"):
        ortlite.InferenceSession(model)
