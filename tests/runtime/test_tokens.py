import pytest

from aenv_cli.runtime.records import is_token, new_token


def test_a_token_is_known_by_its_form():
    assert all(is_token(new_token()) for _ in range(20))


@pytest.mark.parametrize(
    "text", ["", "app", "0" * 48, "ü" * 48, "\udcff" * 48, new_token() + "0"], ids=range(6)
)
def test_other_text_is_no_token(text):
    assert not is_token(text)
