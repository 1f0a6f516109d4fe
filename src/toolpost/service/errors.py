"""What a visitor is told of a failure that is not theirs."""

import logging

from toolpost.basics.errors import StoreError

logger = logging.getLogger("toolpost.service")


def store_failure(error: StoreError) -> str:
    """The error's own words name the store, so only the log gets them."""
    logger.error("%s", error)
    return "The store cannot be used. Try again later."
