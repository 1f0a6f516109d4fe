"""Finding deferred tools by words, with BM25. It needs no model, and nothing leaves the process."""

import re
import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from toolpost.basics.messages import ToolSpec
from toolpost.basics.text import UNSPACED

MOST_FOUND = 5

_WORD = re.compile(rf"[{UNSPACED}]+|\d+|[^\W\d_{UNSPACED}]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_LONGEST_QUERY = 2000
# BM25 counts a row's whole length against it, which sinks a tool of many parameters. So half of a
# second score, of the name and the description alone, is added.
_RANKING = """
    SELECT id FROM (
        SELECT rowid AS id, bm25(tools, 3, 2, 1) AS score FROM tools(:terms)
        UNION ALL SELECT rowid, bm25(titles, 1.5, 1) / 2 FROM titles(:terms)
    ) GROUP BY id ORDER BY sum(score), id LIMIT :most
"""
_COMMON = """a an and are as at be by can could do for from how i if in into is it me my of on or
please that the their this to was what which will with would you your"""
_STOP_WORDS = frozenset(_COMMON.split())


def words_of(text: str) -> list[str]:
    """Names are split into words. In scripts with no spaces, characters and their pairs count."""
    words = []
    for word in _WORD.findall(_HUMP.sub(" ", unicodedata.normalize("NFKC", text)).casefold()):
        if re.match(f"[{UNSPACED}]", word):
            words += [*word, *(word[i : i + 2] for i in range(len(word) - 1))]
        elif word not in _STOP_WORDS:
            words.append(word)
    return words


def _texts_in(schema: Any) -> Iterator[str]:
    """The names, descriptions and enum values of its parameters, at any depth."""
    if isinstance(schema, list):
        for item in schema:
            yield from _texts_in(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                yield from value
                yield from _texts_in(list(value.values()))
            elif key in ("description", "enum", "const"):
                yield " ".join(map(str, value)) if isinstance(value, list) else str(value)
            else:
                yield from _texts_in(value)


class ToolIndex:
    """SQLite's FTS5 does the stemming and the ranking."""

    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        self._names = [spec.name for spec in specs]
        self._lock = threading.Lock()
        self._table = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._table.close)
        texts = [(spec.name, spec.description, " ".join(_texts_in(spec.schema))) for spec in specs]
        rows = [(n, *(" ".join(words_of(text)) for text in row)) for n, row in enumerate(texts)]
        self._fill("tools", ["name", "description", "parameters"], rows)
        self._fill("titles", ["name", "description"], [row[:3] for row in rows])

    def _fill(self, table: str, columns: list[str], rows: Sequence[Sequence[object]]) -> None:
        names, options = ", ".join(columns), "content='', tokenize='porter unicode61'"
        self._table.execute(f"CREATE VIRTUAL TABLE {table} USING fts5({names}, {options})")
        sql = f"INSERT INTO {table} (rowid, {names}) VALUES (?{', ?' * len(columns)})"
        self._table.executemany(sql, rows)

    def search(self, query: str) -> list[str]:
        """The best first. A tool that is named exactly comes before any other."""
        query = query[:_LONGEST_QUERY]
        named = [word for word in re.findall(r"[\w-]+", query) if word in self._names]
        named = [name for name in named if name == query.strip() or len(words_of(name)) > 1]
        terms = " OR ".join(f'"{word}"' for word in dict.fromkeys(words_of(query)))
        values = {"terms": terms, "most": MOST_FOUND}
        with self._lock:
            rows = self._table.execute(_RANKING, values).fetchall() if terms else []
        return list(dict.fromkeys([*named, *(self._names[n] for (n,) in rows)]))[:MOST_FOUND]
