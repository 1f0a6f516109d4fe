import re

import pytest
from babel.messages.pofile import read_po

from toolpost.service.console import formats, translations


def test_the_chinese_catalogue_has_every_sentence_and_no_other():
    environment = translations.templates("en")
    used = set()
    for name in environment.list_templates():
        source = environment.loader.get_source(environment, name)[0]
        for _, _, strings in environment.extract_translations(source):
            used.add(strings if isinstance(strings, str) else strings[0])
    with (translations.CATALOGUES / "zh.po").open("rb") as file:
        messages = [message for message in read_po(file) if message.id]
    pairs = {
        (each.id[0] if each.pluralizable else each.id): "".join(each.string) for each in messages
    }
    assert pairs.keys() == used
    for english, chinese in pairs.items():
        assert chinese
        assert set(re.findall(r"%\S*?s", chinese)) == set(re.findall(r"%\S*?s", english)), english


@pytest.mark.parametrize(
    ("header", "language"),
    [("zh-CN,zh;q=0.9,en;q=0.8", "zh"), ("en-GB,zh;q=0.5", "en"), ("fr, ZH-tw", "zh"), ("", "en")],
)
def test_the_first_language_that_we_have_is_chosen(header, language):
    assert translations.preferred(header) == language


@pytest.mark.parametrize(
    ("amount", "shown"),
    [
        ("0", "0.00"),
        ("0.00000012345", "0.000000123"),
        ("0.02", "0.02"),
        ("0.9996", "1.00"),
        ("1.005", "1.01"),
        ("1234567.891", "1,234,567.89"),
    ],
)
def test_money_is_short_and_never_rounds_to_nothing(amount, shown):
    assert formats.money(amount) == shown
