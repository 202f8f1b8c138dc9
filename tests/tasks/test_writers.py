import pyarrow.parquet as pq
import pytest

from cramming_sas import UserError
from cramming_sas.tasks.writers import infer_schema, name_output_columns, write_table


def test_parquet_types_cover_every_batch(tmp_path):
    batches = [[[19, {"a": 1}, None]], [[19.99, {"b": "x"}, [1]]]]
    write_table(tmp_path / "t", ".parquet", infer_schema(["price", "meta", "late"], batches), batches)
    assert pq.read_table(tmp_path / "t").to_pydict() == {
        "price": [19, 19.99],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": "x"}],
        "late": [None, [1]],
    }


@pytest.mark.parametrize("values", [(1, "a"), (2**53 + 1, 0.5), (0.5, True), ({}, {})])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_values_that_parquet_would_change_are_rejected(tmp_path, values, batch_size):
    batches = [[[value] for value in values[start : start + batch_size]] for start in range(0, 2, batch_size)]
    with pytest.raises(UserError, match="has no Parquet type"):
        write_table(tmp_path / "t", ".parquet", infer_schema(["x"], batches), batches)


def test_unnamed_columns_stay_apart():
    assert name_output_columns(["", "text", ""], ".jsonl") == ["column_1", "text", "column_3"]
