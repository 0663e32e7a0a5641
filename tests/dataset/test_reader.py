import pytest

from m2fpa_bench.dataset.reader import get_reader


@pytest.mark.parametrize(
    ("layout", "is_user_data", "is_rendered"),
    [("own", True, False), ("rendered", False, True), ("m2fpa", False, False), ("not-installed", False, False)],
)
def test_get_reader_returns_flags_of_layout(layout, is_user_data, is_rendered):
    reader = get_reader(layout)
    assert reader.is_user_data == is_user_data
    assert reader.is_rendered == is_rendered
