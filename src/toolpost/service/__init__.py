"""Runs over HTTP, with an approval console."""

from toolpost.machine.access import AUDITOR, OPERATOR
from toolpost.system.extras import needs

with needs("server"):
    from toolpost.service.app import create_app

__all__ = ["AUDITOR", "OPERATOR", "create_app"]
