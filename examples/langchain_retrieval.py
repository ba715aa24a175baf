"""Retrieval in LangChain, with reranking. Run: python langchain_retrieval.py EMBEDDING_MODEL RERANKER"""

import sys

from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore

import strata

CLAUSES = [
    "The rent is 900 EUR, due on the first of each month.",
    "Either party may end this lease with three months' notice.",
    "Notices must be sent in writing, to the address above.",
    "The deposit is returned within a month after the lease ends.",
    "Cats are allowed, and dogs need the landlord's consent.",
]


class StrataEmbeddings(Embeddings):
    def __init__(self, model: strata.Model) -> None:
        self.model = model

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self.model.embed(texts).tolist()

    def embed_query(self, text: str) -> list[float]:
        return self.embed_documents([text])[0]


def main(embedder: strata.Model, reranker: strata.Model) -> None:
    store = InMemoryVectorStore.from_texts(CLAUSES, StrataEmbeddings(embedder))
    question = "How much notice must I give to end the lease?"
    # Embeddings narrow the search quickly. The reranker then reads each candidate together with the question.
    candidates = [document.page_content for document in store.similarity_search(question, k=3)]
    print(candidates[reranker.rerank(question, candidates).argmax()])


if __name__ == "__main__":
    with strata.Model(sys.argv[1]) as embedder, strata.Model(sys.argv[2]) as reranker:
        main(embedder, reranker)
