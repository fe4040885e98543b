# mypy: allow-untyped-decorators
"""Embeddings in the openai SDK, and a retrieval chain in LangChain."""

import base64
import json
import struct
from collections.abc import Iterator
from pathlib import Path

import openai
import pydantic
import pytest
from conftest import Serve, Server
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
EXPECTED = json.loads((TESTDATA / "real-pooling/all-MiniLM-L6-v2.json").read_bytes())
FACTS = [
    "The ferry to the island leaves at noon.",
    "The cat of the lighthouse keeper is called Biscuit.",
    "Plums ripen in late summer.",
]


@pytest.fixture(scope="module")
def embedder(serve: Serve) -> Iterator[Server]:
    with serve(EXPECTED["model"], "--max-model-len=auto") as running:
        yield running


def test_the_sdk_decodes_base64_embeddings(embedder: Server) -> None:
    client = openai.OpenAI(
        base_url=f"{embedder.url}/v1", api_key=embedder.key, max_retries=0
    )
    cases = EXPECTED["cases"][:-1]  # The last is too long.
    raw = client.embeddings.with_raw_response.create(
        model=embedder.model, input=[case["text"] for case in cases]
    )
    assert isinstance(json.loads(raw.text)["data"][0]["embedding"], str)
    response = raw.parse()
    assert response.usage.prompt_tokens == sum(case["tokens"] for case in cases)
    for case, item in zip(cases, response.data, strict=True):
        want = struct.unpack("<384f", base64.b64decode(case["vector"]))
        assert item.embedding == pytest.approx(want, abs=1e-3)


def test_a_langchain_chain_answers_from_what_it_retrieves(
    embedder: Server, server: Server
) -> None:
    embeddings = OpenAIEmbeddings(
        base_url=f"{embedder.url}/v1",
        api_key=pydantic.SecretStr(embedder.key),
        model=embedder.model,
        max_retries=0,
        # By default it sends the token ids of OpenAI's tokenizer, not the model's.
        check_embedding_ctx_length=False,
    )
    store = InMemoryVectorStore.from_texts(FACTS, embeddings)
    best = store.as_retriever(search_kwargs={"k": 1}) | (lambda d: d[0].page_content)
    assert best.invoke("When does the boat depart?") == FACTS[0]

    chat = ChatOpenAI(
        base_url=f"{server.url}/v1",
        api_key=pydantic.SecretStr(server.key),
        model=server.model,
        temperature=0,
        max_completion_tokens=24,
        max_retries=0,
    )
    prompt = ChatPromptTemplate.from_template("{context}\n\n{question}")
    inputs = {"context": best, "question": RunnablePassthrough()}
    chain = inputs | prompt | chat | StrOutputParser()
    assert "Biscuit" in chain.invoke("What is the name of the keeper's cat?")
