"""The templates in each language. Catalogues are compiled as they are first used."""

from functools import cache
from gettext import GNUTranslations, NullTranslations
from io import BytesIO
from pathlib import Path

from babel.messages.mofile import write_mo
from babel.messages.pofile import read_po
from jinja2 import Environment, PackageLoader, StrictUndefined

from toolpost.service.console import formats

CATALOGUES = Path(__file__).with_name("locales")
LANGUAGES = {"en": "en", "zh": "zh-Hans"}  # and the tag that a page in each declares


def preferred(accept_language: str) -> str:
    """Browsers list their languages with the most wanted first."""
    for wanted in accept_language.lower().split(","):
        language = wanted.partition(";")[0].strip().partition("-")[0]
        if language in LANGUAGES:
            return language
    return "en"


@cache
def templates(language: str) -> Environment:
    environment = Environment(
        loader=PackageLoader("toolpost.service.console"),
        extensions=["jinja2.ext.i18n"],
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.install_gettext_translations(_translations(language), newstyle=True)  # type: ignore[attr-defined]
    environment.filters |= formats.filters(language)
    environment.globals["language"] = LANGUAGES[language]
    return environment


def _translations(language: str) -> NullTranslations:
    if language == "en":
        return NullTranslations()
    compiled = BytesIO()
    with (CATALOGUES / f"{language}.po").open("rb") as catalogue:
        write_mo(compiled, read_po(catalogue))
    compiled.seek(0)
    return GNUTranslations(compiled)
