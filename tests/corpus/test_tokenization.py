import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from cramming_sas import UserError, load_settings, pretrain
from cramming_sas.config.data_schema import DataSettings
from cramming_sas.corpus.building.source_sample import hash_document
from cramming_sas.corpus.building.tokenization import EMPTY, FILTERED, HELD_OUT, KEPT, DocumentTokenizer
from cramming_sas.corpus.documents import DocumentReader
from cramming_sas.corpus.tokenizer.files import adapt_tokenizer_to_clients, load_vocabulary, save_vocabulary
from cramming_sas.corpus.tokenizer.training import SPECIAL_TOKENS, train_vocabulary
from cramming_sas.formats.streams import SourceFile

SEP = 3
SPECIAL_IDS = {"unk": 1, "sep": SEP}
SCRIPTS = ["Café déjà vu.", "Привет, мир.", "नमस्ते दुनिया", "ภาษาไทย" * 40, "日本語です", "[MASK] x", "İnce"]
JOINED_WORDS = ["نامه\u200cای", "نامهای", "ක්\u200dර", "ක්ර", "ᠬᠠᠷ\u180eᠠ", "ᠬᠠᠷᠠ", "ខ្ញុំ\u200bទៅ", "ខ្ញុំទៅ", "\ue001a", "a"]
edge_case_text = st.lists(
    st.text(
        st.sampled_from(" \n\t\r\x0b\x00\xa0\u0301\u3000.,'#=\u0338\u200b\u200cA1aeΣé日İ")
        | st.characters(codec="utf-8"),
        max_size=6,
    )
    | st.sampled_from(["sailor", "The", " ", "\n", "'s", "[SEP]", "x" * 150]),
    max_size=12,
).map("".join)


@pytest.fixture(scope="module", params=["every-script", "ascii", "joiners", "cased", "bpe"])
def tokenizer(request, texts):
    documents = [text.encode() for text in texts[:50] + SCRIPTS + JOINED_WORDS * (request.param == "joiners")]
    if request.param == "bpe":
        documents += [b"a  \n\n   b's \n c\n\n d \xc2\xa0 \xc2\xa0e\t\t"] * 99
    tokenizer = train_vocabulary(
        documents, 400, request.param == "ascii", "bpe" if request.param == "bpe" else "wordpiece"
    )[0]
    if request.param == "cased":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def assert_word_cache_is_exact(tokenizer, documents):
    optimized = DocumentTokenizer(tokenizer, SPECIAL_IDS, DataSettings())
    reference = Tokenizer.from_str(tokenizer.to_str())
    reference.encode_special_tokens = True
    ids = [
        encoding.ids for encoding in reference.encode_batch([d.decode() for d in documents], add_special_tokens=False)
    ]
    assert optimized.word_tokenizer
    optimized(documents[::2])  # so that some words are cached and some are new
    assert optimized(documents).tokens.tolist() == [token for document in ids if document for token in [*document, SEP]]


@given(documents=st.lists(edge_case_text, min_size=1, max_size=5))
def test_word_cache_gives_the_tokenizers_own_tokens(tokenizer, documents):
    assert_word_cache_is_exact(tokenizer, [document.encode() for document in documents])


def test_word_cache_on_real_pile_text(tokenizer, test_data_directory):
    path = test_data_directory / "data" / "text" / "00.jsonl.zst"
    file = SourceFile(str(path), path.stat().st_size)
    assert_word_cache_is_exact(tokenizer, list(DocumentReader(file, DataSettings()).read_documents()))


def test_vocabulary_matches_the_reference_trainer():
    # Each word has its own count and its own letters, so that no ties leave the trainer a choice.
    text = " ".join(["Abc,"] * 900 + ["dé"] * 70 + ["fg\xa0hi"] * 5 + ["hi", "jk"])
    optimized = train_vocabulary([text.encode()], 25, ascii_only=True)[0]
    assert optimized.get_vocab_size() <= 25
    full = train_vocabulary([text.encode()], 200, ascii_only=True)[0]
    reference = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    reference.normalizer = full.normalizer
    reference.pre_tokenizer = full.pre_tokenizer
    reference.train_from_iterator([text], trainers.WordPieceTrainer(vocab_size=200, show_progress=False))
    words = ["abc", ",", "de", "fg", "hi", "jk"]
    assert full.encode(" ".join(words)).tokens == reference.encode(" ".join(words)).tokens == words


@given(documents=st.lists(edge_case_text, min_size=1, max_size=5), size=st.integers(8, 80))
def test_vocabulary_is_repeatable_where_counts_tie(documents, size):
    documents = [document.encode() for document in documents]
    first, second = (train_vocabulary(order, size, ascii_only=False)[0] for order in (documents, documents[::-1]))
    assert first.to_str() == second.to_str()
    assert sorted(first.get_vocab().values()) == list(range(first.get_vocab_size())) and first.get_vocab_size() <= size
    assert [token.content for token in first.get_added_tokens_decoder().values()] == list(SPECIAL_TOKENS.values())


