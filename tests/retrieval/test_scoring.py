import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import page
from ultravbert.retrieval.evaluation import bm25_scores
from ultravbert.retrieval.metrics import ranking_metrics
from ultravbert.retrieval.scoring import maxsim
from ultravbert.retrieval.similarity_maps import SimilarityMaps

lengths = st.lists(st.integers(1, 700), min_size=1, max_size=5)


@given(lengths, lengths, st.sampled_from([torch.float32, torch.bfloat16]))
def test_maxsim_is_its_definition_even_when_every_product_is_negative(query_lengths, page_lengths, dtype):
    queries = [torch.rand(length, 8).to(dtype) for length in query_lengths]
    pages = [-torch.rand(length, 8).to(dtype) for length in page_lengths]
    expected = [[(query.double() @ each.double().T).amax(dim=1).sum() for each in pages] for query in queries]
    torch.testing.assert_close(maxsim(queries, pages), torch.tensor(expected).float(), rtol=1e-5, atol=0)


def test_metrics_by_hand():
    scores = -torch.arange(12.0).repeat(3, 1)
    scores[2] = -torch.inf
    # Ranks 1 and 3 with grades 1 and 2; rank 7; never retrieved.
    found = ranking_metrics(scores, [{0: 1, 2: 2}, {6: 1}, {0: 1}])
    first = (1 + 2 / math.log2(4)) / (2 + 1 / math.log2(3))
    assert found == pytest.approx(
        {
            "nDCG@5": first / 3,
            "nDCG@10": (first + 1 / math.log2(8)) / 3,
            "Recall@1": 0.5 / 3,
            "Recall@5": 1 / 3,
            "Recall@10": 2 / 3,
            "MRR": (1 + 1 / 7) / 3,
        }
    )


def test_bm25_retrieves_only_pages_with_a_word_of_the_query():
    scores = bm25_scores(["Harvest", "the", "unknown"], ["apples", "the harvest began", ""])
    assert scores.isfinite().tolist() == [[False, True, False], [False] * 3, [False] * 3]
    assert bm25_scores(["harvest"], ["", ""]) is None


def test_a_flat_map_highlights_nothing():
    assert SimilarityMaps(page(), ["a"], torch.ones(1, 4, 4).numpy()).picture() == page()
