"""Everything with a side effect: model turns, evaluation over stored values, and the record of both."""

from rondel_activities.activities import Activities
from rondel_activities.services import Services

__all__ = ["Activities", "Services"]
