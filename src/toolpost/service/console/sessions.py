"""The sessions of people who sign in with a token."""

import hashlib
import secrets

from itsdangerous import BadSignature, TimestampSigner

from toolpost.basics.credentials import fingerprint
from toolpost.basics.json_text import digest
from toolpost.journal import sessions
from toolpost.machine.access import Principal
from toolpost.runtime.engine import Engine

SESSION_COOKIE = "toolpost_session"
SESSION_SECONDS = 12 * 3600


class Sessions:
    """A session is signed with its own token: any server can check it, and a new token ends it."""

    def __init__(self, engine: Engine, tokens: dict[str, Principal]) -> None:
        self.takes_tokens = bool(tokens)
        self._engine = engine
        self._names = {fingerprint(token): name_of(person) for token, person in tokens.items()}
        self._signers = {
            name_of(person): (TimestampSigner(token, digest_method=hashlib.sha256), person)
            for token, person in tokens.items()
        }

    def begin(self, token: str) -> str | None:
        """The cookie of a new session, if the token is known."""
        name = self._names.get(fingerprint(token))
        if name is None:
            return None
        signer, _ = self._signers[name]
        return signer.sign(f"{name}.{secrets.token_hex(16)}").decode()

    async def person(self, cookie: str) -> Principal | None:
        if opened := self._opened(cookie):
            session, person = opened
            if not await self._engine.read(sessions.has, session):
                return person
        return None

    async def end(self, cookie: str) -> None:
        if opened := self._opened(cookie):
            session, _ = opened
            await self._engine.database.write(lambda t: sessions.add(t, session, SESSION_SECONDS))

    def _opened(self, cookie: str) -> tuple[str, Principal] | None:
        try:
            signer, person = self._signers[cookie.partition(".")[0]]
            return signer.unsign(cookie, max_age=SESSION_SECONDS).decode(), person
        except (KeyError, BadSignature):
            return None


def name_of(person: Principal) -> str:
    """Two tenants' people of one id have different names."""
    return digest(person.tenant, person.id)
