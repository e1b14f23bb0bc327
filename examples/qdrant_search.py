"""Put a PDF's Col vectors in Qdrant and search them. LOCATION is a server's URL; by default Qdrant runs in memory."""

import uuid
from pathlib import Path

import typer
from qdrant_client import QdrantClient, models

from ultravbert import Retriever, load_pages

COLLECTION = "ultravbert_pages"


def main(
    pdf: Path, query: str, model: str = "athrael-soju/ColUltraVBERT", width: int = 128, location: str = ":memory:"
) -> None:
    retriever, client = Retriever.from_pretrained(model), QdrantClient(location)
    if not client.collection_exists(COLLECTION):
        maxsim = models.MultiVectorConfig(comparator=models.MultiVectorComparator.MAX_SIM)
        vectors = models.VectorParams(size=width, distance=models.Distance.DOT, multivector_config=maxsim)
        client.create_collection(COLLECTION, vectors)

    edge = retriever.processor.image_processor.size["longest_edge"]
    for number, page in enumerate(load_pages(pdf, longest_edge=edge), start=1):
        name = f"{pdf.resolve()} page {number}"
        vector = retriever.encode_document(page, width=width).tolist()
        point = models.PointStruct(id=str(uuid.uuid5(uuid.NAMESPACE_URL, name)), vector=vector, payload={"name": name})
        client.upsert(COLLECTION, [point])

    for hit in client.query_points(COLLECTION, retriever.encode_query(query, width=width).tolist()).points:
        print(f"{hit.score:.3f} {hit.payload['name']}")


if __name__ == "__main__":
    typer.run(main)
