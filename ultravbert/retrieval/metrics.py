"""Ranking metrics, computed by trec_eval."""

import statistics
from collections.abc import Sequence

import pytrec_eval
from torch import Tensor

MEASURES = {
    "nDCG@5": "ndcg_cut_5",
    "nDCG@10": "ndcg_cut_10",
    "Recall@1": "recall_1",
    "Recall@5": "recall_5",
    "Recall@10": "recall_10",
    "MRR": "recip_rank",
}
DEPTH = 100


def ranking_metrics(scores: Tensor, answers: Sequence[dict[int, int]]) -> dict[str, float]:
    """The means over queries, from (queries, pages) scores. A page scored ``-inf`` was not retrieved."""
    best = scores.topk(min(DEPTH, scores.shape[1]))
    run = {
        str(query): {str(page): score for page, score in zip(pages, values, strict=True) if score > -float("inf")}
        for query, (pages, values) in enumerate(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    }
    truth = {str(query): {str(page): grade for page, grade in pages.items()} for query, pages in enumerate(answers)}
    found = pytrec_eval.RelevanceEvaluator(truth, {"ndcg_cut.5,10", "recall.1,5,10", "recip_rank"}).evaluate(run)
    return {
        name: statistics.fmean(found.get(query, {}).get(measure, 0.0) for query in truth)
        for name, measure in MEASURES.items()
    }