def test_alphabet_omits_the_rarest_characters():
    common, rare = ([chr(start + number) for number in range(n)] for start, n in [(0x4E00, 300), (0x6000, 20)])
    vocabulary = train_vocabulary([" ".join(common * 1000 + rare).encode()], 1000, ascii_only=False)[0].get_vocab()
    assert set(vocabulary) == {*SPECIAL_TOKENS.values(), *common}


def test_own_corpus_keeps_every_script_and_the_pile_only_ascii():
    documents = [text.encode() for text in SCRIPTS]
    everything, ascii_only = (train_vocabulary(documents, 400, flag)[0] for flag in (False, True))
    for text in SCRIPTS[:5]:
        assert everything.decode(everything.encode(text).ids).replace(" ", "") == text.lower().replace(" ", "")
    assert ascii_only.encode("Café Привет").tokens == ["cafe"]


def test_special_tokens_in_a_document_are_text(tokenizer):
    tokens = DocumentTokenizer(tokenizer, SPECIAL_IDS, DataSettings())([b"a [MASK] and [SEP] here"]).tokens.tolist()
    assert tokenizer.token_to_id("[MASK]") not in tokens and tokens.index(SEP) == len(tokens) - 1


def test_each_document_gets_a_status(tokenizer, texts):
    documents = [texts[0].encode(), b"", b"a,e,i,o,u", texts[1].encode()]
    encoder = DocumentTokenizer(tokenizer, SPECIAL_IDS, DataSettings(filter=True, filter_cutoff=0.5))
    encoded = encoder(documents, frozenset([hash_document(documents[3])]))
    assert encoded.statuses.tolist() == [KEPT, EMPTY, FILTERED, HELD_OUT]
    assert encoded.tokens.tolist() == [*tokenizer.encode(texts[0]).ids, SEP]


def test_given_byte_level_tokenizer_gains_special_tokens_and_cls(tmp_path, texts):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel()
    bpe.train_from_iterator(texts[:20], trainers.BpeTrainer(special_tokens=["<sep>"], show_progress=False))
    bpe.save(str(tmp_path / "bpe.json"))
    data = load_settings("data.source=x.txt", f"data.tokenizer={tmp_path / 'bpe.json'}").data
    vocabulary = load_vocabulary(data, [])
    encoder = DocumentTokenizer(vocabulary[0], {"unk": 0, "sep": 0}, data)
    assert not encoder.word_tokenizer
    np.testing.assert_array_equal(encoder([texts[0].encode()]).tokens, [*bpe.encode(texts[0]).ids, 0])
    save_vocabulary(vocabulary, tmp_path / "saved", 128)
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved("The").tokens() == ["[CLS]", "ĠThe", "<sep>"]
    assert saved("The", "The").tokens() == ["[CLS]", "ĠThe", "<sep>", "ĠThe", "<sep>"]


def test_filter_drops_text_that_the_ascii_reduction_destroys(texts):
    greek = "Η πόλη ιδρύθηκε το 2009. Βρίσκεται κοντά στη θάλασσα, και έχει πολλούς κατοίκους."
    documents = [text.encode() for text in (greek, f"{texts[0][:80]} {greek}", texts[0].replace("e", "é") + " “…”")]
    tokenizer = train_vocabulary([text.encode() for text in texts[:50]], 400, ascii_only=True)[0]
    statuses = DocumentTokenizer(tokenizer, SPECIAL_IDS, DataSettings(filter=True, filter_cutoff=0.3))(
        documents
    ).statuses
    assert statuses.tolist() == [FILTERED, FILTERED, KEPT]


def test_invisible_characters_that_distinguish_words_are_kept():
    tokenizer = train_vocabulary([word.encode() for word in JOINED_WORDS], 400, ascii_only=False)[0]
    assert len({tuple(tokenizer.encode(word).ids) for word in JOINED_WORDS}) == len(JOINED_WORDS)
    assert tokenizer.encode("\ufeffa\xad\x00\u200f").ids == tokenizer.encode("a").ids


def load_and_save(path, target):
    save_vocabulary(load_vocabulary(load_settings("data.source=x.txt", f"data.tokenizer={path}").data, []), target, 8)
    adapt_tokenizer_to_clients(target, 8)
    return AutoTokenizer.from_pretrained(target)


