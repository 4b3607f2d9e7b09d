"""Expressions: a side-effect-free subset of JavaScript, over JSON values."""

from rondel_core.languages.expressions.evaluation import evaluate, holds, holds_given, measure, passes
from rondel_core.languages.expressions.syntax import expression_reads

__all__ = ["evaluate", "expression_reads", "holds", "holds_given", "measure", "passes"]
