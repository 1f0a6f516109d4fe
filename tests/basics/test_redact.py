import base64
import json
import random

import pytest

from toolpost.basics.credentials import secrets_among
from toolpost.basics.redact import Masker, StreamMasker

SHAPED = "sk-" + "a1" * 15


def test_revealed_fields_keep_their_values_at_any_depth():
    result = {
        "access_token": SHAPED,
        "accounts": [{"access_token": 'a"b', "password": "hunter2", "note": SHAPED}],
        'not "access_token': SHAPED,
    }
    masked = Masker()(json.dumps(result, indent=1), reveal={"access_token"})
    assert json.loads(masked) == {
        "access_token": SHAPED,
        "accounts": [{"access_token": 'a"b', "password": "[masked]", "note": "[masked]"}],
        'not "access_token': "[masked]",
    }


def test_a_declared_secret_is_masked_in_a_revealed_field():
    masked = Masker(["ours"])('{"api_key":"not ours"}', reveal={"api_key"})
    assert masked == '{"api_key":"not [masked]"}'


def test_a_revealed_value_that_is_cut_short_is_masked():
    masked = Masker()('[{"api_key":"whole"},{"api_key":"hal', reveal={"api_key"})
    assert masked == '[{"api_key":"whole"},{"api_key":"[masked]'


def test_a_stream_holds_back_only_what_could_begin_a_secret():
    stream = StreamMasker(Masker(["secret"]))
    shown = [stream.feed(text) for text in ("a sec", "ond se", "cret", " s")]
    assert [*shown, stream.flush(), stream.flush()] == ["a ", "second ", "[masked]", " ", "s", ""]


@pytest.mark.parametrize("secrets", [[], ["xyx"], ["xy", "xyzz"], ['x"茶']])
def test_a_stream_is_masked_as_its_whole_text_would_be(secrets):
    masker, chance = Masker(secrets), random.Random(1)
    for _ in range(500):
        text = "".join(chance.choices([*"xyz ", *masker.spellings], k=12))
        cuts = sorted(chance.choices(range(len(text)), k=8))
        stream = StreamMasker(masker)
        shown = [stream.feed(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(shown) + stream.flush() == masker.known(text)


@pytest.mark.parametrize("before", ["", "u:", "user"])
def test_a_secret_cannot_be_read_back_from_base64(before):
    secret = "correct-horse-battery"
    encoded = base64.b64encode(f"{before}{secret}".encode()).decode()
    assert len(Masker([secret]).known(encoded).replace("[masked]", "")) <= 12


def test_a_short_credential_is_masked_unless_it_is_a_word_or_a_number():
    settings = [("password", each) for each in ("hunter2", "ollama", "123456", "a1")]
    assert secrets_among(settings) == ["hunter2"]
