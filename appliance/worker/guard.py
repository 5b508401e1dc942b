"""Keeps a fault in one part of the reconciler's round from ending the round."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import OperationalError

from appliance.errors import Unavailable

log = logging.getLogger(__name__)


@contextmanager
def isolated(subject: object) -> Iterator[None]:
    """Log a failure and go on. A database that is locked or full would fail every row alike, so that is passed on."""
    try:
        yield
    except OperationalError:
        raise
    except Unavailable as error:
        log.warning("%s is left until the next round: %s", subject, error)
    except Exception:
        log.exception("%s is left until the next round", subject)
