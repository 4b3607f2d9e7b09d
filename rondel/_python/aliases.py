"""PraisonAI's other names for the same things. They can be imported from `rondel`, which does not list them."""

from __future__ import annotations

from rondel._python.flows import AgentFlow
from rondel._python.patterns import StepResult, WorkflowContext, when

Workflow = Pipeline = AgentFlow
if_ = when
StepInput, StepOutput = WorkflowContext, StepResult
