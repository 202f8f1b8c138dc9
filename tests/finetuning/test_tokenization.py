import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas.finetuning.tokenization import TaskTokenizer

TEXTS = st.lists(st.sampled_from(["goat", "hen,", "\u200b" * 50, " " * 50, "goathen"]), max_size=30).map(" ".join)


@given(st.lists(TEXTS, min_size=1, max_size=5), st.integers(8, 12))
def test_sequences_and_truncation_match_the_tokenizer(tokenizer, texts, max_length):
    sequences = TaskTokenizer(tokenizer, max_length).tokenize_texts([(text,) for text in texts])
    expected = tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]
    assert [ids.tolist() for ids in np.split(sequences.inputs["input_ids"], sequences.starts[1:])] == expected
    assert sequences.is_truncated.tolist() == [len(ids) > max_length for ids in tokenizer(texts)["input_ids"]]