@pytest.mark.parametrize("name", ["", "vocab.txt"])
@pytest.mark.parametrize(
    ("words", "expected"),
    [("the The café cafe", ["The", "café"]), ("the café cafe", ["the", "café"]), ("the cafe", ["the", "cafe"])],
)
def test_vocab_txt_keeps_the_case_and_accents_that_it_has(tmp_path, name, words, expected):
    lines = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *words.split()]
    (tmp_path / "vocab.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    tokenizer = load_and_save(tmp_path / name, tmp_path / "saved")
    assert tokenizer("The cafés").input_ids == [lines.index(token) for token in ["[CLS]", *expected, "##s", "[SEP]"]]


@pytest.mark.parametrize("name", ["", "vocab.json", "merges.txt"])
def test_vocab_json_with_merges(tmp_path, texts, name):
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts[:20], special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"], show_progress=False)
    bpe.save_model(str(tmp_path))
    tokenizer = load_and_save(tmp_path / name, tmp_path / "saved")
    assert tokenizer("The sailor").input_ids == [0, *bpe.encode("The sailor").ids, 2]
    assert len(tokenizer) == bpe.get_vocab_size()
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(UserError, match=r"lacks merges.txt"):
        load_and_save(tmp_path / "vocab.json", tmp_path / "again")


@pytest.mark.parametrize("model", [models.WordPiece({"a": 0}, unk_token="[UNK]"), models.BPE({"a": 0}, [])])
def test_tokenizer_without_an_unknown_token_gains_one(tmp_path, model):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "given.json"))
    saved = load_and_save(tmp_path / "given.json", tmp_path / "saved")
    assert saved("a z").tokens() == ["[CLS]", "a", "[UNK]", "[SEP]"]
    assert sorted(saved.get_vocab().values()) == list(range(6))


@pytest.mark.parametrize("vocabulary", ["wordpiece", "bpe"])
def test_saved_model_truncates_and_masks_as_clients_assume(small_run_arguments, tmp_path, texts, vocabulary):
    pretrain(load_settings(*small_run_arguments, f"data.vocabulary={vocabulary}", "budget=0tok", f"out={tmp_path}"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert len(tokenizer(texts[0], truncation=True).input_ids) == 16
    assert np.shape(tokenizer(["a", "a b"], ["c", "d"], padding="max_length").input_ids) == (2, 16)
    before, after = (tokenizer(text, add_special_tokens=False).input_ids for text in ("in", " river"))
    assert tokenizer("in [MASK] river").input_ids[1:-1] == [*before, tokenizer.mask_token_id, *after]


def test_characters_that_only_start_words_take_one_token_each():
    characters = [chr(0x4E00 + number) for number in range(401)]
    assert set(characters) <= set(train_vocabulary(["".join(characters).encode()], 600, False)[0].get_vocab())


@pytest.mark.parametrize(
    ("kind", "lowercase", "expected"),
    [
        ("wordpiece", False, "İnce Ilık"),
        ("wordpiece", None, "ince ilık"),
        ("bpe", None, "İnce Ilık"),
        ("bpe", True, "i̇nce ilık"),
    ],
)
def test_lowercase(kind, lowercase, expected):
    document = "İnce Ilık".encode()
    tokenizer = train_vocabulary([document], 400, False, kind, lowercase)[0]
    tokens = DocumentTokenizer(tokenizer, SPECIAL_IDS, DataSettings())([document]).tokens.tolist()
    assert tokenizer.decode(tokens) == expected


def test_vocab_txt_of_whole_words(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nAC\nGT\n")
    assert load_and_save(tmp_path / "vocab.txt", tmp_path / "saved")("GT AC").input_ids == [2, 6, 5, 3]
    with pytest.raises(UserError, match=r"data.lowercase=true contradicts"):
        load_vocabulary(DataSettings(source="x.txt", tokenizer=str(tmp_path / "saved"), lowercase=True), [])
    (tmp_path / "vocab.txt").write_text("AC 10\nGT 5\n")
    with pytest.raises(UserError, match="line 1 has several fields"):
        load_and_save(tmp_path / "vocab.txt", tmp_path / "again")


def test_bpe_tokenizes_split_words_as_running_text(tmp_path, texts):
    vocabulary = train_vocabulary([text.encode() for text in texts[:50]], 400, False, "bpe")
    save_vocabulary(vocabulary, tmp_path / "saved", 512)
    before = AutoTokenizer.from_pretrained(tmp_path / "saved")
    adapt_tokenizer_to_clients(tmp_path / "saved", 512)
    plain = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert plain(texts[0], "é\n  b") == before(texts[0], "é\n  b") and plain.get_vocab() == before.get_vocab()
    prefixed = AutoTokenizer.from_pretrained(tmp_path / "saved", add_prefix_space=True)
    assert prefixed(texts[0].split(), is_split_into_words=True).input_ids == plain(f" {texts[0]}").input_ids
